//! Background work. Every replica does all of it, and every write is conditional or can be repeated.

mod csr;
mod health;
mod reconciler;
pub mod renewals;
mod work_queue;

use std::sync::Arc;

pub use self::reconciler::Reconciler;
pub use self::reconciler::labels::relabel;
use crate::admission::LiveAdmission;
use crate::telemetry::audit::AuditLog;

/// Runs until it is dropped.
pub async fn run(
    client: Option<kube::Client>,
    live: LiveAdmission,
    reconciler: &Reconciler,
    own_log: &str,
    audit: &AuditLog,
) {
    let ledger = Arc::clone(&live.borrow().ledger);
    let clocks = Arc::clone(&live.borrow().clocks);
    // Probe first to learn the API server's time, so that nothing is cleaned up while our clock is wrong.
    health::probe(&ledger, &clocks).await;
    let in_cluster = async {
        if let Some(client) = &client {
            tokio::join!(csr::run(client, &live, audit), health::follow_replicas(client, own_log, &clocks));
        }
    };
    tokio::join!(in_cluster, reconciler.run(), health::keep_probing(&ledger, &clocks));
}
