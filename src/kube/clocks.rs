//! Compares this replica's clock with its API server's and with the other replicas'.
//!
//! Each reading is carried forward on the monotonic clock, so a step in our own wall clock shows at once.

use std::collections::HashMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::wire::{Reason, Refusal};

/// A difference that is worth a warning. Readings are good to a second or two.
pub const NOTICEABLE: SignedDuration = SignedDuration::from_secs(30);

/// A difference that does harm: a token lasts five minutes, and a certificate is backdated by five.
const HARMFUL: SignedDuration = SignedDuration::from_mins(3);

/// A replica reports its time once a minute, so one that has been silent for this long has stopped.
const READING_LIFETIME: Duration = Duration::from_mins(3);

#[derive(Default)]
pub struct Clocks(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    api_server: Option<Reading>,
    replicas: HashMap<String, Reading>,
}

struct Reading {
    time: Timestamp,
    taken_at: Instant,
}

/// How far our clock is ahead of the others. A negative value means behind.
pub struct Skews {
    pub api_server: Option<SignedDuration>,
    pub replicas: Vec<SignedDuration>,
}

impl Clocks {
    pub fn note_api_server(&self, time: Timestamp) {
        self.0.lock().api_server = Some(Reading { time, taken_at: Instant::now() });
    }

    pub fn note_replica(&self, name: String, time: Timestamp) {
        let mut readings = self.0.lock();
        readings.replicas.retain(|_, reading| reading.is_fresh());
        readings.replicas.insert(name, Reading { time, taken_at: Instant::now() });
    }

    pub fn skews(&self, now: Timestamp) -> Skews {
        let readings = self.0.lock();
        Skews {
            api_server: readings.api_server.as_ref().and_then(|reading| reading.skew(now)),
            replicas: readings.replicas.values().filter_map(|reading| reading.skew(now)).collect(),
        }
    }

    /// Fails while this replica must leave joins and clean-ups to the others.
    pub fn check(&self) -> Result<(), Refusal> {
        let now = Timestamp::now();
        if !self.skews(now).show_us_wrong() {
            return Ok(());
        }
        let detail = format!(
            "This server's clock says {now:.0}, which is minutes away from the rest of the control plane's. Try again."
        );
        Err(Refusal::new(Reason::ClockSkew, detail))
    }
}

impl Skews {
    /// The difference that is furthest from zero.
    pub fn largest(&self) -> SignedDuration {
        self.replicas.iter().copied().chain(self.api_server).max_by_key(|skew| skew.abs()).unwrap_or_default()
    }

    /// An API server that agrees proves nothing, because it may run on this host. One replica that disagrees proves
    /// nothing either, because it may be the wrong one.
    fn show_us_wrong(&self) -> bool {
        let is_harmful = |skew: &SignedDuration| skew.abs() > HARMFUL;
        self.replicas.iter().all(is_harmful) && (self.api_server.iter().any(is_harmful) || self.replicas.len() >= 2)
    }
}

impl Reading {
    fn is_fresh(&self) -> bool {
        self.taken_at.elapsed() < READING_LIFETIME
    }

    fn skew(&self, now: Timestamp) -> Option<SignedDuration> {
        let their_now = self.time.checked_add(self.taken_at.elapsed()).ok()?;
        self.is_fresh().then(|| now.duration_since(their_now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_wrong_only_if_no_other_agrees_and_the_evidence_is_more_than_one_replica() {
        let cases: [(Option<i64>, &[i64], bool); 8] = [
            (None, &[], false),
            (Some(170), &[], false),
            (Some(330), &[], true),
            (Some(-330), &[-330], true),
            (Some(330), &[330, 0], false),
            (Some(0), &[330], false),
            (Some(0), &[330, 0], false),
            (Some(0), &[330, 330], true),
        ];
        for (api_server, replicas, is_wrong) in cases {
            let skews = Skews {
                api_server: api_server.map(SignedDuration::from_secs),
                replicas: replicas.iter().copied().map(SignedDuration::from_secs).collect(),
            };
            assert_eq!(skews.show_us_wrong(), is_wrong, "{api_server:?} {replicas:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_reading_runs_on_and_then_lapses() {
        let clocks = Clocks::default();
        let start = Timestamp::UNIX_EPOCH;
        clocks.note_replica("other".into(), start);
        tokio::time::advance(Duration::from_mins(2)).await;
        assert_eq!(clocks.skews(start + Duration::from_mins(2)).largest(), SignedDuration::ZERO);
        assert_eq!(clocks.skews(start).largest(), SignedDuration::from_mins(-2));
        tokio::time::advance(Duration::from_mins(2)).await;
        assert_eq!(clocks.skews(start).replicas, []);
    }
}
