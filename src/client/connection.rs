//! How long the client waits for a connection to a server.
//!
//! A busy server accepts a connection at once, and starts the TLS handshake when the connection's turn comes. A client
//! that gave up would go to the back of that queue, so the handshake may take longer than the TCP connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ureq::Agent;
use ureq::tls::TlsConfig;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{ConnectionDetails, Connector, NextTimeout, RustlsConnector, TcpConnector};

use crate::outbound::direct_http::agent_config;

/// The time allowed for a name's look-up, and for a TCP connection. A host that is down costs no more than this.
pub const SHORT_WAIT: Duration = Duration::from_secs(5);

/// An agent for one attempt at one server. `time_allowed` is for the TCP connection and the TLS handshake together. It
/// keeps its connection from one call to the next, which saves a second wait in the server's queue. `has_connected`
/// is set once a TCP connection is made.
pub fn agent(tls: TlsConfig, time_allowed: Duration, has_connected: Arc<AtomicBool>) -> Agent {
    let config = agent_config().max_idle_connections(1).tls_config(tls);
    let config = config.timeout_resolve(Some(SHORT_WAIT)).timeout_connect(Some(time_allowed));
    Agent::with_parts(
        config.build(),
        QuickTcp { has_connected }.chain(RustlsConnector::default()),
        DefaultResolver::default(),
    )
}

/// Opens a TCP connection within [`SHORT_WAIT`], however long the handshake may take.
#[derive(Debug)]
struct QuickTcp {
    has_connected: Arc<AtomicBool>,
}

impl Connector for QuickTcp {
    type Out = <TcpConnector as Connector>::Out;

    fn connect(&self, details: &ConnectionDetails<'_>, chained: Option<()>) -> Result<Option<Self::Out>, ureq::Error> {
        let details = ConnectionDetails {
            timeout: NextTimeout { after: details.timeout.after.min(SHORT_WAIT.into()), ..details.timeout },
            addrs: details.addrs.clone(),
            current_time: details.current_time.clone(),
            run_connector: details.run_connector.clone(),
            register_shutdown: details.register_shutdown.clone(),
            ..*details
        };
        TcpConnector::default()
            .connect(&details, chained)
            .inspect(|_| self.has_connected.store(true, Ordering::Relaxed))
    }
}
