//! Follows the config file and every file that it names.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;

use super::app::App;
use crate::config::{Config, Origin};
use crate::settings::Folder;
use crate::telemetry::metrics::METRICS;

/// How often the files are compared. Contents are compared, not times or events,
/// so a ConfigMap's swap of symbolic links is seen like any edit.
const PAUSE: Duration = Duration::from_secs(1);

/// `started_with` is the config that the process began with.
pub async fn follow(origin: &Origin, started_with: &Config, apps: &watch::Sender<Arc<App>>) {
    let mut files = Arc::clone(&started_with.folder);
    loop {
        tokio::time::sleep(PAUSE).await;
        let seen = Arc::clone(&files);
        if !tokio::task::spawn_blocking(move || seen.has_changed()).await.unwrap_or(false) {
            continue;
        }
        // The files that this attempt reads are watched next, even if it fails, since a change to one could fix it.
        files = origin.folder();
        let current = Arc::clone(&apps.borrow());
        let outcome = rebuild(origin, &files, started_with, &current).await;
        METRICS.count_reload(outcome.is_ok());
        match outcome {
            Ok(app) => {
                apps.send_replace(Arc::new(app));
                tracing::info!("reloaded");
            }
            Err(error) => tracing::error!(cause = format!("{error:#}"), "cannot reload, so the last good config stays"),
        }
    }
}

async fn rebuild(origin: &Origin, files: &Arc<Folder>, started_with: &Config, current: &App) -> Result<App> {
    let config = origin.load(files)?;
    let app = App::new(&config, &current.process, || Ok(Arc::clone(&current.admission.ledger))).await?;
    // A key that does not work yet is worth waiting for at the start, but must not replace one that does.
    if let Some(authority) = app.admission.issuer.authority()
        && let Some(why) = authority.not_ready_reason().await
    {
        anyhow::bail!("signer: {why}");
    }
    let waiting: Vec<&str> = needing_restart(&config)
        .into_iter()
        .zip(needing_restart(started_with))
        .filter(|(new, old)| new != old)
        .map(|((name, _), _)| name)
        .collect();
    METRICS.restart_needed.set(i64::from(!waiting.is_empty()));
    if !waiting.is_empty() {
        tracing::warn!(settings = waiting.join(", "), "these settings take effect only after a restart");
    }
    Ok(app)
}

/// The settings that a reload cannot change, each in a form that can be compared.
fn needing_restart(config: &Config) -> [(&'static str, String); 8] {
    [
        ("kops", format!("{:?}", config.kops)),
        ("nodeup.listen", format!("{:?}", config.nodeup.as_ref().map(|nodeup| nodeup.listen))),
        ("listen", format!("{:?}", config.listen)),
        ("metricsListen", format!("{:?}", config.metrics_listen)),
        ("limits", format!("{:?}", config.limits)),
        ("kubernetes", format!("{:?}", config.kubernetes)),
        ("standalone", format!("{:?}", config.standalone)),
        ("lifecycle.deleteStaleNodes", config.lifecycle.delete_stale_nodes.to_string()),
    ]
}
