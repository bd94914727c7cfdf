//! The metrics that are taken deep in the pipeline. They belong to the process, so that they outlast a reload.

use std::sync::LazyLock;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

/// Only our own words can be a label's value, so their number is bounded.
pub type Labels<const N: usize> = [(&'static str, &'static str); N];

const SECONDS: [f64; 13] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

pub static STEPS: LazyLock<Family<Labels<1>, Histogram>> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(SECONDS)));

pub static CLOUD_CALLS: LazyLock<Family<Labels<2>, Counter>> = LazyLock::new(Family::default);

pub static CSR_VERDICTS: LazyLock<Family<Labels<2>, Counter>> = LazyLock::new(Family::default);
pub static CSR_BACKLOG: LazyLock<Gauge> = LazyLock::new(Gauge::default);
pub static BROKEN_WATCHES: LazyLock<Family<Labels<1>, Gauge>> = LazyLock::new(Family::default);
pub static HELD_MACHINES: LazyLock<Gauge> = LazyLock::new(Gauge::default);
pub static UNRECORDED_NODES: LazyLock<Gauge> = LazyLock::new(Gauge::default);
pub static UNRENEWED_NODES: LazyLock<Gauge> = LazyLock::new(Gauge::default);
pub static OVERDUE_NODES: LazyLock<Gauge> = LazyLock::new(Gauge::default);
pub static EARLIEST_NODE_EXPIRY: LazyLock<Gauge> = LazyLock::new(Gauge::default);
pub static LOST_LOG_LINES: LazyLock<Counter> = LazyLock::new(Counter::default);

pub async fn timed<T>(step: &'static str, work: impl Future<Output = T>) -> T {
    let (start, outcome) = (Instant::now(), work.await);
    STEPS.get_or_create(&[("step", step)]).observe(start.elapsed().as_secs_f64());
    outcome
}

/// `reply` is the HTTP status and the body, if there was one. A cloud that says "no such thing" has worked.
pub fn count_call(api: &'static str, reply: Option<(u16, &[u8])>) {
    let is_throttle = |body: &[u8]| {
        let text = String::from_utf8_lossy(body);
        ["RequestLimitExceeded", "Throttling", "ateLimitExceeded"].iter().any(|code| text.contains(code))
    };
    let result = match reply {
        Some((200..300 | 404, _)) => "ok",
        Some((status, body)) if status == 429 || is_throttle(body) => "throttled",
        _ => "error",
    };
    CLOUD_CALLS.get_or_create(&[("api", api), ("result", result)]).inc();
}
