//! `node-join sync`: fetches the kubelet's settings, and rolls them back if the kubelet fails with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use serde_json::Value;

use super::files::NodeFiles;
use super::options::Options;
use super::transport::Servers;
use super::{api_server, installed_credentials, restart};
use crate::outbound::direct_http::agent_config;
use crate::outbound::retry::{self, AttemptError, Deadline, Failure};
use crate::pki::sha256_hex;
use crate::system::files::{self, PRIVATE};
use crate::text::report;
use crate::wire::{KUBELET_PATH, Kubelet};

/// How long the kubelet must stay healthy. The restart command may return before the old kubelet has stopped, so one
/// healthy answer proves nothing.
const HEALTHY_PERIOD: Duration = Duration::from_secs(15);

/// How long the kubelet has to become healthy. It is well within the five minutes after which its pods are evicted.
const LONGEST_TRIAL: Duration = Duration::from_secs(90);

const DEFAULT_HEALTH_PORT: u64 = 10248;

pub fn run(options: &Options) -> Result<String, Failure> {
    let deadline = Deadline::after(options.timeout);
    let files = NodeFiles::new(&options.root, options.layout);
    let held = installed_credentials::inspect(&files, Timestamp::now())
        .context("sync needs the node's kubelet certificate, and there is no valid one; join first")?;
    let _lock = retry::until(&deadline, || {
        files.try_lock()?.ok_or_else(|| AttemptError::retry("another node-join is running"))
    })?;
    // An interrupted run may have left settings on trial. End that first, so that it does not depend on the server.
    end_trial(options, &files)?;
    if options.force {
        files::remove(&rejected(&files))?;
    }
    let servers = Servers::new(options, files.learnt_cas(&options.discovery.digest()?))?;
    let servers = servers.as_node(&held)?;
    // The query tells the server which settings this node has rejected, so that the admin hears of it.
    let fetch = || -> Result<Kubelet, Failure> {
        let query = fs::read(rejected(&files)).map(|text| format!("?rejected={}", sha256_hex(&text)));
        let path = format!("{KUBELET_PATH}{}", query.unwrap_or_default());
        let deadline = Deadline::after(options.timeout);
        retry::until(&deadline, || servers.first_answer(&deadline, |server| server.get(&path)))
    };

    let kubelet = fetch()?;
    let info = retry::until(&deadline, || servers.first_answer(&deadline, |server| server.info().cloned()))?;
    let has_moved = api_server::follow(options, &files, &held, &info);
    // The settings are synced even if the kubeconfig could not be.
    let summary = sync_settings(options, &files, &kubelet, || drop(fetch()))?;
    Ok(if has_moved? {
        format!("the kubeconfig has the server's API server and CAs; {summary}")
    } else {
        summary.to_owned()
    })
}

/// `report_rejection` tells the server that the kubelet failed with its settings.
fn sync_settings(
    options: &Options,
    files: &NodeFiles,
    kubelet: &Kubelet,
    report_rejection: impl Fn(),
) -> Result<&'static str, Failure> {
    if files.is_configured(kubelet) {
        restart::run_if_requested(options, files)?;
        return Ok("the kubelet's settings are up to date");
    }
    if !is_rejected(files, kubelet) {
        // Start a trial only if the kubelet is healthy. If it is already down, its health says nothing about the new
        // settings, and they may be the fix.
        if options.restart_command.is_some() && is_healthy(files) {
            files::write(&last_good(files), &fs::read(files.drop_in()).unwrap_or_default(), PRIVATE)?;
        }
        restart::request(options, files)?;
        files.configure(kubelet)?;
        end_trial(options, files)?;
        restart::run_if_requested(options, files)?;
        if files.is_configured(kubelet) {
            return Ok("the kubelet's settings have changed");
        }
        // If the server cannot be told now, the next run tells it.
        report_rejection();
    }
    Err(anyhow!(
        "the kubelet did not become healthy with the server's settings, so it keeps its last good ones. Its log has the \
         cause. Correct kubelet.config, or try the same again with `node-join sync --force`"
    )
    .into())
}

/// Writes the settings that came with a join, in such a way that `sync` can take them back.
pub fn apply_on_join(files: &NodeFiles, kubelet: &Kubelet) -> Result<()> {
    if let Ok(earlier) = fs::read(files.drop_in())
        && !files.is_configured(kubelet)
    {
        // A working kubelet keeps its settings until `sync` tries the new ones.
        if is_rejected(files, kubelet) || is_healthy(files) {
            return Ok(());
        }
        if files.root() == Path::new("/") && !last_good(files).exists() {
            files::write(&last_good(files), &earlier, PRIVATE)?;
        }
    }
    files.configure(kubelet)
}

/// If new settings are on trial, keeps them once the kubelet is healthy, and otherwise goes back to the old.
fn end_trial(options: &Options, files: &NodeFiles) -> Result<()> {
    let Ok(earlier) = fs::read(last_good(files)) else { return Ok(()) };
    if options.restart_command.is_none() {
        return Ok(());
    }
    // A restart command that waits for the kubelet fails if the kubelet dies.
    let has_restarted = restart::run_if_requested(options, files)
        .inspect_err(|error| report(format_args!("node-join: {error:#}")))
        .is_ok();
    if !has_restarted || !becomes_healthy(files, options.timeout.clamp(2 * HEALTHY_PERIOD, LONGEST_TRIAL)) {
        let tried = fs::read(files.drop_in()).unwrap_or_default();
        // The two are equal if an earlier run was interrupted while it rolled back.
        if tried != earlier {
            files::write(&rejected(files), &tried, PRIVATE)?;
        }
        restart::request(options, files)?;
        if earlier.is_empty() {
            files.configure(&Kubelet::default())
        } else {
            files::write(&files.drop_in(), &earlier, PRIVATE)
        }?;
    }
    files::remove(&last_good(files))?;
    restart::run_if_requested(options, files)
}

fn becomes_healthy(files: &NodeFiles, timeout: Duration) -> bool {
    let start = Instant::now();
    let mut last_failure = start;
    // Settings that turn the health port off cannot be judged, so they count as healthy.
    while health_url(files).is_some() && last_failure.elapsed() < HEALTHY_PERIOD {
        if !is_healthy(files) {
            last_failure = Instant::now();
            if start.elapsed() > timeout {
                return false;
            }
        }
        std::thread::sleep(Duration::from_millis(500));
    }
    true
}

/// Whether the kubelet's health check passes. It is false under `--root`, because the kubelet that answered would not
/// be the one that these files are for.
fn is_healthy(files: &NodeFiles) -> bool {
    let agent: ureq::Agent = agent_config().timeout_global(Some(Duration::from_secs(3))).build().into();
    files.root() == Path::new("/")
        && health_url(files).is_some_and(|url| agent.get(url).call().is_ok_and(|reply| reply.status().is_success()))
}

fn health_url(files: &NodeFiles) -> Option<String> {
    let settings: Value = serde_json::from_slice(&fs::read(files.drop_in()).unwrap_or_default()).unwrap_or_default();
    let port = settings.get("healthzPort").and_then(Value::as_u64).unwrap_or(DEFAULT_HEALTH_PORT);
    let address = settings.get("healthzBindAddress").and_then(Value::as_str).and_then(|text| text.parse().ok());
    let address =
        address.filter(|address: &std::net::IpAddr| !address.is_unspecified()).unwrap_or([127, 0, 0, 1].into());
    // A port that is out of range gives a URL that fails, as the kubelet does.
    let host = if address.is_ipv6() { format!("[{address}]") } else { address.to_string() };
    (port != 0).then(|| format!("http://{host}:{port}/healthz"))
}

fn is_rejected(files: &NodeFiles, kubelet: &Kubelet) -> bool {
    fs::read_to_string(rejected(files)).is_ok_and(|text| text == kubelet.drop_in())
}

/// The earlier drop-in, which is there only while a new one is on trial.
fn last_good(files: &NodeFiles) -> PathBuf {
    files.state().join("last-good-settings")
}

fn rejected(files: &NodeFiles) -> PathBuf {
    files.state().join("rejected-settings")
}
