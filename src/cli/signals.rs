//! The signals that stop a server.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Returns a future that ends at SIGTERM or SIGINT. It listens at once, so that a signal during start-up is not lost.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
