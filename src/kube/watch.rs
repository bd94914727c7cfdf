//! The one way in which a Kubernetes resource is followed: a list, and then a watch.
//!
//! It lists again after any break. After an etcd restore, the API server accepts a watch from a resource version that
//! it has not reached yet and sends nothing, so a watch that was merely resumed would stay silent.

use std::collections::VecDeque;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use kube::api::{ListMeta, ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Client, Resource};
use prometheus_client::metrics::gauge::Gauge;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use super::calls::PAGE_SIZE;
use super::client::WATCH_SECONDS;
use crate::text::{causes, printable};

const PAUSE_AFTER_BREAK: Duration = Duration::from_secs(1);

/// A watch that ends further than this from its time limit was cut off, and did not simply run out.
const ON_TIME: Duration = Duration::from_secs(5);

pub enum Event<K> {
    ListStarted,
    Listed(Object<K>),
    ListFinished,
    Changed(Object<K>),
    Deleted(Object<K>),
    /// A call has failed, and a new list follows.
    Broken(Break),
}

/// Each object is decoded by itself, so that a bad one does not hide the others.
pub type Object<K> = Result<K, Unreadable>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Unreadable {
    pub name: String,
    pub cause: String,
    pub json: Value,
}

pub struct Break {
    pub cause: String,
    pub is_not_found: bool,
}

/// Follows every object of a cluster-scoped resource, or those that a field selector picks. The gauge `is_broken` is 1
/// from a failure until the next whole list.
pub fn follow<K>(client: &Client, fields: Option<String>, is_broken: Gauge) -> impl Stream<Item = Event<K>> + use<K>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    Follower { is_metadata: K::metadata_api(), fields, ..Follower::new(client, &K::url_path(&(), None), is_broken) }
        .into_stream()
}

/// The same, for the objects at a URL path, which can be those of one namespace.
pub fn follow_path<K: DeserializeOwned>(
    client: &Client,
    path: &str,
    is_broken: Gauge,
) -> impl Stream<Item = Event<K>> + use<K> {
    Follower::new(client, path, is_broken).into_stream()
}

enum Phase {
    Start,
    Listing { page: Option<String> },
    Connecting { version: String },
    Watching { version: String, since: Instant, events: BoxStream<'static, kube::Result<WatchEvent<Value>>> },
    Pausing,
}

struct Follower<K> {
    client: Client,
    request: Request,
    /// Whether only the metadata of objects is asked for.
    is_metadata: bool,
    is_broken: Gauge,
    fields: Option<String>,
    phase: Phase,
    ready: VecDeque<Event<K>>,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<Value>>,
}

impl<K: DeserializeOwned> Follower<K> {
    fn new(client: &Client, path: &str, is_broken: Gauge) -> Self {
        Self {
            client: client.clone(),
            request: Request::new(path),
            is_metadata: false,
            is_broken,
            fields: None,
            phase: Phase::Start,
            ready: VecDeque::new(),
        }
    }

    fn into_stream(self) -> impl Stream<Item = Event<K>> {
        futures::stream::unfold(self, async |mut follower| Some((follower.next().await, follower)))
    }

    async fn next(&mut self) -> Event<K> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return event;
            }
            let phase = std::mem::replace(&mut self.phase, Phase::Pausing);
            match self.step(phase).await {
                Ok(phase) => self.phase = phase,
                Err(error) => {
                    self.is_broken.set(1);
                    return Event::Broken(match error {
                        kube::Error::Api(status) => Break { is_not_found: status.code == 404, cause: status.message },
                        other => Break { is_not_found: false, cause: causes(&other) },
                    });
                }
            }
        }
    }

    async fn step(&mut self, phase: Phase) -> kube::Result<Phase> {
        Ok(match phase {
            Phase::Pausing => {
                tokio::time::sleep(PAUSE_AFTER_BREAK).await;
                Phase::Start
            }
            Phase::Start => {
                self.ready.push_back(Event::ListStarted);
                Phase::Listing { page: None }
            }
            Phase::Listing { page } => self.list(page).await?,
            Phase::Connecting { version } => self.connect(version).await?,
            Phase::Watching { version, since, mut events } => {
                let (object, is_deleted) = match events.next().await.transpose()? {
                    Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => (object, false),
                    Some(WatchEvent::Deleted(object)) => (object, true),
                    Some(WatchEvent::Bookmark(bookmark)) => {
                        return Ok(Phase::Watching { version: bookmark.metadata.resource_version, since, events });
                    }
                    Some(WatchEvent::Error(status)) => return Err(kube::Error::Api(status)),
                    None if since.elapsed().abs_diff(Duration::from_secs(WATCH_SECONDS.into())) < ON_TIME => {
                        return Ok(Phase::Connecting { version });
                    }
                    None => return Ok(Phase::Pausing),
                };
                let version = metadata(&object, "resourceVersion").unwrap_or(version);
                let object = decode(object);
                self.ready.push_back(if is_deleted { Event::Deleted(object) } else { Event::Changed(object) });
                Phase::Watching { version, since, events }
            }
        })
    }

    async fn list(&mut self, page: Option<String>) -> kube::Result<Phase> {
        let params = ListParams {
            field_selector: self.fields.clone(),
            continue_token: page,
            ..ListParams::default().limit(PAGE_SIZE)
        };
        let request = if self.is_metadata { self.request.list_metadata(&params) } else { self.request.list(&params) };
        let Page { metadata, items } = self.client.request(request.map_err(kube::Error::BuildRequest)?).await?;
        self.ready.extend(items.into_iter().flatten().map(|object| Event::Listed(decode(object))));
        if let Some(page) = metadata.continue_.filter(|token| !token.is_empty()) {
            return Ok(Phase::Listing { page: Some(page) });
        }
        self.is_broken.set(0);
        self.ready.push_back(Event::ListFinished);
        Ok(Phase::Connecting { version: metadata.resource_version.unwrap_or_default() })
    }

    async fn connect(&mut self, version: String) -> kube::Result<Phase> {
        let params =
            WatchParams { field_selector: self.fields.clone(), ..WatchParams::default().timeout(WATCH_SECONDS) };
        let request = match self.is_metadata {
            true => self.request.watch_metadata(&params, &version),
            false => self.request.watch(&params, &version),
        };
        let events = self.client.request_events(request.map_err(kube::Error::BuildRequest)?).await?.boxed();
        Ok(Phase::Watching { version, since: Instant::now(), events })
    }
}

pub fn decode<K: DeserializeOwned>(json: Value) -> Object<K> {
    serde_path_to_error::deserialize(&json).map_err(|error| error.to_string()).map_err(|cause| Unreadable {
        name: metadata(&json, "name").unwrap_or_default(),
        cause: printable(&cause),
        json,
    })
}

fn metadata(object: &Value, field: &str) -> Option<String> {
    Some(object.get("metadata")?.get(field)?.as_str()?.to_owned())
}
