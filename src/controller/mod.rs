//! Background work. Every replica does all of it, and every write is conditional or can be repeated.

mod brake;
mod collector;
mod csr_queue;
mod kubelets;
mod labels;
mod requests;
mod sweeper;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;

use crate::admission::Admission;
use crate::protocol::CredentialKind;

/// The pipeline of the latest good config.
pub type LiveAdmission = watch::Receiver<Arc<Admission>>;

/// Runs until it is dropped. Queues and schedules carry on through a reload.
pub async fn run(client: Option<kube::Client>, live: LiveAdmission, unrecorded_nodes: Gauge) {
    let in_cluster = async {
        if let Some(client) = &client {
            let ledger = Arc::clone(&live.borrow().ledger);
            // The sweeper runs even if no rule gives tokens, since an earlier config may have.
            tokio::join!(
                requests::run(client, &live),
                sweeper::run(client, &ledger),
                for_each_config(client, live.clone())
            );
        }
    };
    tokio::join!(in_cluster, collector::run(live.clone(), &unrecorded_nodes));
}

/// The work that follows from the rules, and so starts again when they change.
async fn for_each_config(client: &kube::Client, mut live: LiveAdmission) {
    loop {
        let admission = Arc::clone(&live.borrow_and_update());
        let work = async {
            tokio::join!(report_on_tokens(&admission), labels::run(client, &admission));
            std::future::pending().await
        };
        tokio::select! {
            () = work => {}
            Ok(()) = live.changed() => {}
        }
    }
}

async fn report_on_tokens(admission: &Admission) {
    while admission.policy.offers(CredentialKind::Token)
        && let Err(error) = admission.issuer.report_on_tokens().await
    {
        tracing::warn!(%error, "cannot tell yet whether tokens are safe to issue");
        tokio::time::sleep(Duration::from_secs(30)).await;
    }
}
