//! HTTPS to the servers.

use std::cell::{Cell, OnceCell};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustls::pki_types::PrivateKeyDer;
use serde::Serialize;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::certificate::InstalledCertificate;
use super::connection::SHORT_WAIT;
use super::options::Options;
use super::trust::Discovery;
use super::{connection, tls_failure};
use crate::outbound::retry::{self, AttemptError, Deadline, Failure};
use crate::pki;
use crate::text::printable;
use crate::wire::{HttpsUrl, INFO_PATH, Info, LONGEST_WAIT, Outcome, Problem, Reason};

/// The times allowed for a call, beyond that for its connection. A POST gets longer than the server gives a join.
const GET_TIMEOUT: Duration = Duration::from_secs(5);
const POST_TIMEOUT: Duration = Duration::from_secs(25);

const LARGEST_REPLY: u64 = 1 << 20;

#[derive(Clone)]
pub struct Servers<'a> {
    urls: &'a [HttpsUrl],
    /// Present if the CA is known only by a hash of its key.
    pins: Option<&'a Discovery>,
    roots: Vec<pki::Certificate>,
    /// Where the roots came from, for messages.
    trust: String,
    identity: Option<ClientCert>,
    /// Picks the slow server that is waited for next. It starts at random.
    turn: Cell<usize>,
}

impl<'a> Servers<'a> {
    /// Trusts what the options name, and the CAs that have been learnt from that. `learnt` is the text of their file.
    pub fn new(options: &'a Options, learnt: Option<&str>) -> Result<Self> {
        let roots = [options.discovery.local_roots()?, options.discovery.learnt_roots(learnt)?].concat();
        let identity = options.tls_cert.as_deref().zip(options.tls_key.as_deref());
        let servers = Self::fixed(&options.servers, roots, &options.discovery.flag(), identity)?;
        Ok(Self { pins: Some(&options.discovery).filter(|discovery| discovery.has_pins()), ..servers })
    }

    /// `identity` is a client certificate's file, and its key's.
    pub fn fixed(
        urls: &'a [HttpsUrl],
        roots: Vec<pki::Certificate>,
        trust: &str,
        identity: Option<(&Path, &Path)>,
    ) -> Result<Self> {
        let turn = Cell::new(u16::from_ne_bytes(pki::random()?).into());
        let servers = Self { urls, pins: None, roots, trust: trust.to_owned(), identity: None, turn };
        let Some((cert_file, key_file)) = identity else { return Ok(servers) };
        // Check the pair here, because ureq panics on one that rustls refuses.
        let chain = pki::read_identity(cert_file, key_file).context("--tls-cert and --tls-key")?.cert;
        servers.presenting(&chain, &pki::read_private_key(key_file)?)
    }

    /// Returns the same servers, to be called with the node's kubelet certificate.
    pub fn as_node(&self, certificate: &InstalledCertificate) -> Result<Self> {
        self.presenting(&pki::certificates(certificate.pair.expose())?, &pki::private_key(certificate.pair.expose())?)
    }

    fn presenting(&self, chain: &[pki::Certificate], key: &PrivateKeyDer<'_>) -> Result<Self> {
        let key = PrivateKey::from_pem(pki::key_to_pem(key).as_bytes())?;
        Ok(Self { identity: Some(ClientCert::new_with_certs(&convert(chain), key)), ..self.clone() })
    }

    /// Repeats [`Self::first_answer`] until the deadline.
    pub fn until_answer<T>(
        &self,
        deadline: &Deadline,
        ask: impl Fn(&Server<'_>) -> Result<T, AttemptError>,
    ) -> Result<T, Failure> {
        retry::until(deadline, || self.first_answer(deadline, &ask))
    }

    /// Tries each server in turn, until one gives a final answer.
    ///
    /// A server that hangs looks like one that is busy, so each of several gets only a short time at first. The client
    /// then waits long for one of those that were slow. It picks that one at random, so that a storm is spread
    /// over all the servers.
    pub fn first_answer<T>(
        &self,
        deadline: &Deadline,
        mut ask: impl FnMut(&Server<'_>) -> Result<T, AttemptError>,
    ) -> Result<T, AttemptError> {
        let mut failures = Vec::new();
        let mut wait = Duration::ZERO;
        let mut slow = Vec::new();
        let first_patience = if self.urls.len() == 1 { LONGEST_WAIT } else { SHORT_WAIT };
        let mut turns = self.urls.iter().map(|url| (url, first_patience));
        while let Some((url, patience)) =
            turns.next().or_else(|| Some((self.pick(&std::mem::take(&mut slow))?, LONGEST_WAIT)))
        {
            let (start, has_connected) = (Instant::now(), Arc::default());
            let (why, at_least) =
                match self.verified_within(url, patience, &has_connected, deadline).and_then(|server| ask(&server)) {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error.into_retry().map_err(AttemptError::Final)?,
                };
            if !failures.contains(&why) {
                failures.push(why);
            }
            wait = wait.max(at_least);
            // A timer can fire a little early. A server that has asked for a pause was not too slow to answer.
            let was_slow = start.elapsed() >= SHORT_WAIT * 9 / 10 && at_least.is_zero();
            if patience == SHORT_WAIT && was_slow && has_connected.load(Ordering::Relaxed) {
                slow.push(url);
            }
            if deadline.left().is_zero() {
                break;
            }
        }
        Err(AttemptError::Retry { why: failures.join("; "), at_least: wait })
    }

    fn pick(&self, urls: &[&'a HttpsUrl]) -> Option<&'a HttpsUrl> {
        let url = urls.get(self.turn.get().checked_rem(urls.len())?).copied();
        self.turn.update(|turn| turn + 1);
        url
    }

    /// Returns a client that verifies the server's certificate. If the CA is known only by pins, it is first fetched by
    /// an unverified call that sends nothing secret, and only a CA that matches a pin is kept.
    pub fn verified<'b>(&self, url: &'b HttpsUrl, deadline: &'b Deadline) -> Result<Server<'b>, AttemptError> {
        self.verified_within(url, LONGEST_WAIT, &Arc::default(), deadline)
    }

    fn verified_within<'b>(
        &self,
        url: &'b HttpsUrl,
        connect_timeout: Duration,
        has_connected: &Arc<AtomicBool>,
        deadline: &'b Deadline,
    ) -> Result<Server<'b>, AttemptError> {
        let tls = || TlsConfig::builder().unversioned_rustls_crypto_provider(pki::provider());
        let server = |tls: TlsConfig, roots: Vec<pki::Certificate>| Server {
            url,
            agent: connection::agent(tls, connect_timeout, Arc::clone(has_connected)),
            connect_timeout,
            deadline,
            roots,
            trust: self.trust.clone(),
            info: OnceCell::new(),
        };
        let mut roots = self.roots.clone();
        if let Some(pins) = self.pins {
            let unverified = server(tls().disable_verification(true).build(), Vec::new());
            let info = unverified.info().map_err(|error| AttemptError::retry(error.into_message()))?;
            roots.extend(pins.pinned(&info.ca_bundle));
            if roots.is_empty() {
                let why = format!("{url}: none of its CAs has the key that --ca-cert-hash names");
                return Err(AttemptError::retry(why));
            }
        }
        let tls = tls().root_certs(RootCerts::new_with_certs(&convert(&roots))).client_cert(self.identity.clone());
        Ok(server(tls.build(), roots))
    }
}

pub struct Server<'a> {
    pub url: &'a HttpsUrl,
    agent: Agent,
    connect_timeout: Duration,
    deadline: &'a Deadline,
    /// The CAs that were trusted to vouch for it.
    pub roots: Vec<pki::Certificate>,
    trust: String,
    info: OnceCell<Info>,
}

impl Server<'_> {
    /// Fetches the server's info once, and caches it.
    pub fn info(&self) -> Result<&Info, AttemptError> {
        if let Some(info) = self.info.get() {
            return Ok(info);
        }
        let info = self.get(INFO_PATH)?;
        Ok(self.info.get_or_init(|| info))
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, AttemptError> {
        self.read(path, self.call(path))
    }

    /// Succeeds if there is an HTTP reply, whatever its status.
    pub fn call(&self, path: &str) -> Result<Response<Body>, ureq::Error> {
        self.agent.get(format!("{}{path}", self.url)).config().timeout_global(self.limit(GET_TIMEOUT)).build().call()
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, request: &impl Serialize) -> Result<T, AttemptError> {
        self.post_text(path, serde_json::to_string(request).context("cannot encode the request")?)
    }

    pub fn post_text<T: DeserializeOwned>(&self, path: &str, body: String) -> Result<T, AttemptError> {
        let call = self.agent.post(format!("{}{path}", self.url)).content_type("application/json");
        // A TPM can take seconds to answer a challenge, and must not hold one of the server's slots meanwhile.
        let call = call.header("connection", "close");
        self.read(path, call.config().timeout_global(self.limit(POST_TIMEOUT)).build().send(body))
    }

    fn limit(&self, call: Duration) -> Option<Duration> {
        Some(self.deadline.limit(self.connect_timeout + call))
    }

    pub fn read<T: DeserializeOwned>(
        &self,
        path: &str,
        response: Result<Response<Body>, ureq::Error>,
    ) -> Result<T, AttemptError> {
        let url = self.url;
        let unreachable = |error: ureq::Error| {
            AttemptError::retry(format!("{url}: {}", tls_failure::explain(&error, url, &self.roots, &self.trust)))
        };
        let mut response = response.map_err(unreachable)?;
        let text = response.body_mut().with_config().limit(LARGEST_REPLY).read_to_string().map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            // Drop the parser's error, because it can quote the reply, which may hold a token.
            let not_ours = || AttemptError::retry(format!("{url}: HTTP {status}, but not a valid reply for {path}"));
            return serde_json::from_str(&text).map_err(|_| not_ours());
        }

        let retry_after = response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        let at_least = Duration::from_secs(retry_after.unwrap_or(0));
        // Only an error from our own server is final. Any other may come from a balancer, or be due to stale DNS.
        let Ok(problem) = serde_json::from_str::<Problem>(&text) else {
            let why = format!("{url}: HTTP {status}, and not from a node-authorizer");
            return Err(AttemptError::Retry { why, at_least });
        };
        let why = printable(&format!("{}: {} (request {})", problem.reason, problem.detail, problem.request_id));
        let reason = Reason::from_name(&problem.reason);
        Err(match Outcome::of_status(status.as_u16()) {
            Outcome::Deny => AttemptError::Final(Failure::Denied { reason, message: why }),
            Outcome::Malformed => anyhow!("{url} cannot use the request: {why}").into(),
            Outcome::Retry => match (problem.expected, problem.challenge) {
                (Some(expected), _) => AttemptError::Mismatch(expected),
                (_, Some(challenge)) => AttemptError::Challenge(challenge),
                (None, None) => AttemptError::Retry { why: format!("{url}: {why}"), at_least },
            },
        })
    }
}

fn convert(certificates: &[pki::Certificate]) -> Vec<Certificate<'static>> {
    certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
}
