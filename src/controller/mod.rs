//! Background work. Every replica does all of it, and every write is conditional or can be repeated.

mod brake;
mod collector;
mod csr_queue;
mod health;
mod kubelets;
mod labels;
pub mod renewals;
mod requests;
mod sweeper;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::admission::Admission;
use crate::wire::CredentialKind;

/// The pipeline of the latest good config.
pub type LiveAdmission = watch::Receiver<Arc<Admission>>;

/// Runs until it is dropped. Queues and schedules carry on through a reload.
pub async fn run(client: Option<kube::Client>, live: LiveAdmission, own_log: &str) {
    let ledger = Arc::clone(&live.borrow().ledger);
    let clocks = Arc::clone(&live.borrow().clocks);
    // First, so that nothing is cleaned up by a clock that is wrong.
    health::probe(&ledger, &clocks).await;
    let in_cluster = async {
        if let Some(client) = &client {
            // The sweeper runs even if no rule gives tokens, since an earlier config may have.
            tokio::join!(
                requests::run(client, &live),
                sweeper::run(client, &ledger),
                health::follow_replicas(client, own_log, &clocks),
                for_each_config(client, live.clone())
            );
        }
    };
    tokio::join!(in_cluster, collector::run(client.as_ref(), live.clone()), health::keep_probing(&ledger, &clocks));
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
