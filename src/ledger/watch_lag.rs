//! Holds back new owners while the watch is behind. Each would be written and then withdrawn, which adds to the lag.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::store::StoreError;

/// How long the watch may take to deliver a write.
pub(super) const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct WatchLag {
    /// Set while it is behind: when the next new owner may be written, to find out whether it has caught up.
    next_trial: Mutex<Option<Instant>>,
}

impl WatchLag {
    pub fn check(&self) -> Result<(), StoreError> {
        let mut next_trial = self.next_trial.lock();
        if next_trial.is_some_and(|at| Instant::now() < at) {
            return Err(StoreError::Unavailable("the watch of the records is behind".to_owned()));
        }
        *next_trial = next_trial.map(|_| Instant::now() + WATCH_TIMEOUT);
        Ok(())
    }

    pub fn note_caught_up(&self) {
        *self.next_trial.lock() = None;
    }

    /// A trial whose write has failed shows nothing, so the next may follow at once.
    pub fn note_failed_write(&self) {
        self.next_trial.lock().iter_mut().for_each(|at| *at = Instant::now());
    }

    pub fn note_behind(&self) {
        self.next_trial.lock().get_or_insert_with(Instant::now);
    }
}
