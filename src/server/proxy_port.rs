//! The port of a protocol that stands in front of another server, with its certificate.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::net::{Identity, tls_acceptor};
use crate::protocols::Protocol;
use crate::settings::Folder;

/// A protocol that has a port of its own, as one config makes it.
pub struct Proxy {
    /// The protocol's key in the config file.
    pub key: &'static str,
    pub protocol: Arc<dyn Protocol>,
    pub identity: Arc<Identity>,
    pub tls: tokio_rustls::TlsAcceptor,
}

impl Proxy {
    /// `None` for a protocol of the main port. `own` is that port's certificate.
    pub fn new(protocol: &Arc<dyn Protocol>, own: &Arc<Identity>, folder: &Folder) -> Result<Option<Self>> {
        let Some(port) = protocol.proxy_port() else { return Ok(None) };
        let key = port.key;
        let files = port.tls.map(|tls| Identity::from_files(&tls.cert_file.at(folder), &tls.key_file.at(folder)));
        let identity = files.transpose().with_context(|| format!("{key}.tls"))?.map_or(Arc::clone(own), Arc::new);
        ensure!(
            identity.names().iter().any(|name| name.eq_ignore_ascii_case(port.server_name)),
            "{key}.serverName: the port's certificate is for {}, and not for {}; correct the name, add it to tls.names, \
             or give {key}.tls",
            identity.names().join(", "),
            port.server_name
        );
        Ok(Some(Self { key, protocol: Arc::clone(protocol), tls: tls_acceptor(Arc::clone(&identity))?, identity }))
    }
}
