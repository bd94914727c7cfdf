//! Keeps a slow back end, such as a cloud's API or a plug-in, from taking every connection slot.
//!
//! A request keeps its slot while it waits. A fixed share of the slots would hold back a healthy storm, in which nearly
//! every request waits for the same back end. So the share applies only once the back end has fallen behind.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};

use crate::wire::{Reason, Refusal};

/// What an authorizer says of the service that it calls.
#[derive(Clone, Copy)]
pub struct BackEnd {
    /// The reason that callers get while it is down.
    pub outage: Reason,
    /// The longest that it goes without answering anyone, while it is healthy.
    pub longest_silence: Duration,
}

/// What the server allows each back end.
#[derive(Clone, Copy)]
pub struct BackEndLimits {
    /// How many calls may wait for it once it has fallen behind.
    pub share: usize,
    pub timeout: Duration,
}

pub struct BackEndLimiter {
    back_end: BackEnd,
    timeout: Duration,
    share: Semaphore,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct State {
    answered_at: Instant,
    /// It is set when more calls are overdue than the share allows, and cleared by a prompt answer.
    is_behind: bool,
}

impl BackEnd {
    pub const CLOUD: Self = Self { outage: Reason::CloudUnavailable, longest_silence: Duration::from_secs(4) };
}

impl BackEndLimits {
    /// For an admin's command, which has no slots to protect.
    pub const NONE: Self = Self { share: Semaphore::MAX_PERMITS, timeout: Duration::MAX };
}

impl BackEndLimiter {
    pub fn new(back_end: BackEnd, BackEndLimits { share, timeout }: BackEndLimits) -> Self {
        let state = Mutex::new(State { answered_at: Instant::now(), is_behind: false });
        Self { back_end, timeout, share: Semaphore::new(share), state }
    }

    pub async fn run<T>(&self, mut call: BoxFuture<'_, Result<T, Refusal>>) -> Result<T, Refusal> {
        // A call that needs no back end, such as one for a cached key, is never refused and says nothing of its health.
        if let Some(outcome) = (&mut call).now_or_never() {
            return outcome;
        }
        let began = Instant::now();
        let too_late =
            |_| Refusal::outage(self.back_end.outage, format!("the call timed out after {:?}", self.timeout));
        let outcome = timeout(self.timeout, self.wait(call, began)).await.map_err(too_late)?;
        if !outcome.as_ref().is_err_and(|refusal| refusal.reason == self.back_end.outage) {
            let mut state = self.state.lock();
            state.answered_at = Instant::now();
            state.is_behind &= began.elapsed() > self.back_end.longest_silence / 2;
        }
        outcome
    }

    async fn wait<T>(&self, mut call: BoxFuture<'_, Result<T, Refusal>>, began: Instant) -> Result<T, Refusal> {
        while let Some(due) = self.due_at(began).filter(|due| Instant::now() < *due) {
            if let Ok(outcome) = timeout_at(due, &mut call).await {
                return outcome;
            }
        }
        let Ok(_permit) = self.share.try_acquire() else {
            self.state.lock().is_behind = true;
            let cause = "the authorizer's back end is slow or silent, and too many requests already wait for it";
            return Err(Refusal::outage(self.back_end.outage, cause));
        };
        call.await
    }

    /// When a call becomes overdue: once the back end has been silent for too long, or half of the call's time is gone.
    fn due_at(&self, began: Instant) -> Option<Instant> {
        let State { answered_at, is_behind } = *self.state.lock();
        let patience = answered_at.saturating_duration_since(began) + self.back_end.longest_silence;
        (!is_behind).then(|| began + patience.min(self.timeout / 2))
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use futures::future::{join_all, ok};
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const HANG: Duration = Duration::from_hours(1);

    fn limiter() -> BackEndLimiter {
        BackEndLimiter::new(BackEnd::CLOUD, BackEndLimits { share: 32, timeout: 18 * SECOND })
    }

    /// Sends calls through 256 slots, to a back end that serves 32 at once. Returns how many it refused.
    async fn storm(limiter: &BackEndLimiter, calls: usize, latency: Duration) -> usize {
        let workers = Semaphore::new(32);
        let call = async || {
            let _worker = workers.acquire().await;
            sleep(latency).await;
            Ok(())
        };
        let all = futures::stream::iter(0..calls).map(|_| limiter.run(call().boxed())).buffer_unordered(256);
        let refusals: Vec<Refusal> = all.filter_map(async |outcome| outcome.err()).collect().await;
        assert!(refusals.iter().all(|refusal| refusal.reason == Reason::CloudUnavailable));
        refusals.len()
    }

    #[tokio::test(start_paused = true)]
    async fn a_storm_is_neither_refused_nor_slowed_while_answers_keep_coming() {
        let began = Instant::now();
        // Each call waits for eight seconds, which is longer than the back end may be silent.
        assert_eq!(storm(&limiter(), 157 * 32, SECOND).await, 0);
        assert_eq!(began.elapsed(), 157 * SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn a_back_end_that_hangs_keeps_only_its_share_until_it_answers_promptly() {
        let limiter = limiter();
        assert_eq!(storm(&limiter, 600, HANG).await, 600);

        let mut calls: Vec<_> = (0..100).map(|_| limiter.run(sleep(HANG).map(Ok).boxed()).boxed()).collect();
        calls.retain_mut(|call| call.now_or_never().is_none());
        assert_eq!(calls.len(), 32);
        limiter.run(ok(()).boxed()).await.unwrap();
        join_all(calls).await;

        assert_eq!(storm(&limiter, 1, SECOND).await, 0);
        assert_eq!(storm(&limiter, 600, SECOND).await, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_back_end_that_answers_but_cannot_keep_up_is_held_to_its_share_too() {
        let limiter = limiter();
        assert!(storm(&limiter, 600, 3 * SECOND).await > 0);
        assert_eq!(storm(&limiter, 100, 3 * SECOND).await, 100 - 32);
    }

    #[tokio::test(start_paused = true)]
    async fn a_few_calls_that_hang_do_not_limit_the_rest() {
        let limiter = limiter();
        assert_eq!(storm(&limiter, 32, HANG).await, 32);
        assert_eq!(storm(&limiter, 600, SECOND).await, 0);
    }
}
