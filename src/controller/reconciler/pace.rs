//! Spreads look-ups over the interval, where each machine costs a call to its cloud.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::admission::Admission;
use crate::ledger::Owner;
use crate::wire::ProviderId;

/// The longest pause between look-ups, since a small fleet need not take all of the interval.
const LONGEST_GAP: Duration = Duration::from_millis(200);

pub struct Pace {
    records: AtomicU32,
    next_turn: Mutex<Instant>,
}

impl Pace {
    pub fn new() -> Self {
        Self { records: AtomicU32::new(1), next_turn: Mutex::new(Instant::now()) }
    }

    pub fn set_fleet(&self, records: usize) {
        self.records.store(u32::try_from(records).unwrap_or(u32::MAX).max(1), Ordering::Relaxed);
    }

    /// Waits until the cloud may be asked about this owner.
    pub async fn wait_for(&self, admission: &Admission, owner: &Owner) {
        if owner.has_cloud() && !admission.judge.authorizers.batches_look_ups(&owner.stored_machine()) {
            self.wait(admission).await;
        }
    }

    /// The same for the machine of a Node that has no record.
    pub async fn wait_for_provider(&self, admission: &Admission, id: &ProviderId) {
        if admission.judge.authorizers.asks_one_by_one(id) {
            self.wait(admission).await;
        }
    }

    async fn wait(&self, admission: &Admission) {
        let gap = admission.lifecycle.check_interval.0 / 5 * 4 / self.records.load(Ordering::Relaxed);
        let turn = {
            let mut next_turn = self.next_turn.lock();
            let turn = Instant::now().max(*next_turn);
            *next_turn = turn + gap.clamp(Duration::from_millis(1), LONGEST_GAP);
            turn
        };
        tokio::time::sleep_until(turn).await;
    }
}
