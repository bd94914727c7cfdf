//! Limits on how often, and how many times at once, something may happen.

mod back_end;
mod budget;
mod concurrency;
mod rate;

pub use self::back_end::{BackEnd, BackEndLimiter, BackEndLimits};
pub use self::budget::BadProofBudget;
pub use self::concurrency::{ConcurrencyLimiter, Permit};
pub use self::rate::RateLimiter;
