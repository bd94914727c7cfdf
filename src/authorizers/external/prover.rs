//! Runs the admin's command, which prints the proof.

use std::io::Seek;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Arg;

use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::system::files;
use crate::wire::Secret;

pub const PROVER: ProverEntry = ProverEntry { fits: |_| false, flags, build };

const FLAG: &str = "proof-command";
const TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_PROOF: u64 = 32 << 10;

struct ProofCommand(String);

fn flags() -> Vec<Arg> {
    let help = "With external: a shell command that prints the proof. It gets the binding in $NODE_JOIN_BINDING";
    vec![Arg::new(FLAG).long(FLAG).value_name("COMMAND").help(help)]
}

fn build(context: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    let command = context.flags.get_one::<String>(FLAG).cloned();
    Ok(Box::new(ProofCommand(command.ok_or_else(|| Failure::Usage(format!("external needs --{FLAG}")))?)))
}

impl Prover for ProofCommand {
    fn family(&self) -> &'static str {
        "external"
    }

    /// Only the plug-in can read a proof.
    fn machine_ids(&self, _: &Deadline) -> Option<Vec<String>> {
        None
    }

    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        let proof = self.run(&(attempt.binding)()?, &Deadline::after(attempt.deadline.limit(TIMEOUT)));
        Ok(Some(proof.map_err(|error| AttemptError::retry(format!("--{FLAG}: {error:#}")))?.into()))
    }
}

impl ProofCommand {
    fn run(&self, binding: &str, deadline: &Deadline) -> Result<String> {
        // The output goes to a file with no name. A pipe would stay open if the command left a process behind.
        let mut output = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut command = Command::new("sh");
        command
            .args(["-c", &self.0])
            .env("NODE_JOIN_BINDING", binding)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?);
        let mut child = command.spawn()?;
        let status = loop {
            let status = child.try_wait()?;
            let is_too_long = output.metadata()?.len() > LARGEST_PROOF;
            match status {
                Some(status) if !is_too_long => break status,
                None if !is_too_long && !deadline.left().is_zero() => std::thread::sleep(Duration::from_millis(10)),
                _ => {
                    child.kill().and_then(|()| child.wait())?;
                    bail!(if is_too_long { "it printed more than 32 KiB" } else { "it did not end in time" });
                }
            }
        };
        ensure!(status.success(), "it ended with {status}");
        output.rewind()?;
        let proof = files::to_text(files::read_at_most(output, LARGEST_PROOF)?)?;
        ensure!(!proof.trim().is_empty(), "it printed nothing");
        Ok(proof.trim().to_owned())
    }
}
