//! A token bucket, which limits how often something may happen.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub struct RateLimiter {
    cost: Duration,
    depth: Duration,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(per_second: u32, at_once: u32) -> Self {
        let cost = Duration::from_secs(1) / per_second.max(1);
        Self { cost, depth: cost * at_once, full_at: Mutex::new(Instant::now()) }
    }

    pub fn is_empty(&self, now: Instant) -> bool {
        *self.full_at.lock() + self.cost > now + self.depth
    }

    /// Takes a token, and returns false if the bucket is empty.
    pub fn take(&self, now: Instant) -> bool {
        self.take_within(self.depth, now)
    }

    /// Takes a token for something that has already happened, even from an empty bucket. The debt is capped at one full
    /// bucket.
    pub fn owe(&self, now: Instant) {
        self.take_within(2 * self.depth, now);
    }

    fn take_within(&self, depth: Duration, now: Instant) -> bool {
        let mut full_at = self.full_at.lock();
        let later = now.max(*full_at) + self.cost;
        let is_within = later <= now + depth;
        if is_within {
            *full_at = later;
        }
        is_within
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_a_burst_and_then_its_rate_and_saves_up_no_more_than_the_burst() {
        let bucket = RateLimiter::new(20, 100);
        let start = Instant::now();
        for (seconds, expected) in [(0, 100), (1, 20), (3600, 100)] {
            let now = start + Duration::from_secs(seconds);
            assert_eq!((0..1000).filter(|_| bucket.take(now)).count(), expected);
        }
    }
}
