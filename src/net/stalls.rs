//! Tells a flood from a storm. Both take every slot, and both have slow connections. In a storm the slow connections are
//! booting machines, which finish their requests. In a flood they do not.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// It is a flood once this many more slow connections have stalled than have finished.
const STALLS_OF_A_FLOOD: u8 = 32;

/// How long a flood is taken to last. Slow machines stall too while they are hurried, so only time can end it.
const FLOOD_LENGTH: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Stalls(Mutex<State>);

#[derive(Default)]
struct State {
    excess: u8,
    flood_until: Option<Instant>,
}

impl Stalls {
    pub fn is_flood(&self) -> bool {
        self.0.lock().flood_until.is_some_and(|until| Instant::now() < until)
    }

    /// Notes the end of a connection that was slow while every slot was taken.
    pub fn note_slow_connection(&self, has_finished: bool) {
        if self.is_flood() {
            return;
        }
        let mut state = self.0.lock();
        state.excess = if has_finished { state.excess.saturating_sub(1) } else { state.excess.saturating_add(1) };
        if state.excess >= STALLS_OF_A_FLOOD {
            *state = State { excess: 0, flood_until: Some(Instant::now() + FLOOD_LENGTH) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stalls_among_as_many_finished_requests_are_no_flood() {
        let stalls = Stalls::default();
        (0..1000).for_each(|number| stalls.note_slow_connection(number % 2 == 0));
        assert!(!stalls.is_flood());
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_of_stalls_is_a_flood_which_further_stalls_do_not_prolong() {
        let stalls = Stalls::default();
        for _ in 0..2 {
            for _ in 0..STALLS_OF_A_FLOOD {
                assert!(!stalls.is_flood());
                stalls.note_slow_connection(false);
            }
            tokio::time::advance(FLOOD_LENGTH / 2).await;
            (0..1000).for_each(|_| stalls.note_slow_connection(false));
            assert!(stalls.is_flood());
            tokio::time::advance(FLOOD_LENGTH / 2).await;
        }
    }
}
