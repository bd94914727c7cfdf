//! Finds out whether the kubelet stays up after a join, and says why not: on the console, and to the server.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::disk::DiskState;
use super::files::{JOIN_SECRET, LEARNT_CAS};
use super::kubelet::longest_start;
use super::options::Options;
use super::transport::Servers;
use crate::outbound::retry::{AttemptError, Deadline};
use crate::text::{printable, report};
use crate::wire::{KUBELET_FAILURE_PATH, KubeletFailure};

/// A kubelet that cannot run on its host exits within a few seconds.
const STEADY: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The exit status with which systemd says that it could not run a unit's program.
const CANNOT_EXECUTE: &str = "203";

/// The properties of `kubelet.service`.
struct Unit(BTreeMap<String, String>);

/// Waits until the kubelet has been running for a while. It asks systemd and not the health port, which the cluster's own
/// config may have moved. If systemd cannot be asked, nothing is known, and nothing is reported.
pub fn watch(options: &Options, disk: &DiskState) -> Result<()> {
    let start = Instant::now();
    while let Some(unit) = Unit::read().filter(|unit| !unit.is_steady() && !unit.is_stopped_on_purpose()) {
        if start.elapsed() > longest_start(options) && unit.get("SubState") != "running" {
            return Err(tell_server(options, disk, &format!("the kubelet does not run: {}", unit.cause())));
        }
        if start.elapsed() > 2 * longest_start(options) {
            return Err(tell_server(options, disk, &format!("the kubelet keeps restarting: {}", unit.cause())));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// Sends the cause, and returns it as an error for the console.
pub fn tell_server(options: &Options, disk: &DiskState, cause: &str) -> anyhow::Error {
    let cause = printable(cause);
    if let Some((name, secret)) = disk.variable("NODE_NAME=").zip(disk.text(JOIN_SECRET)) {
        let failure = KubeletFailure {
            node_name: name.to_owned(),
            join_secret: secret.trim().to_owned().into(),
            cause: cause.clone(),
        };
        let servers = Servers::new(options, disk.text(LEARNT_CAS)).map_err(AttemptError::from);
        let deadline = Deadline::after(options.timeout);
        let sent = servers.and_then(|servers| {
            servers.first_answer(&deadline, |server| server.post::<serde_json::Value>(KUBELET_FAILURE_PATH, &failure))
        });
        if let Err(why) = sent {
            report(format_args!("node-join: warning: cannot tell the server: {}", why.into_message()));
        }
    }
    anyhow!("the machine has joined, but {cause}")
}

impl Unit {
    fn read() -> Option<Self> {
        let properties = "--property=LoadState,SubState,ExecMainStartTimestampMonotonic,ExecMainStatus";
        let text = output("systemctl", &["show", properties, "kubelet.service"])?;
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Some(Self(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())).filter(|it| !it.0.is_empty())
    }

    fn get(&self, property: &str) -> &str {
        self.0.get(property).map_or("", String::as_str)
    }

    fn is_steady(&self) -> bool {
        let uptime = std::fs::read_to_string("/proc/uptime").ok();
        let uptime =
            uptime.and_then(|text| text.split('.').next()?.parse().ok()).map_or(Duration::MAX, Duration::from_secs);
        let started = Duration::from_micros(self.get("ExecMainStartTimestampMonotonic").parse().unwrap_or(0));
        self.get("SubState") == "running" && uptime.saturating_sub(started) >= STEADY
    }

    /// Whether it has run and was then stopped, as for maintenance. A kubelet that fails is restarted.
    fn is_stopped_on_purpose(&self) -> bool {
        self.get("SubState") == "dead" && !["", "0"].contains(&self.get("ExecMainStartTimestampMonotonic"))
    }

    fn cause(&self) -> String {
        match (self.get("LoadState"), self.get("SubState"), self.get("ExecMainStatus")) {
            ("not-found", ..) => "this machine has no kubelet.service".to_owned(),
            ("masked", ..) => "kubelet.service is masked".to_owned(),
            (_, _, CANNOT_EXECUTE) => "systemd cannot run the program that kubelet.service names".to_owned(),
            (_, "dead", "0") => "kubelet.service is stopped".to_owned(),
            (_, _, status) => {
                let log = output("journalctl", &["--unit=kubelet.service", "--boot", "--lines=300", "--output=cat"]);
                let otherwise = || format!("it exits with status {status}; `journalctl --unit kubelet` has its log");
                log.as_deref().and_then(fatal_error).unwrap_or_else(otherwise)
            }
        }
    }
}

/// The last error in a kubelet's log at which it exited, without the log's own prefix.
fn fatal_error(log: &str) -> Option<String> {
    const MARKS: [&str; 4] =
        ["\"command failed\" err=", "\"Failed to start ContainerManager\" err=", "Error: ", "panic: "];
    log.lines().rev().find_map(|line| {
        let marked = MARKS
            .iter()
            .find_map(|mark| line.split_once(mark).filter(|(before, _)| before.is_empty() || before.ends_with("] ")));
        Some(marked?.1.trim_matches('"').replace("\\\"", "\""))
    })
}

fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
