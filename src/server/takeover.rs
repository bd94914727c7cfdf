//! Lets a new replica take over from the one that runs on its host, with no moment at which neither answers.
//!
//! The API server skips a webhook that is down, so a rollout that stopped the old pod first would let revoked nodes in.
//! Instead the new replica listens at the same ports once it is ready, and creates a file. The kubelet's startup probe
//! looks for that file, since either replica could answer a probe of the port. The old pod is then stopped.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use super::app::App;
use crate::net;

/// The file of `--take-over`, if that is given.
pub struct Takeover(Option<PathBuf>);

impl Takeover {
    pub fn new(file: Option<PathBuf>) -> Self {
        // It may be left from before the container was restarted.
        file.iter().for_each(|file| _ = std::fs::remove_file(file));
        Self(file)
    }

    pub fn shares_ports(&self) -> bool {
        self.0.is_some()
    }

    /// Whether another replica listens at this port, which we do not.
    pub fn has_other_replica(&self, address: SocketAddr) -> bool {
        self.shares_ports() && net::bind(address, false).is_err_and(|error| is_in_use(&error))
    }

    /// Waits until we are ready, unless no other replica serves this port meanwhile.
    pub async fn wait_until_ready(&self, app: &App, address: SocketAddr) {
        while self.has_other_replica(address) && app.not_ready_reason().await.is_some() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// If the other replica does not share its port, this has it stopped, and takes the port as soon as that is free.
    pub async fn bind(&self, address: SocketAddr) -> Result<TcpListener> {
        let mut has_said = false;
        loop {
            match net::bind(address, self.shares_ports()) {
                Err(error) if self.shares_ports() && is_in_use(&error) => {
                    if !std::mem::replace(&mut has_said, true) {
                        tracing::warn!(%address, "waiting for another program to leave this port");
                        self.announce()?;
                    }
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                bound => return bound,
            }
        }
    }

    /// Says that the other replica may be stopped.
    pub fn announce(&self) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|file| std::fs::write(file, "").with_context(|| format!("cannot write {}", file.display())))
    }
}

fn is_in_use(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::AddrInUse)
}
