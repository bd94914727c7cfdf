//! Prometheus metrics. Every label's value is one of ours, so their number is bounded.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

use super::App;
use crate::telemetry::metrics::{
    BROKEN_WATCHES, CLOUD_CALLS, CSR_BACKLOG, CSR_VERDICTS, EARLIEST_NODE_EXPIRY, HELD_MACHINES, LOST_LOG_LINES,
    Labels, OVERDUE_NODES, STEPS, UNRECORDED_NODES, UNRENEWED_NODES,
};

pub struct Metrics {
    registry: Registry,
    decisions: Family<Labels<3>, Counter>,
    pub settings_rejected: Counter,
    pub webhook_calls: Counter,
    pub webhook_denials: Counter,
    unreadable_records: Gauge,
    time: Gauge,
    clock_skew: Gauge,
    reloads: Family<Labels<1>, Counter>,
    reload_failed: Gauge,
    pub restart_needed: Gauge,
    expiries: Family<Labels<1>, Gauge>,
    ledger_ready: Gauge,
    drops: Family<Labels<1>, Counter>,
    downloads: Family<Labels<1>, Counter>,
    /// A gauge, since a counter's name would gain `_total`, and the kops server's had none.
    kops: Family<Labels<1>, Gauge>,
}

impl Metrics {
    pub fn new(serves_kops: bool) -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }

        let mut registry = Registry::with_prefix("node_authorizer");
        let all = &mut registry;
        all.register("step_seconds", "The time that each step of a join took", STEPS.clone());
        all.register("cloud_calls", "Calls to the clouds, by API and result", CLOUD_CALLS.clone());
        all.register("csr_verdicts", "CSRs that were approved or denied", CSR_VERDICTS.clone());
        all.register("csr_backlog", "CSRs that wait for a verdict, or to be recorded", CSR_BACKLOG.clone());
        all.register("watch_broken", "1 while a resource cannot be listed or watched", BROKEN_WATCHES.clone());
        all.register("machines_held", "Absent machines that are held back from being cut off", HELD_MACHINES.clone());
        all.register("log_lines_lost", "Log lines that could not be written", LOST_LOG_LINES.clone());
        all.register("nodes_without_record", "Nodes that have no owner in the ledger", UNRECORDED_NODES.clone());
        all.register("nodes_without_renewal", "Nodes whose renewals nothing will approve", UNRENEWED_NODES.clone());
        all.register("nodes_renewal_overdue", "Running nodes that should have renewed by now", OVERDUE_NODES.clone());
        all.register(
            "node_expiry_timestamp_seconds",
            "When the first node's certificate expires",
            EARLIEST_NODE_EXPIRY.clone(),
        );
        let metrics = Self {
            settings_rejected: add(all, "settings_rejected", "Reports that a kubelet died on its present settings"),
            webhook_calls: add(all, "webhook_calls", "Reviews that an API server sent to the webhook"),
            unreadable_records: add(all, "records_unreadable", "NodeJoin objects that cannot be read"),
            decisions: add(all, "decisions", "Join requests, by how they were answered"),
            webhook_denials: add(all, "webhook_denials", "Nodes' requests that the webhook denied"),
            time: add(all, "time_seconds", "This replica's clock"),
            clock_skew: add(all, "clock_skew_seconds", "The most by which this replica's clock is ahead of another"),
            reloads: add(all, "reloads", "Reloads of the config and its files, by result"),
            reload_failed: add(all, "reload_failed", "1 while the files are bad, and the last good config is in use"),
            restart_needed: add(all, "restart_needed", "1 while a changed setting waits for a restart"),
            expiries: add(all, "certificate_expiry_timestamp_seconds", "When each certificate in use expires"),
            ledger_ready: add(all, "ledger_ready", "1 while the ledger can be used"),
            drops: add(all, "connections_dropped", "Connections that were closed with no answer, by why"),
            downloads: add(all, "downloads", "Requests for node-join, by result"),
            kops: add(all, "counter", "Requests on the kops route that were allowed or denied"),
            registry,
        };
        for action in ["allowed", "denied"].into_iter().filter(|_| serves_kops) {
            metrics.kops.get_or_create(&[("action", action)]).set(0);
        }
        // From zero, so that an alert sees the first one as an increase.
        metrics.downloads.get_or_create(&[("result", "missing")]).inc_by(0);
        CSR_VERDICTS.get_or_create(&[("outcome", "deny"), ("reason", "NoLongerAdmitted")]).inc_by(0);
        BROKEN_WATCHES.get_or_create(&[("resource", "nodejoins")]).inc_by(0);
        metrics
    }

    pub fn count_reload(&self, worked: bool) {
        self.reloads.get_or_create(&[("result", if worked { "ok" } else { "error" })]).inc();
        self.reload_failed.set(i64::from(!worked));
    }

    pub fn count_decision(&self, authorizer: &'static str, outcome: &'static str, reason: &'static str) {
        self.decisions.get_or_create(&[("authorizer", authorizer), ("outcome", outcome), ("reason", reason)]).inc();
    }

    pub fn count_drop(&self, why: &'static str) {
        self.drops.get_or_create(&[("why", why)]).inc();
    }

    pub fn count_download(&self, result: &'static str) {
        self.downloads.get_or_create(&[("result", result)]).inc();
    }

    pub fn count_kops(&self, action: &'static str) {
        self.kops.get_or_create(&[("action", action)]).inc();
    }
}

pub async fn render(State(app): State<Arc<App>>) -> impl IntoResponse {
    let metrics = &app.fixed.metrics;
    metrics.ledger_ready.set(i64::from(app.admission.ledger.readiness().await.is_ok()));
    metrics.unreadable_records.set(i64::try_from(app.admission.ledger.unreadable().len()).unwrap_or(i64::MAX));
    let now = jiff::Timestamp::now();
    metrics.time.set(now.as_second());
    metrics.clock_skew.set(app.admission.clocks.skews(now).largest().as_secs());
    let signer = app.admission.issuer.authority().map(|authority| authority.expires_at());
    for (name, expiry) in [("server", app.identity.expires_at()), ("signer", signer), ("bundle", app.bundle_expires_at)]
    {
        let labels = [("certificate", name)];
        match expiry {
            Some(expiry) => _ = metrics.expiries.get_or_create(&labels).set(expiry.as_second()),
            None => _ = metrics.expiries.remove(&labels),
        }
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &metrics.registry);
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
