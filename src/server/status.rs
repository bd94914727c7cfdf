//! Keeps this replica's status up to date in its log, and the review's findings in the metrics.

use std::time::Duration;

use tokio::time::Instant;

use super::app::{App, Live};
use crate::deny_brake::Reach;
use crate::telemetry::metrics::METRICS;
use crate::telemetry::replica_status::{Notice, NoticeKind, ReplicaStatus};

const PAUSE: Duration = Duration::from_secs(1);

/// The webhook counts as called for this long. An API server with a kubelet asks every few seconds.
const WEBHOOK_MEMORY: Duration = Duration::from_mins(15);

/// How many notices the log holds. The metrics count them all.
const MOST_NOTICES: usize = 20;

#[derive(Default)]
pub struct Reporter {
    webhook_calls: u64,
    webhook_called_at: Option<Instant>,
    /// The rules that have been logged as suspended.
    suspended: Vec<String>,
}

impl Reporter {
    pub async fn run(&mut self, live: &Live) {
        loop {
            self.update(&live.get()).await;
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn update(&mut self, app: &App) {
        let calls = METRICS.webhook_calls.get();
        if std::mem::replace(&mut self.webhook_calls, calls) != calls {
            self.webhook_called_at = Some(Instant::now());
        }
        let reaches = app.admission.deny_brake.reaches();
        self.log_suspensions(&reaches);
        let reviewed = app.admission.review_notices.lock().clone();
        let mut notices: Vec<Notice> = reaches.iter().map(notice).chain(reviewed).collect();
        for kind in NoticeKind::ALL {
            METRICS.set_reviewed(kind.as_str(), notices.iter().filter(|it| it.kind == kind).map(|it| it.count).sum());
        }
        notices.sort_by_key(|notice| notice.kind);
        notices.truncate(MOST_NOTICES);
        let not_ready_reason = app.admission.not_ready_reason().await;
        app.process.audit.decisions.set_status(ReplicaStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            is_unready: not_ready_reason.is_some(),
            problems: not_ready_reason.map(str::to_owned).into_iter().chain(other_problems(app)).collect(),
            webhook_is_called: self.webhook_called_at.is_some_and(|at| at.elapsed() < WEBHOOK_MEMORY),
            expiries: app.expiries().into_iter().filter_map(|(name, at)| Some((name.to_owned(), at?))).collect(),
            notices,
        });
    }

    fn log_suspensions(&mut self, reaches: &[Reach]) {
        let suspended = || reaches.iter().filter(|reach| reach.is_suspended());
        for Reach { rule, limit, .. } in suspended().filter(|reach| !self.suspended.contains(&reach.rule)) {
            let advice = NoticeKind::Held.advice();
            tracing::error!(rule, limit, "a deny rule matches too many nodes, so they go on renewing. {advice}");
        }
        self.suspended = suspended().map(|reach| reach.rule.clone()).collect();
    }
}

fn notice(reach: &Reach) -> Notice {
    let Reach { rule, nodes, limit } = reach;
    if reach.is_suspended() {
        let text = format!("the rule {rule} denies, but that go on renewing because they are more than {limit}");
        return Notice::new(NoticeKind::Held, text, nodes);
    }
    Notice::new(NoticeKind::Denied, format!("the rule {rule} denies"), nodes)
}

fn other_problems(app: &App) -> impl Iterator<Item = String> {
    let own = [
        (METRICS.reload_failed.get() > 0).then_some("its files are bad, so it uses the last good config"),
        (METRICS.restart_needed.get() > 0).then_some("a changed setting waits for a restart"),
    ];
    own.into_iter().flatten().map(str::to_owned).chain(app.admission.gates.problems())
}
