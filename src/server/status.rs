//! Keeps this replica's status up to date in its log, and the review's findings in the metrics.

use std::time::Duration;

use tokio::time::Instant;

use super::app::{App, Live};
use super::process::ReloadState;
use crate::controller::Reconciler;
use crate::telemetry::metrics::{METRICS, set_count};
use crate::telemetry::observations::Observer;
use crate::telemetry::replica_status::{Notice, NoticeKind, ReplicaStatus};
use crate::text::printable;

const PAUSE: Duration = Duration::from_secs(1);

/// The webhook counts as called for this long. An API server with a kubelet asks every few seconds.
const WEBHOOK_MEMORY: Duration = Duration::from_mins(15);

/// How many notices the log holds. The metrics count them all.
const MOST_NOTICES: usize = 20;

/// How many of the records that cannot be reconciled it names.
const MOST_FAILURES: usize = 3;

#[derive(Default)]
pub struct Reporter {
    webhook_calls: u64,
    webhook_called_at: Option<Instant>,
    /// The notices of the brake that have been logged.
    logged_holds: Vec<String>,
}

impl Reporter {
    pub async fn run(&mut self, live: &Live, reconciler: &Reconciler) {
        loop {
            self.update(&live.get(), reconciler).await;
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn update(&mut self, app: &App, reconciler: &Reconciler) {
        let calls = METRICS.webhook_calls.get();
        if std::mem::replace(&mut self.webhook_calls, calls) != calls {
            self.webhook_called_at = Some(Instant::now());
        }
        let failures = reconciler.failures();
        set_count(&METRICS.reconcile_failures, failures.len());
        let mut notices = reconciler.notices();
        let observer = app.admission.observer.as_ref();
        notices.extend(observer.into_iter().flat_map(Observer::notices));
        METRICS.observing.set(observer.is_some().into());
        self.log_holds(&notices);
        for kind in NoticeKind::ALL {
            METRICS.set_reviewed(kind.as_str(), notices.iter().filter(|it| it.kind == kind).map(|it| it.count).sum());
        }
        notices.sort_by_key(|notice| notice.kind);
        notices.truncate(MOST_NOTICES);
        let not_ready_reason = app.not_ready_reason().await;
        app.process.audit.decisions.set_status(ReplicaStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            is_unready: not_ready_reason.is_some(),
            is_observing: observer.is_some(),
            problems: not_ready_reason.map(str::to_owned).into_iter().chain(other_problems(app, &failures)).collect(),
            webhook_is_called: self.webhook_called_at.is_some_and(|at| at.elapsed() < WEBHOOK_MEMORY),
            expiries: app.expiries().into_iter().filter_map(|(name, at)| Some((name.to_owned(), at?))).collect(),
            notices,
            api_servers: app.process.api_servers.lock().clone(),
            cas: super::ca_reports::of_replica(app),
        });
    }

    fn log_holds(&mut self, notices: &[Notice]) {
        let holds = || notices.iter().filter(|notice| notice.kind == NoticeKind::Held);
        for notice in holds().filter(|notice| !self.logged_holds.contains(&notice.text)) {
            tracing::error!(%notice, "the config would refuse too many running nodes. {}", notice.kind.advice());
        }
        self.logged_holds = holds().map(|notice| notice.text.clone()).collect();
    }
}

fn other_problems(app: &App, failures: &[(String, String)]) -> Vec<String> {
    let ReloadState { failure, needs_restart } = *app.process.reload.lock();
    let own = [failure, needs_restart.then_some("a changed setting waits for a restart")];
    let named = failures.iter().take(MOST_FAILURES).map(|(name, cause)| printable(&format!("{name}: {cause}")));
    let unnamed = failures.len().saturating_sub(MOST_FAILURES);
    let rest = (unnamed > 0).then(|| format!("it cannot reconcile {unnamed} more of the records"));
    own.into_iter()
        .flatten()
        .map(str::to_owned)
        .chain(app.admission.gates.problems())
        .chain(named)
        .chain(rest)
        .collect()
}
