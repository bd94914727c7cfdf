//! Reads the wall clock.

use jiff::Timestamp;

/// The present time, to the second, which is how Kubernetes and X.509 keep it.
pub fn now_to_the_second() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_second(now.as_second()).unwrap_or(now)
}
