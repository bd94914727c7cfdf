//! How the client's attempts fail, and how it retries them with capped backoff inside one deadline.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::text::duration;
use crate::text::report;
use crate::wire::{Challenge, ExpectedCsr, Reason};

/// The longest backoff before jitter. Jitter can double it, so the backoff is never more than 30 seconds.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// The least time that an attempt gets. With less, it would time out and hide the real cause of the failure.
const SHORTEST_ATTEMPT: Duration = Duration::from_millis(500);

/// Why a run ends without success.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("denied: {message}")]
    Denied { reason: Option<Reason>, message: String },
    #[error("gave up after {0}")]
    GaveUp(String),
    #[error("not joining yet: {0}")]
    NotYet(String),
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

impl Failure {
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Other(_) => 1,
            Self::Usage(_) => 2,
            Self::Denied { .. } => 3,
            Self::GaveUp(_) | Self::NotYet(_) => 4,
        }
    }
}

pub struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    /// The time that one call may take: `wanted`, or what is left.
    pub fn limit(&self, wanted: Duration) -> Duration {
        wanted.min(self.left()).max(SHORTEST_ATTEMPT)
    }

    pub fn left(&self) -> Duration {
        self.allowed.saturating_sub(self.start.elapsed())
    }
}

/// Why an attempt did not succeed.
#[derive(Debug)]
pub enum AttemptError {
    Retry {
        why: String,
        at_least: Duration,
    },
    /// The CSRs must be made again, with these names.
    Mismatch(ExpectedCsr),
    /// The proof must be made again, to answer this challenge.
    Challenge(Challenge),
    Final(Failure),
}

impl AttemptError {
    pub fn retry(why: impl Into<String>) -> Self {
        Self::Retry { why: why.into(), at_least: Duration::ZERO }
    }

    /// The cause as text, whether or not it is final.
    pub fn into_message(self) -> String {
        self.into_retry().map_or_else(|failure| failure.to_string(), |(why, _)| why)
    }

    /// Why to try again and how long to wait first, unless this is final.
    pub fn into_retry(self) -> Result<(String, Duration), Failure> {
        match self {
            Self::Retry { why, at_least } => Ok((why, at_least)),
            Self::Mismatch(_) => Ok(("csr-mismatch: the names for the CSRs keep changing".to_owned(), Duration::ZERO)),
            Self::Challenge(_) => {
                Ok(("challenge: the server keeps asking for another round".to_owned(), Duration::ZERO))
            }
            Self::Final(failure) => Err(failure),
        }
    }
}

impl From<anyhow::Error> for AttemptError {
    fn from(error: anyhow::Error) -> Self {
        Self::Final(error.into())
    }
}

/// Repeats `attempt` until it succeeds, fails for good, or time is up, printing a line for each retry.
pub fn until<T>(deadline: &Deadline, mut attempt: impl FnMut() -> Result<T, AttemptError>) -> Result<T, Failure> {
    let mut pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(500))
        .with_max_delay(LONGEST_PAUSE)
        .without_max_times()
        .with_jitter()
        .build();
    loop {
        let (why, at_least) = match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => error.into_retry()?,
        };
        let room = deadline.left().saturating_sub(SHORTEST_ATTEMPT);
        if room <= at_least {
            let wait = if at_least.is_zero() {
                String::new()
            } else {
                format!("; the server asks for a wait of {}", duration::show(at_least))
            };
            return Err(Failure::GaveUp(format!("{}: {why}{wait}", duration::show(deadline.start.elapsed()))));
        }
        // Add the backoff to the server's wait. Taking the larger would bring back together all nodes that were told
        // the same wait.
        let pause = at_least.saturating_add(pauses.next().unwrap_or(LONGEST_PAUSE));
        let pause = pause.min((2 * LONGEST_PAUSE).max(at_least)).min(room);
        report(format_args!("node-join: trying again in {:.1}s: {why}", pause.as_secs_f64()));
        std::thread::sleep(pause);
    }
}
