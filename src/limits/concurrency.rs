//! Limits how many permits one party may hold at once.

use std::collections::HashMap;

use parking_lot::Mutex;

#[derive(Default)]
pub struct ConcurrencyLimiter(Mutex<HashMap<String, usize>>);

/// One of a party's slots, which is given back when this is dropped.
pub struct Permit<'a>(&'a ConcurrencyLimiter, String);

impl ConcurrencyLimiter {
    pub fn take(&self, party: &str, most: usize) -> Option<Permit<'_>> {
        let mut all = self.0.lock();
        let held = all.entry(party.to_owned()).or_default();
        (*held < most).then(|| {
            *held += 1;
            Permit(self, party.to_owned())
        })
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut all = self.0.0.lock();
        match all.get_mut(&self.1) {
            Some(held @ 2..) => *held -= 1,
            _ => _ = all.remove(&self.1),
        }
    }
}
