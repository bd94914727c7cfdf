//! Keeps the admission policy in step with the records. Each record notes its edit, and one write makes them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;

use super::batch::Batch;
use crate::enforcement::admission_policy::{self, AdmissionPolicy};
use crate::enforcement::{Edit, ListedNames, Listing, RevokedNames};
use crate::kube::watch::{self, Event};
use crate::ledger::{Ledger, NodeJoin};
use crate::telemetry::metrics::{METRICS, set_count};

/// The least time between two writes. Every API server compiles the whole policy after each.
const PAUSE: Duration = Duration::from_secs(1);

pub struct PolicyWriter {
    client: Client,
    listed: Arc<ListedNames>,
    pub batch: Batch,
    edits: Mutex<BTreeMap<String, Edit>>,
    /// The revoked names that were due before the policy had been read.
    waiting: Mutex<BTreeSet<String>>,
    without_record: Mutex<BTreeSet<String>>,
}

impl PolicyWriter {
    pub fn new(client: &Client, listed: Arc<ListedNames>) -> Self {
        Self {
            client: client.clone(),
            listed,
            batch: Batch::default(),
            edits: Mutex::default(),
            waiting: Mutex::default(),
            without_record: Mutex::default(),
        }
    }

    /// Follows the policy and writes it. It calls `changed` for each name that has entered or left it.
    pub async fn run(&self, changed: impl Fn(String)) {
        let write = async || {
            let edits = self.edits.lock().clone();
            admission_policy::update(&self.client, &edits).await?;
            self.edits.lock().retain(|name, edit| edits.get(name) != Some(edit));
            Ok(())
        };
        tokio::join!(self.follow(changed), self.batch.run(PAUSE, write));
    }

    /// The name whose revocation is the least likely to be in force yet.
    pub fn latest_revoked(&self) -> Option<String> {
        let unlisted = self.edits.lock().iter().rfind(|(_, edit)| matches!(edit, Edit::Add(_))).map(|it| it.0.clone());
        let latest = || Some(self.listed.get()?.iter().max_by_key(|(_, at)| **at)?.0.clone());
        unlisted.or_else(latest)
    }

    pub async fn reconcile(&self, ledger: &Ledger, name: &str, record: Option<&NodeJoin>) -> Result<()> {
        let listed = {
            let mut waiting = self.waiting.lock();
            let Some(listed) = self.listed.get() else {
                waiting.extend(record.and_then(|record| record.state().revocation()).map(|_| name.to_owned()));
                return Ok(());
            };
            listed.get(name).copied()
        };
        let compare = |record: Option<&NodeJoin>| Listing::of(listed, record.map(NodeJoin::state), Timestamp::now());
        let mut listing = compare(record);
        if let Listing::Needs(Edit::Add(_)) = listing {
            // Our copy may be from before a release, which has just taken the name out.
            let record = ledger.get(name).await?;
            listing = compare(record.as_deref());
            let revocation = record.as_ref().and_then(|record| record.state().revocation());
            if revocation.is_some_and(|change| !change.control_plane) {
                ensure!(
                    !ledger.node(name).await?.is_some_and(|node| node.is_control_plane),
                    "its record is revoked, but it is a control-plane node, so the admission policy does not list it; \
                     release it, or revoke it again with --control-plane"
                );
            }
        }
        let mut without_record = self.without_record.lock();
        if listing != Listing::WithoutRecord {
            without_record.remove(name);
        } else {
            without_record.insert(name.to_owned());
        }
        set_count(&METRICS.revocations_without_record, without_record.len());
        if let Listing::Needs(edit) = listing {
            self.edits.lock().insert(name.to_owned(), edit);
            self.batch.make_due();
        } else {
            self.edits.lock().remove(name);
        }
        Ok(())
    }

    async fn follow(&self, changed: impl Fn(String)) {
        let fields = Some(format!("metadata.name={}", admission_policy::NAME));
        let is_broken = METRICS.watch_broken("admission-policy");
        let mut events = std::pin::pin!(watch::follow::<AdmissionPolicy>(&self.client, fields, is_broken));
        let mut found = RevokedNames::new();
        let mut last_failure = String::new();
        while let Some(event) = events.next().await {
            let names = Arc::new(match event {
                Event::Listed(Ok(policy)) => {
                    found = admission_policy::names_in(&policy);
                    continue;
                }
                Event::ListFinished => std::mem::take(&mut found),
                Event::Changed(Ok(policy)) => admission_policy::names_in(&policy),
                Event::Deleted(_) => RevokedNames::new(),
                Event::Broken(failure) if failure.cause != last_failure => {
                    tracing::warn!(
                        cause = failure.cause,
                        "cannot watch the admission policy, so it is not kept up to date"
                    );
                    last_failure = failure.cause;
                    continue;
                }
                Event::ListStarted | Event::Listed(Err(_)) | Event::Changed(Err(_)) | Event::Broken(_) => continue,
            });
            set_count(&METRICS.revoked_nodes, names.len());
            let earlier = self.listed.replace(Arc::clone(&names)).unwrap_or_default();
            let differing = names.keys().chain(earlier.keys()).filter(|name| names.get(*name) != earlier.get(*name));
            differing.cloned().chain(std::mem::take(&mut *self.waiting.lock())).for_each(&changed);
            // The policy may also be missing, or have been edited.
            self.batch.make_due();
        }
    }
}
