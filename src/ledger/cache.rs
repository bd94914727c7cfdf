//! This replica's copy of the cluster's records, kept up by a watch.

use futures::StreamExt;
use kube::Client;
use tokio::sync::watch;

use super::index::Index;
use super::object::NodeJoin;
use super::store::StoreError;
use crate::kube::watch::{self as resource, Event};
use crate::system::tasks::supervised;
use crate::telemetry::metrics::METRICS;

#[derive(Default)]
struct State {
    /// The index is kept while the watch is broken, so that the revocations in it still apply.
    index: Option<Index>,
    failure: Option<String>,
}

impl State {
    fn current(&self) -> Result<&Index, StoreError> {
        self.index.as_ref().filter(|_| self.failure.is_none()).ok_or_else(|| self.error())
    }

    fn error(&self) -> StoreError {
        StoreError::Unavailable(
            self.failure.as_deref().unwrap_or("the NodeJoin objects have not been listed yet").to_owned(),
        )
    }
}

pub struct LedgerCache(watch::Receiver<State>);

impl LedgerCache {
    pub fn start(client: &Client) -> Self {
        let (sender, receiver) = watch::channel(State::default());
        tokio::spawn(supervised("follows the ledger", follow(client.clone(), sender)));
        Self(receiver)
    }

    /// Reads the current index. It fails while the watch is broken.
    pub fn read<T>(&self, read: impl FnOnce(&Index) -> T) -> Result<T, StoreError> {
        self.0.borrow().current().map(read)
    }

    /// Reads the index as it was last seen. It fails only if the first list has never finished.
    pub fn read_last<T>(&self, read: impl FnOnce(&Index) -> T) -> Result<T, StoreError> {
        let state = self.0.borrow();
        state.index.as_ref().map(read).ok_or_else(|| state.error())
    }

    pub async fn first_contact(&self) -> Result<(), StoreError> {
        drop(self.0.clone().wait_for(|state| state.index.is_some() || state.failure.is_some()).await);
        self.read(|_| ())
    }

    /// Waits until `read` finds something in the index.
    pub async fn wait_for<T>(&self, read: impl Fn(&Index) -> Option<T>) -> Option<T> {
        let mut found = None;
        let has_it = |state: &State| {
            found = state.current().ok().and_then(&read);
            found.is_some()
        };
        self.0.clone().wait_for(has_it).await.ok()?;
        found
    }
}

/// Keeps the index up to date. A failure is cleared only when a list finishes, since only that shows we have caught up.
async fn follow(client: Client, state: watch::Sender<State>) {
    let mut events = std::pin::pin!(
        resource::follow::<NodeJoin>(&client, None, METRICS.watch_broken("nodejoins")).take_until(state.closed())
    );
    let mut listed = Index::default();
    while let Some(event) = events.next().await {
        match event {
            Event::ListStarted => listed = Index::default(),
            Event::Listed(object) => listed.apply(object, state.borrow().index.as_ref()),
            Event::ListFinished => {
                tracing::info!(records = listed.all().count(), "the ledger is in step with the cluster");
                state.send_replace(State { index: Some(std::mem::take(&mut listed)), failure: None });
            }
            Event::Changed(object) => {
                state.send_modify(|state| state.index.get_or_insert_default().apply(object, None))
            }
            Event::Deleted(object) => state.send_modify(|state| state.index.get_or_insert_default().delete(&object)),
            Event::Broken(failure) => {
                let why = if failure.is_not_found {
                    "the NodeJoin resource is not defined; run `kubectl apply -f charts/node-authorizer/crds/`"
                        .to_owned()
                } else {
                    format!("cannot list or watch NodeJoin objects: {}", failure.cause)
                };
                if state.borrow().failure.as_ref() != Some(&why) {
                    tracing::warn!(cause = why, "the ledger is unavailable, so joins are told to retry");
                    state.send_modify(|state| state.failure = Some(why));
                }
            }
        }
    }
}
