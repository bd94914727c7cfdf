//! What the server reports about itself: logs, audit lines, decision logs, Events and metrics.

pub mod audit;
pub mod decision_log;
pub mod events;
pub mod join_trace;
mod log_writer;
pub mod logging;
pub mod metrics;
pub mod observations;
pub mod replica_status;
