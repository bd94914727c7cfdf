//! Calls kops-controller.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::{Client, StatusCode};

use crate::cloud::http;
use crate::pki::Certificate;
use crate::text::quoted;
use crate::wire::{Reason, Refusal, Secret};

/// kops-controller makes three calls to its cloud for each request. This leaves time for our own, within the 15
/// seconds that nodeup waits.
pub const TIMEOUT: Duration = Duration::from_secs(8);

/// A balancer waits for about five seconds.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);

/// A node's config can hold whole files.
const LARGEST_REPLY: usize = 4 << 20;

pub struct Upstream {
    client: Client,
    url: String,
}

/// What kops-controller answered, whatever its status.
pub struct Answer {
    pub status: StatusCode,
    pub body: Vec<u8>,
}

impl Upstream {
    /// Calls go to `address`, which must show a certificate for `server_name` from one of `cas`.
    pub fn new(address: SocketAddr, server_name: &str, cas: &[Certificate]) -> Result<Self> {
        let client = http::client().no_proxy().timeout(TIMEOUT).resolve(server_name, address);
        let client = http::trusting_only(client, cas)?.build()?;
        Ok(Self { client, url: format!("https://{server_name}:{}", address.port()) })
    }

    /// Passes on a request's body and its `Authorization` header, unchanged.
    pub async fn bootstrap(&self, authorization: &Secret, body: &str) -> Result<Answer, Refusal> {
        let request = self.client.post(format!("{}/bootstrap", self.url)).body(body.to_owned());
        let request =
            request.header("content-type", "application/json").header("authorization", authorization.expose());
        let answer = async {
            let response = request.send().await?;
            anyhow::Ok(Answer { status: response.status(), body: http::bytes(response, LARGEST_REPLY).await? })
        };
        answer.await.map_err(|error| unavailable(error.context("it does not answer")))
    }

    /// A release that has no `/healthz` answers 404, which also shows that it is up.
    pub async fn check(&self) -> Result<()> {
        let response = self.client.get(format!("{}/healthz", self.url)).timeout(HEALTH_TIMEOUT).send().await;
        let status = response.context("kops-controller does not answer")?.status();
        ensure!(!status.is_server_error(), "kops-controller's health check gives HTTP {status}");
        Ok(())
    }
}

impl Answer {
    /// The body, if kops-controller granted the request.
    pub fn granted(&self) -> Result<&[u8], Refusal> {
        match self.status {
            StatusCode::OK => Ok(&self.body),
            // We have found that the machine needs certificates, so it must not be told to stop asking. The Node may be
            // an earlier machine's, which stays Ready for about a minute.
            StatusCode::CONFLICT => {
                let detail = "kops-controller issues nothing while a Node of this name is Ready. Try again.";
                Err(Refusal::new(Reason::NameInUse, detail))
            }
            // The text of a 403 is left out, because it can repeat STS's reply, with the session token.
            StatusCode::FORBIDDEN => Err(unavailable("it refuses a machine that the rules admit; see its log")),
            status => {
                let text: String = String::from_utf8_lossy(&self.body).chars().take(200).collect();
                Err(unavailable(format_args!("HTTP {status}: {}", quoted(text.trim()))))
            }
        }
    }
}

pub fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::outage(Reason::SignerUnavailable, format_args!("kops-controller: {cause:#}"))
}
