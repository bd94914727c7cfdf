//! Calls to the API server, within limits on their time and on how many run at once.

use std::fmt::Debug;
use std::time::Duration;

use futures::future::OptionFuture;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::{ListParams, PostParams};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::text::causes;

const CALL_TIMEOUT: Duration = Duration::from_secs(8);

/// Each call has a connection of its own, and more would only queue within the API server.
static CALLS_IN_FLIGHT: Semaphore = Semaphore::const_new(32);

/// How long a call may wait for a slot. If this came out of the call's own time, then under load every call would time
/// out just after it was sent.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);

tokio::task_local! {
    /// Set while calls need no slot.
    static SKIPS_QUEUE: ();
}

/// A page of a list is held whole, several times over, while it is parsed.
pub const PAGE_SIZE: u32 = 100;

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct CallError {
    action: &'static str,
    cause: String,
    status: Option<u16>,
}

impl CallError {
    pub fn is_not_found(&self) -> bool {
        self.status == Some(404)
    }

    pub fn is_forbidden(&self) -> bool {
        self.status == Some(403)
    }

    pub fn is_conflict(&self) -> bool {
        self.status == Some(409)
    }
}

pub struct ProbeAnswer {
    /// Whether it is anything other than a server error.
    pub works: bool,
    /// The API server's clock.
    pub time: Option<Timestamp>,
}

/// Makes a GET that does not queue behind other calls, so that our own load cannot fail it. `None` means that no
/// answer came in time.
pub async fn probe(client: &Client, path: &str) -> Option<ProbeAnswer> {
    let request = hyper::Request::get(path).body(kube::client::Body::empty()).ok()?;
    let reply = tokio::time::timeout(CALL_TIMEOUT, client.send(request)).await.ok()?.ok()?;
    let date = reply.headers().get(hyper::header::DATE);
    let time = date.and_then(|date| DateTimeParser::new().parse_timestamp(date.as_bytes()).ok());
    Some(ProbeAnswer { works: !reply.status().is_server_error(), time })
}

/// Lists objects a page at a time, and keeps only what `keep` takes from each.
pub async fn list_in_pages<K: Resource + Clone + DeserializeOwned + Debug, T>(
    action: &'static str,
    api: &Api<K>,
    keep: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>, CallError> {
    list_matching(action, api, ListParams::default(), keep).await
}

/// The same, for the objects that the selectors of `params` pick.
pub async fn list_matching<K: Resource + Clone + DeserializeOwned + Debug, T>(
    action: &'static str,
    api: &Api<K>,
    params: ListParams,
    keep: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>, CallError> {
    let mut kept = Vec::new();
    let mut params = params.limit(PAGE_SIZE);
    loop {
        let page = call(action, api.list(&params)).await?;
        kept.extend(page.items.into_iter().filter_map(&keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// Creates an object that has no namespace, such as a review, and returns the API server's answer.
pub async fn create<K>(action: &'static str, client: &Client, object: K) -> Result<K, CallError>
where
    K: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned + Debug,
{
    call(action, Api::all(client.clone()).create(&PostParams::default(), &object)).await
}

/// The name that the API server knows this client by.
pub async fn own_user(client: &Client) -> Result<String, CallError> {
    let review = create("learn who this is", client, SelfSubjectReview::default()).await?;
    Ok(review.status.and_then(|status| status.user_info?.username).unwrap_or_default())
}

/// Runs `work`, whose calls do not wait behind others. The caller must limit how much of it runs at once.
pub async fn ahead_of_queue<T>(work: impl Future<Output = T>) -> T {
    SKIPS_QUEUE.scope((), work).await
}

/// Runs one API call under a deadline. `action` completes "cannot …".
pub async fn call<T>(action: &'static str, call: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    let slot = OptionFuture::from(SKIPS_QUEUE.try_get().is_err().then(|| CALLS_IN_FLIGHT.acquire()));
    let Ok(_slot) = tokio::time::timeout(QUEUE_TIMEOUT, slot).await else {
        let cause = format!("the API server is slow, and other calls were ahead for {QUEUE_TIMEOUT:?}");
        return Err(CallError { action, cause, status: None });
    };
    let (cause, status) = match tokio::time::timeout(CALL_TIMEOUT, call).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(kube::Error::Api(status))) => {
            (format!("{} (HTTP {})", status.message.trim(), status.code), Some(status.code))
        }
        Ok(Err(other)) => (causes(&other), None),
        Err(_) => (format!("the API server gave no answer in {CALL_TIMEOUT:?}"), None),
    };
    Err(CallError { action, cause, status })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_call_that_is_ahead_of_the_queue_runs_while_every_slot_is_taken() {
        let _all = CALLS_IN_FLIGHT.acquire_many(32).await.unwrap();
        let read = || call("read", std::future::ready(Ok(())));
        ahead_of_queue(read()).await.unwrap();
        assert!(read().await.unwrap_err().to_string().contains("other calls were ahead"));
    }
}
