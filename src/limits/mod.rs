//! Limits on how often, and how many times at once, something may happen.

mod budget;
mod concurrency;
mod rate;

pub use self::budget::BadProofBudget;
pub use self::concurrency::{ConcurrencyLimiter, Permit};
pub use self::rate::RateLimiter;
