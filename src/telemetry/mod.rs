//! What the server reports about itself: logs, audit lines, decision logs, Events and metrics.

pub mod metrics;
