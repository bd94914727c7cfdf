//! Keeps the latest answer of a remote service, so that many callers share one call.

use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep_until};

/// A failure is an answer too, so callers who wait together fail together, and not one timeout after another.
pub struct Cache<T> {
    /// The least time between the end of one fetch and the start of the next.
    pause: Duration,
    state: Mutex<State<T>>,
}

/// Each answer comes with the time at which it arrived.
struct State<T> {
    latest: Option<(T, Instant)>,
    next: Option<Shared<BoxFuture<'static, (T, Instant)>>>,
}

impl<T: Clone + Send + Sync + 'static> Cache<T> {
    pub fn new(pause: Duration) -> Self {
        Self { pause, state: Mutex::new(State { latest: None, next: None }) }
    }

    /// Returns the latest answer if it is usable at its age, or else the next one. `fetch` is called only if no fetch is
    /// under way. It runs in a task of its own, so that a caller who gives up does not end it for the others.
    pub async fn get<F: Future<Output = T> + Send + 'static>(
        &self,
        is_usable: impl FnOnce(&T, Duration) -> bool,
        fetch: impl FnOnce() -> F,
    ) -> T {
        let next = {
            let State { latest, next } = &mut *self.state();
            if let Some((answer, _)) = latest.as_ref().filter(|(answer, at)| is_usable(answer, at.elapsed())) {
                return answer.clone();
            }
            let start = || {
                let due = latest.as_ref().map_or_else(Instant::now, |(_, at)| *at + self.pause);
                let fetch = fetch();
                let task = sleep_until(due).then(|()| fetch).map(|answer| (answer, Instant::now())).boxed().shared();
                tokio::spawn(task.clone());
                task
            };
            next.get_or_insert_with(start).clone()
        };
        next.await.0
    }

    pub fn latest(&self) -> Option<T> {
        self.state().latest.as_ref().map(|(answer, _)| answer.clone())
    }

    /// Whether the last fetch ended at least this long ago, and no other is under way.
    pub fn has_been_idle_for(&self, time: Duration) -> bool {
        let state = self.state();
        state.next.is_none() && state.latest.as_ref().is_some_and(|(_, at)| at.elapsed() >= time)
    }

    pub fn clear(&self) {
        self.state().latest = None;
    }

    /// Locks the state, and makes the answer of a fetch that has ended the latest.
    fn state(&self) -> MutexGuard<'_, State<T>> {
        let mut state = self.state.lock();
        if let Some(answer) = state.next.as_ref().and_then(Shared::peek).cloned() {
            *state = State { latest: Some(answer), next: None };
        }
        state
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn callers_share_a_fetch_that_outlives_its_first_caller_and_the_next_one_waits_for_the_pause() {
        let cache = Cache::new(5 * SECOND);
        let fetch = async |number| sleep(SECOND).map(|()| number).await;
        let get = |lifetime, number| cache.get(move |_, age| age < lifetime, move || fetch(number));
        let began = Instant::now();
        assert!(timeout(SECOND / 2, get(SECOND, 1)).await.is_err());
        assert_eq!(join_all([get(SECOND, 2), get(Duration::ZERO, 3)]).await, [1, 1]);
        assert_eq!((get(SECOND, 4).await, began.elapsed()), (1, SECOND));
        assert_eq!((get(Duration::ZERO, 5).await, began.elapsed()), (5, 7 * SECOND));
    }
}
