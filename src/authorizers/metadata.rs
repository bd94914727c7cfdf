//! Plain HTTP to a cloud's metadata service.

use std::time::Duration;

use ureq::Agent;
use ureq::http::{Method, Request, StatusCode, Uri};

use crate::outbound::direct_http;
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::text::{causes, printable, quoted};

/// The service is on the same host, so it answers at once or not at all.
const TIMEOUT: Duration = Duration::from_secs(2);

const LARGEST_REPLY: u64 = 32 << 10;

pub struct Metadata {
    base: String,
    agent: Agent,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0} timed out")]
    Timeout(String),
    #[error("{0} gave HTTP {1}")]
    Status(String, StatusCode),
    #[error("{0} failed: {1}")]
    Other(String, String),
}

impl From<Fault> for AttemptError {
    fn from(fault: Fault) -> Self {
        Self::retry(format!("metadata service: {fault}"))
    }
}

impl Metadata {
    fn at(base: &str) -> Self {
        Self { base: base.trim_end_matches('/').to_owned(), agent: direct_http::agent_config().build().into() }
    }

    /// The service that an environment variable names, as `HOST[:PORT]` or an `http://` URL; or else the usual IPv4
    /// address and then the cloud's IPv6 one, if it has one.
    pub fn candidates(variable: &str, ipv6: Option<&str>) -> Result<Vec<Self>, Failure> {
        let Some(value) = std::env::var_os(variable).filter(|value| !value.is_empty()) else {
            let over_ipv6 = ipv6.map(|address| Self::at(&format!("http://[{address}]")));
            return Ok([Self::at("http://169.254.169.254")].into_iter().chain(over_ipv6).collect());
        };
        let value = value.to_string_lossy();
        let base = if value.contains("://") { value.to_string() } else { format!("http://{value}") };
        match base.parse::<Uri>() {
            Ok(uri) if uri.scheme_str() == Some("http") => Ok(vec![Self::at(&base)]),
            _ => Err(Failure::Usage(format!("{variable} is {}, which is not an http:// address", quoted(&value)))),
        }
    }

    pub fn call(&self, method: Method, path: &str, header: (&str, &str), deadline: &Deadline) -> Result<String, Fault> {
        let url = format!("{}{path}", self.base);
        // Leave the query out of error messages, because it can hold a hash of the join secret.
        let what = format!("{method} {}", url.split('?').next().unwrap_or_default());
        let fault = |error: ureq::Error| match error {
            ureq::Error::Timeout(_) => Fault::Timeout(what.clone()),
            other => Fault::Other(what.clone(), printable(&causes(&other))),
        };
        let request = Request::builder().method(method).uri(&url).header(header.0, header.1).body("");
        let request = self.agent.configure_request(request.map_err(|error| fault(error.into()))?);
        let mut response =
            self.agent.run(request.timeout_global(Some(deadline.limit(TIMEOUT))).build()).map_err(fault)?;
        if response.status() != StatusCode::OK {
            return Err(Fault::Status(what, response.status()));
        }
        let text = response.body_mut().with_config().limit(LARGEST_REPLY).read_to_string().map_err(fault)?;
        if text.trim().is_empty() {
            return Err(Fault::Other(what, "the reply is empty".to_owned()));
        }
        Ok(text)
    }
}
