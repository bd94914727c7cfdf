//! Completion in a shell. The shell calls this program for each completion, so that it can offer nodes' names.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell};

use super::connection::Target;
use super::output::say;
use super::{Command, arguments};

const VARIABLE: &str = "NODE_AUTHORIZER_COMPLETE";
const PROGRAM: &str = "node-authorizer";

/// How long the shell is kept waiting for the names.
const PATIENCE: Duration = Duration::from_secs(5);

/// If the shell is asking, this answers it and exits.
pub fn answer_shell() {
    CompleteEnv::with_factory(Command::command).var(VARIABLE).complete();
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
    let root = Command::command().ignore_errors(true);
    // The shell gives the line after `--`. An empty word is the one that is being completed.
    let line = std::env::args_os().skip_while(|word| word != "--").skip(1).filter(|word| !word.is_empty());
    let words = arguments::reordered(&root, line);
    let all = root.try_get_matches_from(words)?;
    let last = std::iter::successors(Some(&all), |matches| Some(matches.subcommand()?.1)).last();
    let target = Target::from_arg_matches(last.unwrap_or(&all))?;
    let list = async { Ok(target.connect().await?.ledger.names()?) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { tokio::time::timeout(PATIENCE, list).await? })
}
