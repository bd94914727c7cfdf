//! Follows the config file and every file that it names.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::watch;
use tokio::time::Instant;

use super::app::App;
use crate::config::{Config, Origin};
use crate::settings::Folder;
use crate::telemetry::metrics::METRICS;

/// How often the files are compared. Contents are compared, not times or events,
/// so a ConfigMap's swap of symbolic links is seen like any edit.
const PAUSE: Duration = Duration::from_secs(1);

/// How long after a failure unchanged files are loaded again. Each load may log in to Vault, which locks a role out
/// after five refused logins that are less than 15 minutes apart, whichever of up to four replicas made them.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_mins(61);

/// `started_with` is the config that the process began with.
pub async fn follow(origin: &Origin, started_with: &Config, apps: &watch::Sender<Arc<App>>) {
    let process = Arc::clone(&apps.borrow().process);
    let mut files = Arc::clone(&started_with.folder);
    let mut retry_at: Option<Instant> = None;
    // A config whose signer does not work yet.
    let mut waiting: Option<App> = None;
    loop {
        tokio::time::sleep(PAUSE).await;
        let seen = Arc::clone(&files);
        let has_changed = tokio::task::spawn_blocking(move || seen.has_changed()).await.unwrap_or(false);
        let outcome = if has_changed || retry_at.is_some_and(|at| at <= Instant::now()) {
            // The files that this attempt reads are watched next, even if it fails, since a change to one could fix it.
            files = origin.folder();
            waiting = None;
            reload(origin, &files, started_with, apps, &mut waiting).await
        } else if let Some(app) = &waiting
            && signer_problem(app).await.is_none()
        {
            waiting.take().into_iter().for_each(|app| _ = apps.send_replace(Arc::new(app)));
            Ok(())
        } else {
            continue;
        };
        retry_at = (outcome.is_err() && waiting.is_none()).then(|| Instant::now() + PAUSE_AFTER_FAILURE);
        process.reload.lock().failure = outcome.is_err().then_some(match waiting {
            Some(_) => "its new signer does not work yet, so it uses the earlier one",
            None => "its files are bad, so it uses the last good config",
        });
        METRICS.count_reload(outcome.is_ok());
        match outcome {
            Ok(()) => tracing::info!("reloaded"),
            Err(error) => tracing::error!(cause = format!("{error:#}"), "cannot reload, so what is in use stays"),
        }
    }
}

/// Puts the files' config in use. If only its signer is in the way, it is left in `waiting`.
async fn reload(
    origin: &Origin,
    files: &Arc<Folder>,
    started_with: &Config,
    apps: &watch::Sender<Arc<App>>,
    waiting: &mut Option<App>,
) -> Result<()> {
    let current = Arc::clone(&apps.borrow());
    let config = origin.load(files)?;
    let build = async |issuer| {
        let app = App::new(&config, &current.process, issuer, || Ok(Arc::clone(&current.admission.ledger))).await;
        app.inspect(|app| app.identity.fall_back_on(&current.identity))
    };
    let app = build(None).await?;
    let unchanged = needing_restart(started_with);
    let changed = needing_restart(&config).into_iter().filter(|setting| !unchanged.contains(setting));
    let changed: Vec<&str> = changed.map(|(name, _)| name).collect();
    current.process.reload.lock().needs_restart = !changed.is_empty();
    METRICS.restart_needed.set(i64::from(!changed.is_empty()));
    if !changed.is_empty() {
        tracing::warn!(settings = changed.join(", "), "these settings take effect only after a restart");
    }

    // A key that does not work yet is worth waiting for at the start, but must not replace one that does.
    let Some(problem) = signer_problem(&app).await else {
        apps.send_replace(Arc::new(app));
        return Ok(());
    };
    let can_keep_signer = app.ca_bundle == current.ca_bundle && current.admission.issuer.authority().is_some();
    *waiting = Some(app);
    // The new rules need not wait. Otherwise the old ones would admit machines as soon as an outage of the signer ends.
    if can_keep_signer && let Ok(app) = build(Some(Arc::clone(&current.admission.issuer))).await {
        apps.send_replace(Arc::new(app));
        bail!("signer: {problem}; that concerns only the signer, and the rest of the new config is in use");
    }
    bail!("signer: {problem}")
}

async fn signer_problem(app: &App) -> Option<&'static str> {
    app.admission.issuer.authority()?.not_ready_reason().await
}

/// The settings that a reload cannot change, each in a form that can be compared.
fn needing_restart(config: &Config) -> [(&'static str, String); 10] {
    [
        ("kops", format!("{:?}", config.kops)),
        ("nodeup.listen", format!("{:?}", config.nodeup.as_ref().map(|nodeup| nodeup.listen))),
        ("listen", format!("{:?}", config.listen)),
        ("metricsListen", format!("{:?}", config.metrics_listen)),
        ("limits", format!("{:?}", config.limits)),
        ("kubernetes", format!("{:?}", config.kubernetes)),
        ("standalone", format!("{:?}", config.standalone)),
        ("webhook.admission", config.webhook.admission.to_string()),
        ("webhook.admissionPort", config.webhook.admission_port.to_string()),
        ("lifecycle.deleteStaleNodes", config.lifecycle.delete_stale_nodes.to_string()),
    ]
}
