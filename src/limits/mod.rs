//! Limits on how often, and how many times at once, something may happen.

mod back_end;
mod budget;
mod concurrency;
mod network;
mod rate;
mod shares;

pub use self::back_end::{BackEnd, BackEndLimiter, BackEndLimits};
pub use self::budget::BadProofBudget;
pub use self::concurrency::{ConcurrencyLimiter, Permit};
pub use self::network::network_of;
pub use self::rate::RateLimiter;
pub use self::shares::{SharedSlot, SharedSlots};
