//! Keeps the admission webhooks' configuration in step with this replica, and with the names that have cut-off
//! certificates. Only those names' requests for pods' tokens go to a webhook.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use kube::api::PartialObjectMeta;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::batch::Batch;
use crate::enforcement::webhook_config::{self, Endpoint, TOO_MANY_NAMES, WebhookConfig};
use crate::kube::watch::{self, Event};
use crate::ledger::{NodeJoin, Nodes, Owner};
use crate::telemetry::metrics::METRICS;

/// The least time between two writes. Every API server compiles the list of names after each.
const PAUSE: Duration = Duration::from_secs(2);

/// A dead machine's Node has usually been removed after this long.
const NODE_REMOVAL: SignedDuration = SignedDuration::from_hours(1);

pub struct WebhookWriter {
    client: Client,
    pub batch: Batch,
    /// Each name that is revoked or has cut-off certificates, and whether it can have pods.
    names: Mutex<BTreeMap<Arc<str>, Pods>>,
    has_checked: AtomicBool,
    must_prune: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum Pods {
    /// A machine has the name.
    Expected,
    /// Its machine is gone, and its Node may still be there.
    Possible,
    /// It had no Node at the latest round. Most names of an autoscaled fleet end like this.
    Impossible,
}

impl WebhookWriter {
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            batch: Batch::default(),
            names: Mutex::default(),
            has_checked: false.into(),
            must_prune: false.into(),
        }
    }

    /// Follows the configuration and writes it.
    pub async fn run(&self, endpoint: &Endpoint) {
        let own_user = OnceCell::new();
        let write = async || {
            let own_user = own_user.get_or_try_init(|| crate::kube::own_user(&self.client)).await?;
            let can_have_pods =
                |(name, pods): (&Arc<str>, &Pods)| (*pods != Pods::Impossible).then(|| name.to_string());
            let names: BTreeSet<String> =
                self.names.lock().iter().filter_map(can_have_pods).take(TOO_MANY_NAMES).collect();
            webhook_config::update(
                &self.client,
                endpoint,
                own_user,
                &names,
                self.must_prune.swap(false, Ordering::Relaxed),
            )
            .await
        };
        let fields = Some(format!("metadata.name={}", webhook_config::NAME));
        let is_broken = METRICS.watch_broken("admission-webhooks");
        let changes = watch::follow::<PartialObjectMeta<WebhookConfig>>(&self.client, fields, is_broken).for_each(
            async |event| {
                if !matches!(event, Event::ListStarted | Event::Listed(_)) {
                    self.batch.make_due();
                }
            },
        );
        tokio::join!(changes, self.batch.run(PAUSE, write));
    }

    pub fn note_record(&self, name: &Arc<str>, record: Option<&NodeJoin>) {
        let (mut names, now) = (self.names.lock(), Timestamp::now());
        let Some(state) = record.map(NodeJoin::state).filter(|state| state.denies_unknown_certificates(now)) else {
            names.remove(name);
            return;
        };
        let is_long_gone =
            state.owner().and_then(Owner::gone_at).is_some_and(|at| now.duration_since(at) > NODE_REMOVAL);
        let pods = match names.get(name) {
            _ if state.live_owner().is_some() || state.is_reused(now) => Pods::Expected,
            Some(Pods::Impossible) => Pods::Impossible,
            // After a start, this keeps a month of dead machines out of the list until their Nodes have been checked.
            None if is_long_gone => Pods::Impossible,
            _ => Pods::Possible,
        };
        if names.insert(Arc::clone(name), pods) != Some(pods) {
            self.batch.make_due();
        }
    }

    /// Notes which names have no Node, and has the next write drop every name that this replica does not need.
    pub async fn check_nodes(&self) -> Result<()> {
        if self.names.lock().values().any(|pods| *pods != Pods::Expected) {
            let nodes: HashSet<String> = Nodes::new(&self.client).names().await?.into_iter().collect();
            for (name, pods) in self.names.lock().iter_mut().filter(|(_, pods)| **pods != Pods::Expected) {
                *pods = if nodes.contains(&**name) { Pods::Possible } else { Pods::Impossible };
            }
        }
        // At the first check, this replica may not have come to every record yet.
        self.must_prune.store(self.has_checked.swap(true, Ordering::Relaxed), Ordering::Relaxed);
        self.batch.make_due();
        Ok(())
    }
}
