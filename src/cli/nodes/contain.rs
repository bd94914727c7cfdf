//! What follows a revocation in a cluster: saving the node's exposure, cordoning its Node, and removing its pods.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use kube::Client;

use super::session::Session;
use crate::cli::output::some_of;
use crate::kube::pods::{self, Pod};
use crate::ledger::{Event, Eviction, Exposure, Nodes};
use crate::wire::NodeName;

/// The pods are listed again this often, and this many times, while a finalizer holds one.
const PAUSE: Duration = Duration::from_millis(500);
const MOST_ROUNDS: usize = 20;

const DELETES_IN_FLIGHT: usize = 4;

/// A record must stay far below etcd's limit, or it could not be released.
const LARGEST_EXPOSURE: usize = 500_000;

#[derive(Clone, Copy)]
pub struct Steps {
    pub cordon: bool,
    pub evict: bool,
    /// Whether the policy keeps new pods off the node. If not, having no pod now would prove nothing.
    pub is_closed_to_pods: bool,
}

/// What has been found and done, as far as it got.
#[derive(Default)]
pub struct Containment {
    /// `Some(false)` means that there is no Node.
    pub is_cordoned: Option<bool>,
    /// What the node's pods gave it access to when the command began.
    pub exposure: Option<Exposure>,
    /// Those of them that belong to StatefulSets.
    pub stateful_pods: Vec<String>,
    pub is_evicted: bool,
    pub failure: Option<anyhow::Error>,
}

impl Containment {
    pub async fn run(session: &Session, client: &Client, name: &NodeName, steps: Steps) -> Self {
        let mut done = Self::default();
        done.failure = done.take_steps(session, client, name.as_str(), steps).await.err();
        done
    }

    async fn take_steps(&mut self, session: &Session, client: &Client, name: &str, steps: Steps) -> Result<()> {
        if steps.cordon {
            self.is_cordoned = Some(Nodes::new(client).cordon(name).await?);
        }
        let mut pods = pods::on_node(client, name).await?;
        self.exposure = Some(save(session, client, name, &pods).await?);
        self.stateful_pods = pods.iter().filter(|pod| pod.is_of_stateful_set).map(Pod::id).collect();
        if !steps.evict {
            return Ok(());
        }
        for round in 0.. {
            let deletes = futures::stream::iter(&pods).map(|pod| pod.force_delete(client));
            deletes.buffer_unordered(DELETES_IN_FLIGHT).try_collect::<()>().await?;
            pods = pods::on_node(client, name).await?;
            let left: Vec<String> = save(session, client, name, &pods).await?.pods.into_iter().collect();
            match some_of(&left) {
                None => break,
                Some(left) if round == MOST_ROUNDS => {
                    bail!(
                        "these pods are still there, so it can read their Secrets: {left}; remove their finalizers, and run this again"
                    )
                }
                Some(_) => tokio::time::sleep(PAUSE).await,
            }
        }
        self.is_evicted = true;
        ensure!(
            steps.is_closed_to_pods,
            "its pods may come back, until the admission policy is in force; run this again then"
        );
        note_eviction(session, client, name).await
    }
}

/// What these pods let their node reach.
pub async fn exposure_of(client: &Client, pods: &[Pod]) -> Result<Exposure> {
    let mut exposure = Exposure::default();
    for pod in pods.iter().filter(|pod| !pod.is_mirror) {
        exposure.pods.insert(pod.id());
        exposure.secrets.extend(pod.secrets(client).await?);
        exposure.service_accounts.extend(pod.service_account());
    }
    Ok(exposure)
}

/// The admin's own clock may be wrong, and the result is compared with the API servers' start times.
pub async fn cluster_time(client: &Client) -> Result<Timestamp> {
    let answer = crate::kube::probe(client, "/version").await;
    answer.and_then(|answer| answer.time).context("cannot read the API server's clock")
}

/// Adds the exposure by these pods to the record, and returns it.
async fn save(session: &Session, client: &Client, name: &str, pods: &[Pod]) -> Result<Exposure> {
    let found = exposure_of(client, pods).await?;
    if !found.pods.is_empty() {
        ensure!(
            serde_json::to_vec(&found)?.len() < LARGEST_EXPOSURE,
            "its exposure is too large to save; keep the output of `node-authorizer nodes exposure {name}`, and delete its pods \
             with kubectl"
        );
        session.ledger.record(name, &Event::AddExposure(found.clone())).await.context("cannot save its exposure")?;
    }
    Ok(found)
}

/// Notes the time after which the API servers must restart, unless an earlier run has done so.
async fn note_eviction(session: &Session, client: &Client, name: &str) -> Result<()> {
    let record = session.ledger.get(name).await?;
    let evicted_at = record.as_ref().and_then(|it| Some(it.state().exposure()?.eviction.as_ref()?.at));
    let revoked_at = record.as_ref().and_then(|it| Some(it.state().revocation()?.at));
    if evicted_at.zip(revoked_at).is_none_or(|(evicted_at, revoked_at)| evicted_at < revoked_at) {
        // The time of the revocation may be from another clock.
        let at = cluster_time(client).await?.max(revoked_at.unwrap_or_default());
        let eviction = Some(Eviction { at, ..Eviction::default() });
        session.ledger.record(name, &Event::AddExposure(Exposure { eviction, ..Exposure::default() })).await?;
    }
    Ok(())
}
