//! Connects a port to the latest config: its certificate, its priority callers and its audit log.

use std::net::IpAddr;

use axum::Router;
use tokio_rustls::TlsAcceptor;

use super::app::Live;
use crate::net::{Endpoint, Service};

struct Port {
    live: Live,
    kind: PortKind,
}

pub enum PortKind {
    Main,
    Metrics,
    /// The admission webhooks' port, which has a certificate of its own.
    Admission(TlsAcceptor),
    /// The port of the protocol with this key.
    Proxy(&'static str),
}

impl Endpoint for Port {
    fn tls(&self) -> Option<TlsAcceptor> {
        let app = self.live.get();
        match &self.kind {
            PortKind::Main => Some(app.tls.clone()),
            PortKind::Metrics => None,
            PortKind::Admission(tls) => Some(tls.clone()),
            PortKind::Proxy(key) => Some(app.proxy(key).map_or(&app.tls, |proxy| &proxy.tls).clone()),
        }
    }

    fn has_priority(&self, source: IpAddr) -> bool {
        self.live.get().webhook_callers.iter().any(|network| network.contains(&source))
    }

    fn note_failed_handshake(&self, source: IpAddr, cause: &str, is_not_tls: bool) {
        // No machine joins at the admission port, and its API server may not have our new certificate yet.
        if !matches!(self.kind, PortKind::Admission(_)) {
            self.live.get().process.audit.record_failed_handshake(source, cause, is_not_tls);
        }
    }
}

pub fn service(live: &Live, router: Router, kind: PortKind) -> Service {
    let process = &live.get().process;
    Service {
        router,
        endpoint: Box::new(Port { live: live.clone(), kind }),
        limits: process.limits,
        tasks: process.tasks.clone(),
        stopping: process.stopping.clone(),
    }
}
