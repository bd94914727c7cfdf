//! Completion in a shell. The shell calls this program for each completion, so that it can offer nodes' names.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Arg, Args, Command, FromArgMatches};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell};

use super::arguments;
use super::connection::Target;
use super::output::say;

const VARIABLE: &str = "NODE_AUTHORIZER_COMPLETE";
const PROGRAM: &str = "node-authorizer";

/// How long the shell is kept waiting for the names.
const PATIENCE: Duration = Duration::from_secs(5);

/// If the shell is asking, this answers it and exits.
pub fn answer_shell(command: fn() -> Command) {
    CompleteEnv::with_factory(command).var(VARIABLE).complete();
}

pub fn print_script(shell: Shell) -> Result<()> {
    let (shells, mut script) = (Shells::builtins(), Vec::new());
    let completer = shells.completer(&shell.to_string()).context("there are no completions for that shell")?;
    completer.write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut script)?;
    say(String::from_utf8_lossy(&script));
    Ok(())
}

/// Offers the names on record, in the cluster or the ledger that the line's flags name.
pub fn node_names() -> ArgValueCandidates {
    ArgValueCandidates::new(|| {
        names().unwrap_or_default().into_iter().map(CompletionCandidate::new).collect::<Vec<_>>()
    })
}

fn names() -> Result<Vec<String>> {
    let parser = Target::augment_args(Command::new(PROGRAM)).arg(Arg::new("output").long("output").short('o'));
    let flags = arguments::shared_flags(std::env::args_os());
    let target = Target::from_arg_matches(&parser.no_binary_name(true).try_get_matches_from(flags)?)?;
    let list = async { Ok(target.connect().await?.ledger.names()?.iter().map(ToString::to_string).collect()) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { tokio::time::timeout(PATIENCE, list).await? })
}
