//! The listener, its limits on connections, and TLS. Nothing here knows about joins.

mod connections;
mod identity;
mod listener;
mod mutual;
mod queue;
mod request_body;
mod settings;
mod slot;
mod stalls;
mod tls;

pub use self::connections::{Endpoint, Peer, Service};
pub use self::identity::Identity;
pub use self::listener::{AcceptRuntime, bind};
pub use self::mutual::MutualTls;
pub use self::request_body::read_body;
pub use self::settings::{CertificateFiles, Limits, Listen, TlsSettings};
pub use self::slot::Activity;
pub use self::tls::tls_acceptor;
