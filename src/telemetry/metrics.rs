//! The Prometheus metrics. They belong to the process, so that they outlast a reload.

use std::sync::LazyLock;
use std::time::Instant;

use futures::FutureExt;
use jiff::Timestamp;
use parking_lot::RwLock;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// A label's value is always a constant of ours and never a caller's text, so the number of series is bounded.
pub type Labels<const N: usize> = [(&'static str, &'static str); N];

const SECONDS: [f64; 13] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// [`Metrics::new`] has each one's name and meaning.
pub struct Metrics {
    registry: RwLock<Registry>,
    steps: Family<Labels<1>, Histogram>,
    decisions: Family<Labels<3>, Counter>,
    cloud_calls: Family<Labels<2>, Counter>,
    csr_verdicts: Family<Labels<2>, Counter>,
    broken_watches: Family<Labels<1>, Gauge>,
    reloads: Family<Labels<1>, Counter>,
    reviewed: Family<Labels<1>, Gauge>,
    expiries: Family<Labels<1>, Gauge>,
    drops: Family<Labels<1>, Counter>,
    downloads: Family<Labels<1>, Counter>,
    admission_reviews: Family<Labels<1>, Counter>,
    enforcement: Family<Labels<2>, Gauge>,
    pub revocations_without_record: Gauge,
    pub csr_backlog: Gauge,
    pub held_machines: Gauge,
    pub lost_log_lines: Counter,
    pub unrecorded_nodes: Gauge,
    pub unrenewed_nodes: Gauge,
    pub overdue_nodes: Gauge,
    pub earliest_node_expiry: Gauge,
    pub settings_rejected: Counter,
    pub kubelet_failures: Counter,
    pub webhook_calls: Counter,
    pub webhook_denials: Counter,
    pub unreadable_records: Gauge,
    pub reconcile_failures: Gauge,
    pub time: Gauge,
    pub clock_skew: Gauge,
    pub reload_failed: Gauge,
    pub restart_needed: Gauge,
    pub ledger_ready: Gauge,
    pub observing: Gauge,
    pub revoked_nodes: Gauge,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }

        let mut registry = Registry::with_prefix("node_authorizer");
        let all = &mut registry;
        let steps: Family<Labels<1>, Histogram> = Family::new_with_constructor(|| Histogram::new(SECONDS));
        all.register("step_seconds", "The time that each step of a join took", steps.clone());
        let metrics = Self {
            steps,
            decisions: add(all, "decisions", "Join requests, by how they were answered"),
            cloud_calls: add(all, "cloud_calls", "Calls to the clouds, by API and result"),
            csr_verdicts: add(all, "csr_verdicts", "CSRs that were approved or denied"),
            broken_watches: add(all, "watch_broken", "1 while a resource cannot be listed or watched"),
            reloads: add(all, "reloads", "Reloads of the config and its files, by result"),
            reload_failed: add(all, "reload_failed", "1 while the files are bad, and the last good config is in use"),
            expiries: add(all, "certificate_expiry_timestamp_seconds", "When each certificate in use expires"),
            drops: add(all, "connections_dropped", "Connections that were closed with no answer, by why"),
            downloads: add(all, "downloads", "Requests for node-join, by result"),
            csr_backlog: add(all, "csr_backlog", "CSRs that wait for a verdict, for a signer, or to be recorded"),
            held_machines: add(all, "machines_held", "Absent machines that are held back from being cut off"),
            reviewed: add(
                all,
                "nodes_reviewed",
                "Nodes on record of which the rules now say something else, by finding",
            ),
            lost_log_lines: add(all, "log_lines_lost", "Log lines that could not be written"),
            unrecorded_nodes: add(all, "nodes_without_record", "Nodes that have no owner in the ledger"),
            unrenewed_nodes: add(all, "nodes_without_renewal", "Nodes whose renewals nothing will approve"),
            overdue_nodes: add(all, "nodes_renewal_overdue", "Running nodes that should have renewed by now"),
            earliest_node_expiry: add(
                all,
                "node_expiry_timestamp_seconds",
                "When the first node's certificate expires",
            ),
            settings_rejected: add(all, "settings_rejected", "Reports that a kubelet died on its present settings"),
            kubelet_failures: add(
                all,
                "kubelet_failures",
                "Reports that a machine has joined, and its kubelet does not run",
            ),
            webhook_calls: add(all, "webhook_calls", "Reviews that an API server sent to the webhook"),
            webhook_denials: add(all, "webhook_denials", "Nodes' requests that the webhook denied"),
            admission_reviews: add(all, "admission_reviews", "Reviews by the admission webhooks, by result"),
            enforcement: add(all, "api_servers", "API servers, by layer of enforcement and its state there"),
            revocations_without_record: add(
                all,
                "revocations_without_record",
                "Names in the admission policy whose records show no revocation",
            ),
            unreadable_records: add(all, "records_unreadable", "NodeJoin objects that cannot be read"),
            reconcile_failures: add(all, "reconcile_failures", "Checks and updates of records that keep failing"),
            time: add(all, "time_seconds", "This replica's clock"),
            clock_skew: add(all, "clock_skew_seconds", "The most by which this replica's clock is ahead of another"),
            restart_needed: add(all, "restart_needed", "1 while a changed setting waits for a restart"),
            ledger_ready: add(all, "ledger_ready", "1 while the ledger can be used"),
            revoked_nodes: add(all, "nodes_revoked", "Names in the admission policy"),
            observing: add(all, "observing", "1 while the config has mode: observe"),
            registry: registry.into(),
        };
        // These series start at zero, so that an alert sees the first event as an increase.
        metrics.downloads.get_or_create(&[("result", "missing")]).inc_by(0);
        metrics.csr_verdicts.get_or_create(&[("outcome", "deny"), ("reason", "NoLongerAdmitted")]).inc_by(0);
        metrics.csr_verdicts.get_or_create(&[("outcome", "allow"), ("reason", "SignerFailed")]).inc_by(0);
        metrics.watch_broken("nodejoins");
        metrics.set_api_servers("policy", "off", 0);
        metrics
    }

    /// Adds a metric that only one plug-in has.
    pub fn register(&self, name: &str, help: &str, metric: impl Metric) {
        self.registry.write().register(name, help, metric);
    }

    /// Every metric, in the OpenMetrics text format.
    pub fn to_text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry.read());
        text
    }

    pub fn watch_broken(&self, resource: &'static str) -> Gauge {
        self.broken_watches.get_or_create_owned(&[("resource", resource)])
    }

    pub fn set_expiry(&self, certificate: &'static str, expiry: Option<Timestamp>) {
        let labels = [("certificate", certificate)];
        match expiry {
            Some(expiry) => _ = self.expiries.get_or_create(&labels).set(expiry.as_second()),
            None => _ = self.expiries.remove(&labels),
        }
    }

    pub fn set_reviewed(&self, finding: &'static str, nodes: usize) {
        set_count(&self.reviewed.get_or_create_owned(&[("finding", finding)]), nodes);
    }

    pub fn set_api_servers(&self, layer: &'static str, state: &'static str, count: usize) {
        set_count(&self.enforcement.get_or_create_owned(&[("layer", layer), ("state", state)]), count);
    }

    pub fn count_admission_review(&self, result: &'static str) {
        self.admission_reviews.get_or_create(&[("result", result)]).inc();
    }

    pub fn count_reload(&self, worked: bool) {
        self.reloads.get_or_create(&[("result", if worked { "ok" } else { "error" })]).inc();
        self.reload_failed.set(i64::from(!worked));
    }

    pub fn count_decision(&self, authorizer: &'static str, outcome: &'static str, reason: &'static str) {
        self.decisions.get_or_create(&[("authorizer", authorizer), ("outcome", outcome), ("reason", reason)]).inc();
    }

    pub fn count_csr_verdict(&self, outcome: &'static str, reason: &'static str) {
        self.csr_verdicts.get_or_create(&[("outcome", outcome), ("reason", reason)]).inc();
    }

    pub fn count_drop(&self, why: &'static str) {
        self.drops.get_or_create(&[("why", why)]).inc();
    }

    pub fn count_download(&self, result: &'static str) {
        self.downloads.get_or_create(&[("result", result)]).inc();
    }

    /// `reply` is the HTTP status and the body, if there was a reply. A 404 is an answer, and counts as `ok`.
    pub fn count_cloud_call(&self, api: &'static str, reply: Option<(u16, &[u8])>) {
        let is_throttle = |body: &[u8]| {
            let text = String::from_utf8_lossy(body);
            ["RequestLimitExceeded", "Throttling", "ateLimitExceeded"].iter().any(|code| text.contains(code))
        };
        let result = match reply {
            Some((200..300 | 404, _)) => "ok",
            Some((status, body)) if status == 429 || is_throttle(body) => "throttled",
            _ => "error",
        };
        self.cloud_calls.get_or_create(&[("api", api), ("result", result)]).inc();
    }
}

/// Runs one step of a join, and records how long it took. The step is boxed, so that it takes memory only while it runs.
/// An `async fn` would hold it twice, and for the whole join.
pub fn timed<T>(step: &'static str, work: impl Future<Output = T>) -> impl Future<Output = T> {
    let start = Instant::now();
    Box::pin(work)
        .inspect(move |_| METRICS.steps.get_or_create(&[("step", step)]).observe(start.elapsed().as_secs_f64()))
}

pub fn set_count(gauge: &Gauge, count: usize) {
    gauge.set(i64::try_from(count).unwrap_or(i64::MAX));
}
