//! A write of one object that many records share. It is repeated until it works.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Batch {
    due: Notify,
    failure: Mutex<Option<String>>,
}

impl Batch {
    pub fn make_due(&self) {
        self.due.notify_one();
    }

    /// Why the latest write failed.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Writes whenever that is due, with at least `pause` between two writes.
    pub async fn run<F: Future<Output = Result<()>>>(&self, pause: Duration, write: impl Fn() -> F) {
        loop {
            self.due.notified().await;
            let failure = write().await.err().map(|error| format!("{error:#}"));
            let earlier = std::mem::replace(&mut *self.failure.lock(), failure.clone());
            if let Some(cause) = &failure {
                if earlier != failure {
                    tracing::error!(cause, "a layer of enforcement may not be in force");
                }
                self.make_due();
            }
            tokio::time::sleep(if failure.is_some() { PAUSE_AFTER_FAILURE } else { pause }).await;
        }
    }
}
