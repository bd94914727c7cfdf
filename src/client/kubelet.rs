//! Restarts the kubelet, and asks whether it is healthy.

use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::disk::DiskState;
use super::files::{RESTART_OWED, SETTINGS, under};
use super::options::Options;
use crate::outbound::direct_http::agent_config;
use crate::system::files::{self, PRIVATE};

/// How long the kubelet has to become healthy. It is well within the five minutes after which its pods are evicted.
/// `--timeout` can cut it to a third.
const LONGEST_START: Duration = Duration::from_secs(90);

const DEFAULT_HEALTH_PORT: u64 = 10248;

/// Runs `--restart-command`, if a restart is owed. It stays owed until the command has succeeded.
pub fn restart(options: &Options, disk: &mut DiskState) -> Result<()> {
    let (Some(command), Some(tries)) = (&options.restart_command, disk.text(RESTART_OWED)) else { return Ok(()) };
    let marker = under(&disk.root, RESTART_OWED);
    // If this run is killed, the next one tries again, but only once. The command may stop the unit that we run in, and
    // must not do so at every start.
    if tries.is_empty() { files::write(&marker, "begun\n", PRIVATE) } else { files::remove(&marker).map(drop) }?;
    let status = Command::new("sh").args(["-c", command]).status().context("cannot run --restart-command")?;
    if status.success() {
        files::remove(&marker)?;
        disk.texts.remove(RESTART_OWED);
    } else {
        files::write(&marker, "", PRIVATE)?;
    }
    ensure!(status.success(), "the new files are installed, but --restart-command ended with {status}");
    Ok(())
}

/// Whether the kubelet's health check passes now.
pub fn is_healthy(disk: &DiskState) -> bool {
    health_url(disk).is_some_and(|url| answers(&url))
}

/// Whether the kubelet is healthy for a whole `period`, which must begin within the time that a start may take. `None`
/// means that it cannot be asked.
pub fn becomes_healthy(options: &Options, disk: &DiskState, period: Duration) -> Option<bool> {
    let url = health_url(disk)?;
    let start = Instant::now();
    let mut last_failure = start;
    loop {
        if !answers(&url) {
            last_failure = Instant::now();
            if start.elapsed() > longest_start(options) {
                return Some(false);
            }
        } else if last_failure.elapsed() >= period {
            return Some(true);
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

pub fn longest_start(options: &Options) -> Duration {
    options.timeout.clamp(LONGEST_START / 3, LONGEST_START)
}

fn answers(url: &str) -> bool {
    let agent: ureq::Agent = agent_config().timeout_global(Some(Duration::from_secs(3))).build().into();
    agent.get(url).call().is_ok_and(|reply| reply.status().is_success())
}

/// There is none if the settings turn the port off. Nor is there under `--root`, because the kubelet that answered would
/// not be the one that these files are for.
fn health_url(disk: &DiskState) -> Option<String> {
    let settings: Value = serde_json::from_str(disk.text(SETTINGS).unwrap_or_default()).unwrap_or_default();
    let port = settings.get("healthzPort").and_then(Value::as_u64).unwrap_or(DEFAULT_HEALTH_PORT);
    let address = settings.get("healthzBindAddress").and_then(Value::as_str).and_then(|text| text.parse().ok());
    let address = address.filter(|address: &IpAddr| !address.is_unspecified()).unwrap_or([127, 0, 0, 1].into());
    // A port that is out of range gives a URL that fails, as the kubelet does.
    let host = if address.is_ipv6() { format!("[{address}]") } else { address.to_string() };
    (port != 0 && disk.is_live()).then(|| format!("http://{host}:{port}/healthz"))
}
