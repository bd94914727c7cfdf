//! What the provisioners' gates share: they follow a provisioner's objects, and find the one that names a machine.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use kube::Client;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::watch;

use super::gate::Gate;
use crate::kube::watch::{Event, follow_path};
use crate::machine::{Provisioner, Voucher, Vouchers};
use crate::system::tasks::supervised;
use crate::telemetry::metrics::METRICS;
use crate::wire::{ProviderId, Reason, Refusal};

/// How long a join waits for the first list, after a start or a reload.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(5);

/// The part of an object's metadata that matters here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub deletion_timestamp: Option<IgnoredAny>,
}

/// What one object says.
pub struct Listing {
    pub voucher: Voucher,
    /// The machines that it names. An object of another cluster names none.
    pub provider_ids: Vec<String>,
}

/// A kind of object to follow.
pub struct Resource {
    /// Its plural, for the metric and for messages.
    pub name: &'static str,
    /// Its URL in each version of its API. The first that is served is used.
    pub paths: Vec<String>,
}

pub struct VouchingGate {
    provisioner: Provisioner,
    client: Client,
    /// Whether a rule reads the objects. Their labels take much memory, and are dropped otherwise.
    is_read: bool,
    sources: Vec<watch::Receiver<State>>,
}

/// `None` until the first list has finished or failed. The error says why the objects cannot be followed.
type State = Option<Result<Index, String>>;

#[derive(Default)]
struct Index {
    by_name: HashMap<String, Arc<Listing>>,
    by_provider_id: HashMap<String, Vec<Arc<Listing>>>,
}

impl VouchingGate {
    pub fn new(provisioner: Provisioner, client: Client, is_read: bool) -> Self {
        Self { provisioner, client, is_read, sources: Vec::new() }
    }

    /// Follows a resource until the gate is dropped. If several name a machine, the rules see the first one's object.
    pub fn following<K: DeserializeOwned + Send + 'static>(
        mut self,
        resource: Resource,
        read: impl Fn(K) -> Listing + Send + Sync + 'static,
    ) -> Self {
        let (sender, receiver) = watch::channel(None);
        let is_read = self.is_read;
        let read = move |object: K| {
            let mut listing = read(object);
            if !is_read {
                listing.voucher.labels = BTreeMap::new();
            }
            listing
        };
        let client = self.client.clone();
        tokio::spawn(supervised("follows a provisioner", async move {
            tokio::select! {
                () = follow(&client, &resource, &read, &sender) => {}
                () = sender.closed() => {
                    METRICS.watch_broken(resource.name).set(0);
                }
            }
        }));
        self.sources.push(receiver);
        self
    }

    /// Finds the live object that names the machine. A copy that may be out of date is never used.
    async fn find(&self, provider_id: &ProviderId) -> Result<Arc<Listing>, Refusal> {
        let deadline = tokio::time::Instant::now() + FIRST_LIST_TIMEOUT;
        let mut found = Vec::new();
        let mut failure = None;
        for source in &self.sources {
            drop(tokio::time::timeout_at(deadline, source.clone().wait_for(Option::is_some)).await);
            match &*source.borrow() {
                Some(Ok(index)) => found.extend(index.naming(provider_id.as_str())),
                Some(Err(cause)) => _ = failure.get_or_insert(cause.clone()),
                None => _ = failure.get_or_insert(format!("{}'s objects have not been listed yet", self.provisioner)),
            }
        }
        if let Some(cause) = failure {
            return Err(Refusal::outage(Reason::ProvisionerUnavailable, cause));
        }
        // An object that is being deleted comes first, so that a pool cannot vouch for a Machine that is on its way out.
        let listing = found.into_iter().min_by_key(|listing| !listing.voucher.is_deleting);
        listing.ok_or_else(|| {
            let is_on_azure =
                self.provisioner == Provisioner::ClusterApi && provider_id.as_str().starts_with("azure://");
            let hint = "; before 1.25, Cluster API's Azure provider needs disableVMBootstrapExtension: true";
            let hint = if is_on_azure { hint } else { "" };
            self.provisioner.does_not_vouch(format_args!("no object has the provider ID {provider_id}{hint}"))
        })
    }
}

#[async_trait]
impl Gate for VouchingGate {
    async fn vouchers(&self, provider_id: &ProviderId) -> Vouchers {
        [(self.provisioner, self.find(provider_id).await.map(|listing| listing.voucher.clone()))].into()
    }

    fn problem(&self) -> Option<String> {
        self.sources.iter().find_map(|source| source.borrow().as_ref()?.as_ref().err().cloned())
    }
}

async fn follow<K: DeserializeOwned + Send + 'static>(
    client: &Client,
    resource: &Resource,
    read: &(impl Fn(K) -> Listing + Sync),
    state: &watch::Sender<State>,
) {
    let change =
        |apply: &mut dyn FnMut(&mut Index)| state.send_modify(|state| state.iter_mut().flatten().for_each(apply));
    for (attempt, path) in resource.paths.iter().cycle().enumerate() {
        let mut events = std::pin::pin!(follow_path(client, path, METRICS.watch_broken(resource.name)));
        let mut listed = Index::default();
        while let Some(event) = events.next().await {
            match event {
                Event::ListStarted => listed = Index::default(),
                Event::Listed(Ok(object)) => listed.insert(Arc::new(read(object))),
                Event::ListFinished => _ = state.send_replace(Some(Ok(std::mem::take(&mut listed)))),
                Event::Changed(Ok(object)) => {
                    let listing = Arc::new(read(object));
                    change(&mut |index| index.insert(Arc::clone(&listing)));
                }
                Event::Deleted(object) => {
                    let name = object.map_or_else(|object| object.name, |object| read(object).voucher.name);
                    change(&mut |index| index.remove(&name));
                }
                Event::Listed(Err(object)) | Event::Changed(Err(object)) => {
                    tracing::warn!(resource = resource.name, object.name, object.cause, "cannot read an object");
                    change(&mut |index| index.remove(&object.name));
                }
                // Try every version once before saying that there is none.
                Event::Broken(failure) if failure.is_not_found && attempt + 1 < resource.paths.len() => break,
                Event::Broken(failure) => {
                    let cause = if failure.is_not_found { "the resource is not defined" } else { &failure.cause };
                    let why = format!("cannot list or watch {}: {cause}", resource.name);
                    if !matches!(state.send_replace(Some(Err(why.clone()))), Some(Err(earlier)) if earlier == why) {
                        tracing::warn!(cause = why, "a provisioner cannot be asked, so its machines are told to retry");
                    }
                    if failure.is_not_found {
                        tokio::time::sleep(Duration::from_secs(1)).await;
                        break;
                    }
                }
            }
        }
    }
}

impl Index {
    fn insert(&mut self, listing: Arc<Listing>) {
        self.remove(&listing.voucher.name);
        for id in listing.provider_ids.iter().filter(|id| !id.is_empty()) {
            let listings = self.by_provider_id.entry(id.clone()).or_default();
            listings.push(Arc::clone(&listing));
            // They are sorted, so that every replica picks the same one.
            listings.sort_by(|a, b| a.voucher.name.cmp(&b.voucher.name));
        }
        self.by_name.insert(listing.voucher.name.clone(), listing);
    }

    fn remove(&mut self, name: &str) {
        for id in self.by_name.remove(name).iter().flat_map(|listing| &listing.provider_ids) {
            if let Some(listings) = self.by_provider_id.get_mut(id) {
                listings.retain(|listing| listing.voucher.name != name);
                if listings.is_empty() {
                    self.by_provider_id.remove(id);
                }
            }
        }
    }

    fn naming(&self, provider_id: &str) -> Vec<Arc<Listing>> {
        self.by_provider_id.get(provider_id).cloned().unwrap_or_default()
    }
}
