//! The trait that a protocol implements.

use std::net::IpAddr;

use axum::Router;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::MethodRouter;

use crate::wire::{JoinReply, JoinRequest, Refusal};

/// One HTTP request for a join.
pub struct Call {
    pub caller: IpAddr,
    /// Its URI and headers are cleared after [`Protocol::read`], to free the connection's read buffer.
    pub head: Parts,
    pub body: String,
}

/// Reads a request and writes a reply. Everything between the two is the same for every protocol.
pub trait Protocol: Send + Sync {
    /// The route to which its clients POST.
    fn path(&self) -> &'static str;

    /// No error may repeat a value, since it might be a secret in the wrong place.
    fn read(&self, call: &Call) -> Result<JoinRequest, Refusal>;

    fn write(&self, reply: JoinReply, call: &Call) -> anyhow::Result<Response>;

    /// Finds what does not fit the rest of the config. `authorizers` are the names of those that are on.
    fn check(&self, _authorizers: &[&str], _is_standalone: bool) -> anyhow::Result<()> {
        Ok(())
    }

    /// Set if its clients send a proof in another format than the authorizer's usual one.
    fn proof_format(&self) -> Option<&'static str> {
        None
    }

    /// Any other routes that its clients expect on the main port. `metrics` serves the server's metrics.
    fn other_routes(&self, _metrics: MethodRouter) -> Router {
        Router::new()
    }

    /// Called with the status of each reply, for a protocol that has metrics of its own.
    fn count(&self, _: StatusCode) {}
}
