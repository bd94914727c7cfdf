//! Logs and metrics.

mod logging;
mod metrics;
mod secrecy;
