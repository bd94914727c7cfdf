//! Background tasks that the server cannot do without. If one panics, the server ends, so that it is started afresh.

use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;

use futures::FutureExt;
use tokio::sync::watch;

static FAILED: LazyLock<watch::Sender<Option<&'static str>>> = LazyLock::new(|| watch::Sender::new(None));

/// `work`, for spawning. `name` completes "the task that …".
pub async fn supervised(name: &'static str, work: impl Future) {
    if AssertUnwindSafe(work).catch_unwind().await.is_err() {
        FAILED.send_replace(Some(name));
    }
}

/// Waits until a supervised task has panicked, and returns its name.
pub async fn failure() -> &'static str {
    FAILED.subscribe().wait_for(Option::is_some).await.ok().and_then(|name| *name).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_is_reported_and_an_ordinary_end_is_not() {
        tokio::spawn(supervised("ends", async {})).await.unwrap();
        assert_eq!(failure().now_or_never(), None);
        tokio::spawn(supervised("panics", async { panic!("on purpose") })).await.unwrap();
        assert_eq!(failure().await, "panics");
    }
}
