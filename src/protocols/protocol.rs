//! The trait that a protocol implements.

use std::net::IpAddr;
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::MethodRouter;

use super::pipeline::Pipeline;
use crate::net::{CertificateFiles, Listen};
use crate::wire::{Reason, Refusal};

/// One HTTP request for a join.
pub struct Call {
    pub caller: IpAddr,
    /// It points into the connection's read buffer. Drop it before the join, or all of that stays in memory.
    pub head: Parts,
    pub body: String,
}

/// What a protocol's settings must fit.
pub struct ServerSetup<'a> {
    /// The names of the authorizers that are on.
    pub authorizers: &'a [&'a str],
    pub is_standalone: bool,
    pub has_mutual_tls: bool,
}

/// The port of a protocol that stands in front of another server, which signs its certificates.
pub struct ProxyPort<'a> {
    /// The protocol's key in the config file.
    pub key: &'static str,
    pub listen: Listen,
    /// If it is absent, the port has the server's own certificate.
    pub tls: Option<&'a CertificateFiles>,
    /// The name that its clients expect in the certificate.
    pub server_name: &'a str,
    /// Whether requests are passed on even if we refuse them, or cannot decide.
    pub is_shadow: bool,
}

/// Reads a request and writes a reply. The [`Pipeline`] between the two is the same for every protocol.
#[async_trait]
pub trait Protocol: Send + Sync {
    /// The route to which its clients POST.
    fn path(&self) -> &'static str;

    /// No refusal may repeat a value of the request, since that might be a secret in the wrong place.
    async fn serve(&self, call: Call, pipeline: &mut Pipeline<'_>) -> Result<Response, Refusal>;

    /// Finds what does not fit the rest of the config.
    fn check(&self, _: &ServerSetup<'_>) -> anyhow::Result<()> {
        Ok(())
    }

    /// Set if its clients send a proof in another format than the authorizer's usual one.
    fn proof_format(&self) -> Option<&'static str> {
        None
    }

    /// The status for a refusal, and how long to wait before it is sent.
    fn status_and_delay(&self, reason: Reason) -> (u16, Duration) {
        (reason.status(), Duration::ZERO)
    }

    /// Set if it has a port of its own, and no route on the main port.
    fn proxy_port(&self) -> Option<ProxyPort<'_>> {
        None
    }

    /// Checks that the server behind its own port answers.
    async fn check_upstream(&self) -> anyhow::Result<()> {
        Ok(())
    }

    /// Any other routes that its clients expect on the main port. `metrics` serves the server's metrics.
    fn other_routes(&self, _metrics: MethodRouter) -> Router {
        Router::new()
    }

    /// Called with the status of each reply, for a protocol that has metrics of its own.
    fn count(&self, _: StatusCode) {}
}
