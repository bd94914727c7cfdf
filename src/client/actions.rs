//! `node-join check`, and the restart of the kubelet.

use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use super::files::NodeFiles;
use super::retry::Deadline;
use super::transport::Servers;
use super::{Failure, Options};
use crate::files::{self, PRIVATE};
use crate::text::{printable, report};

/// Asks each server once, sends no proof, and writes nothing.
pub fn check(options: &Options) -> Result<String, Failure> {
    let (deadline, files) = (Deadline::after(options.timeout), NodeFiles::new(&options.root, options.layout));
    let (servers, mut failed) = (Servers::new(options, files.learnt_cas(&options.discovery.digest()?))?, 0);
    for url in &options.servers {
        match servers.verified(url, &deadline).and_then(|server| server.info().cloned()) {
            Ok(info) => report(printable(&format!(
                "node-join: {url}: verified; cluster {}, version {}, authorizers {}; it sees this machine as {}",
                info.cluster_name,
                info.version,
                info.authorizers.join(", "),
                info.source_address
            ))),
            Err(error) => {
                failed += 1;
                report(format_args!(
                    "node-join: {}",
                    error.into_retry().map_or_else(|end| end.to_string(), |(why, _)| why)
                ));
            }
        }
    }
    if failed > 0 {
        return Err(anyhow!("{failed} of {} servers cannot be used", options.servers.len()).into());
    }
    Ok("every server can be reached".to_owned())
}

/// Comes before the change, so that a run which is killed or whose command fails leaves the restart to the next.
pub fn owe_restart(options: &Options, files: &NodeFiles) -> Result<()> {
    options.restart_command.as_ref().map_or(Ok(()), |_| files::write(&files.restart_marker(), "", PRIVATE))
}

/// Runs `--restart-command`, if a restart is owed.
pub fn restart(options: &Options, files: &NodeFiles) -> Result<()> {
    let marker = files.restart_marker();
    let Some(command) = options.restart_command.as_ref().filter(|_| marker.exists()) else { return Ok(()) };
    // Removed first: the command may stop the very unit that this runs in, and must not do so at every start.
    let _ = std::fs::remove_file(&marker);
    let status = Command::new("sh").args(["-c", command]).status().context("cannot run --restart-command")?;
    if !status.success() {
        files::write(&marker, "", PRIVATE)?;
    }
    ensure!(status.success(), "the new files are installed, but --restart-command ended with {status}");
    Ok(())
}
