//! Keeps checking that the ledger's storage works, and how this replica's clock compares with the others.

use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::api::PartialObjectMeta;
use kube::{Client, ResourceExt};

use crate::kube::clocks::{Clocks, NOTICEABLE};
use crate::kube::watch::{self, Event};
use crate::ledger::Ledger;
use crate::telemetry::decision_log::{self, DecisionLog};
use crate::telemetry::metrics::METRICS;

const PAUSE: Duration = Duration::from_secs(5);

/// Probes the ledger once. In a cluster, that also reads the API server's clock.
pub async fn probe(ledger: &Ledger, clocks: &Clocks) {
    if let Some(time) = ledger.probe().await {
        clocks.note_api_server(time);
    }
}

pub async fn keep_probing(ledger: &Ledger, clocks: &Clocks) {
    let mut last_state = (false, false);
    loop {
        let skew = clocks.skews(Timestamp::now()).largest();
        let seconds = skew.as_secs();
        let state = (skew.abs() > NOTICEABLE, clocks.check().is_err());
        match state {
            _ if state == last_state => {}
            (_, true) => tracing::error!(seconds, "this replica's clock is wrong, so it leaves all work to the others"),
            (true, false) => tracing::warn!(seconds, "this replica's clock differs from another in the control plane"),
            (false, false) => tracing::info!("this replica's clock agrees with the others again"),
        }
        last_state = state;
        tokio::time::sleep(PAUSE).await;
        probe(ledger, clocks).await;
    }
}

/// Reads the other replicas' clocks from their decision logs. Only a log that has just changed shows the present time.
pub async fn follow_replicas(client: &Client, own_log: &str, clocks: &Clocks) {
    let mut events = std::pin::pin!(watch::follow::<PartialObjectMeta<DecisionLog>>(
        client,
        None,
        METRICS.watch_broken("decisionlogs")
    ));
    while let Some(event) = events.next().await {
        if let Event::Changed(Ok(log)) = event
            && log.name_any() != own_log
            && let Some(time) = decision_log::written_at(&log.metadata)
        {
            clocks.note_replica(log.name_any(), time);
        }
    }
}
