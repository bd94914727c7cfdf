//! The one way in which a Kubernetes resource is followed: a list, and then a watch.
//!
//! It lists again after any break. After an etcd restore, the API server accepts a watch from a resource version that
//! it has not reached yet and sends nothing, so a watch that was merely resumed would stay silent.

use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use kube::Error::BuildRequest;
use kube::api::{ListMeta, ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Client, Resource};
use prometheus_client::metrics::gauge::Gauge;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::calls::PAGE_SIZE;
use super::client::WATCH_SECONDS;
use crate::system::tasks::supervised;
use crate::text::{causes, printable};

const PAUSE_AFTER_BREAK: Duration = Duration::from_secs(1);

const FIRST_TRIES: usize = 5;

/// How many events may wait for their reader.
const MOST_WAITING: usize = 64;

/// A watch that ends further than this from its time limit was cut off, and did not simply run out.
const ON_TIME: Duration = Duration::from_secs(5);

pub enum Event<K> {
    ListStarted,
    Listed(Object<K>),
    ListFinished,
    Changed(Object<K>),
    Deleted(Object<K>),
    /// A call has failed, and a new list follows.
    Broken(WatchFailure),
}

/// Each object is decoded by itself, so that a bad one does not hide the others.
pub type Object<K> = Result<K, UnreadableObject>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UnreadableObject {
    pub name: String,
    pub cause: String,
    pub json: Value,
}

pub struct WatchFailure {
    pub cause: String,
    pub is_not_found: bool,
}

/// Follows every object of a cluster-scoped resource, or those that a field selector picks. The gauge `is_broken` is 1
/// from a failure until the next whole list.
pub fn follow<K>(client: &Client, fields: Option<String>, is_broken: Gauge) -> impl Stream<Item = Event<K>> + use<K>
where
    K: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static,
{
    start(client, &K::url_path(&(), None), K::metadata_api(), fields, is_broken)
}

/// The same, for the objects at a URL path, which can be those of one namespace.
pub fn follow_path<K: DeserializeOwned + Send + 'static>(
    client: &Client,
    path: &str,
    is_broken: Gauge,
) -> impl Stream<Item = Event<K>> + use<K> {
    start(client, path, false, None, is_broken)
}

/// The follower has a task of its own, which ends with the stream. In its reader's task it would read one event for each
/// turn of that task, and the API server ends a watch that falls behind.
fn start<K: DeserializeOwned + Send + 'static>(
    client: &Client,
    path: &str,
    is_metadata: bool,
    fields: Option<String>,
    is_broken: Gauge,
) -> impl Stream<Item = Event<K>> + use<K> {
    let (events, mut receiver) = mpsc::channel(MOST_WAITING);
    let follower =
        Follower { client: client.clone(), request: Request::new(path), is_metadata, fields, is_broken, events };
    let task = AbortOnDropHandle::new(tokio::spawn(supervised("follows a resource", follower.run())));
    stream::poll_fn(move |context| {
        let _kept = &task;
        receiver.poll_recv(context)
    })
}

struct Follower<K> {
    client: Client,
    request: Request,
    /// Whether only the metadata of objects is asked for.
    is_metadata: bool,
    fields: Option<String>,
    is_broken: Gauge,
    events: mpsc::Sender<Event<K>>,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<Value>>,
}

impl<K: DeserializeOwned> Follower<K> {
    /// It never returns.
    async fn run(mut self) {
        let mut is_first = true;
        loop {
            let mut outcome = self.list_and_watch().await;
            // For a moment after a resource is defined, as just after `helm install`, the API server asks callers to wait.
            for _ in 0..if std::mem::take(&mut is_first) { FIRST_TRIES } else { 0 } {
                if matches!(&outcome, Err(kube::Error::Api(status)) if status.message.contains("initializing")) {
                    tokio::time::sleep(PAUSE_AFTER_BREAK).await;
                    outcome = self.list_and_watch().await;
                }
            }
            if let Err(error) = outcome {
                self.is_broken.set(1);
                let failure = match error {
                    kube::Error::Api(status) => {
                        WatchFailure { is_not_found: status.code == 404, cause: status.message }
                    }
                    other => WatchFailure { is_not_found: false, cause: causes(&other) },
                };
                self.send(Event::Broken(failure)).await;
            }
            tokio::time::sleep(PAUSE_AFTER_BREAK).await;
        }
    }

    async fn list_and_watch(&mut self) -> kube::Result<()> {
        let version = self.list().await?;
        self.watch(version).await
    }

    /// Returns the list's resource version.
    async fn list(&mut self) -> kube::Result<String> {
        self.send(Event::ListStarted).await;
        let mut params = ListParams { field_selector: self.fields.clone(), ..ListParams::default().limit(PAGE_SIZE) };
        loop {
            let request =
                if self.is_metadata { self.request.list_metadata(&params) } else { self.request.list(&params) };
            let Page { metadata, items } = self.client.request(request.map_err(BuildRequest)?).await?;
            for object in items.into_iter().flatten() {
                self.send(Event::Listed(decode(object))).await;
            }
            params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.is_broken.set(0);
                self.send(Event::ListFinished).await;
                return Ok(metadata.resource_version.unwrap_or_default());
            }
        }
    }

    /// Renews the watch each time that it runs out. Returns when it is cut off.
    async fn watch(&mut self, mut version: String) -> kube::Result<()> {
        let params =
            WatchParams { field_selector: self.fields.clone(), ..WatchParams::default().timeout(WATCH_SECONDS) };
        loop {
            let watch = if self.is_metadata { Request::watch_metadata } else { Request::watch };
            let request = watch(&self.request, &params, &version).map_err(BuildRequest)?;
            let mut changes = self.client.request_events::<Value>(request).await?.boxed();
            let since = Instant::now();
            while let Some(change) = changes.try_next().await? {
                let (object, is_deleted) = match change {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
                    WatchEvent::Deleted(object) => (object, true),
                    WatchEvent::Bookmark(bookmark) => {
                        version = bookmark.metadata.resource_version;
                        continue;
                    }
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                };
                version = metadata(&object, "resourceVersion").unwrap_or(version);
                self.send(if is_deleted { Event::Deleted(decode(object)) } else { Event::Changed(decode(object)) })
                    .await;
            }
            if since.elapsed().abs_diff(Duration::from_secs(WATCH_SECONDS.into())) >= ON_TIME {
                return Ok(());
            }
        }
    }

    async fn send(&mut self, event: Event<K>) {
        // This fails only if the stream has been dropped, which ends the task.
        let _ = self.events.send(event).await;
    }
}

pub fn decode<K: DeserializeOwned>(json: Value) -> Object<K> {
    serde_path_to_error::deserialize(&json).map_err(|error| error.to_string()).map_err(|cause| UnreadableObject {
        name: metadata(&json, "name").unwrap_or_default(),
        cause: printable(&cause),
        json,
    })
}

fn metadata(object: &Value, field: &str) -> Option<String> {
    Some(object.get("metadata")?.get(field)?.as_str()?.to_owned())
}
