//! Restarts the kubelet with `--restart-command`, after its files have changed.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::files::NodeFiles;
use super::options::Options;
use crate::system::files::{self, PRIVATE};

/// Notes that a restart is needed. Call this before the change, so that if this run is killed or the command fails, the
/// next run restarts the kubelet.
pub fn request(options: &Options, files: &NodeFiles) -> Result<()> {
    options.restart_command.as_ref().map_or(Ok(()), |_| files::write(&files.restart_marker(), "", PRIVATE))
}

/// Runs `--restart-command`, if a restart has been requested.
pub fn run_if_requested(options: &Options, files: &NodeFiles) -> Result<()> {
    let marker = files.restart_marker();
    let Some(command) = options.restart_command.as_ref().filter(|_| marker.exists()) else { return Ok(()) };
    // If this run is killed, the next one tries again, but only once. The command may stop the unit that we run in, and
    // must not do so at every start.
    if std::fs::read(&marker).is_ok_and(|tries| tries.is_empty()) {
        files::write(&marker, "begun\n", PRIVATE)?;
    } else {
        files::remove(&marker)?;
    }
    let status = Command::new("sh").args(["-c", command]).status().context("cannot run --restart-command")?;
    if status.success() {
        files::remove(&marker)?;
    } else {
        files::write(&marker, "", PRIVATE)?;
    }
    ensure!(status.success(), "the new files are installed, but --restart-command ended with {status}");
    Ok(())
}
