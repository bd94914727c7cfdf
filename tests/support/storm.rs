//! A load generator. Each node has a source address and TLS connections of its own, and retries as `node-join` does.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::request::Builder;
use axum::http::{Request, Response};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::Value;
use super::double::RUNTIME;
use super::fleet::Member;
use super::pki::Pair;

/// Why an attempt failed, and for a retry the least wait.
#[derive(Debug)]
pub enum AttemptError {
    Retry(String, Duration),
    Final(String),
}

impl<E: std::error::Error> From<E> for AttemptError {
    fn from(error: E) -> Self {
        Self::Retry(error.to_string(), Duration::ZERO)
    }
}

#[derive(Clone)]
pub struct Target {
    pub address: SocketAddr,
    /// The name that the server's certificate must have.
    pub name: ServerName<'static>,
    /// How long the client waits for its connection and handshake.
    pub patience: Duration,
    tls: TlsConnector,
}

pub struct Connection(SendRequest<String>, #[allow(dead_code)] AbortOnDropHandle<hyper::Result<()>>);

impl Target {
    pub fn new(url: &str, ca: &Pair) -> Self {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&ca.cert).unwrap()).unwrap();
        // Drop P-384. Its key share would go unused, and making one takes processor time from the server under test.
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
        let config = rustls::ClientConfig::builder_with_provider(provider.into());
        let mut config =
            config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
        config.resumption = rustls::client::Resumption::disabled();
        let address: SocketAddr = url.trim_start_matches("https://").parse().unwrap();
        Self { address, name: address.ip().into(), patience: Duration::from_secs(30), tls: Arc::new(config).into() }
    }

    /// The same target, for a client that shows this certificate.
    #[allow(dead_code, reason = "only the benchmark uses it")]
    pub fn presenting(&self, chain: &str, key: Arc<dyn rustls::sign::SigningKey>) -> Self {
        let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).map(Result::unwrap).collect();
        let mut config = rustls::ClientConfig::clone(self.tls.config());
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
        Self { tls: Arc::new(config).into(), ..self.clone() }
    }

    pub async fn tcp(&self, source: &str) -> std::io::Result<TcpStream> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(SocketAddr::new(source.parse().unwrap(), 0))?;
        let stream = socket.connect(self.address).await?;
        stream.set_nodelay(true).map(|()| stream)
    }

    pub async fn tls(&self, source: &str) -> std::io::Result<TlsStream<TcpStream>> {
        self.tls.connect(self.name.clone(), self.tcp(source).await?).await
    }

    pub async fn connect(&self, source: &str) -> Result<Connection, AttemptError> {
        let (sender, connection) =
            http1::handshake(TokioIo::new(timeout(self.patience, self.tls(source)).await??)).await?;
        Ok(Connection(sender, AbortOnDropHandle::new(tokio::spawn(connection))))
    }

    pub async fn join(&self, source: &str, request: &Value) -> Result<Value, AttemptError> {
        self.connect(source).await?.post("/v1/join", "", request).await
    }
}

impl Connection {
    /// Sends a request and returns the streaming response. It is a GET if the body is empty, and otherwise a POST. The
    /// token is a bearer token, unless it starts with a scheme.
    pub async fn open(&mut self, path: &str, token: &str, body: String) -> Result<Response<Body>, AttemptError> {
        self.send(Request::builder().method(if body.is_empty() { "GET" } else { "POST" }).uri(path), token, body).await
    }

    pub async fn send(
        &mut self,
        mut request: Builder,
        token: &str,
        body: String,
    ) -> Result<Response<Body>, AttemptError> {
        if !token.is_empty() {
            let scheme = if token.contains(' ') { "" } else { "Bearer " };
            request = request.header("authorization", format!("{scheme}{token}"));
        }
        self.0.ready().await?;
        let request = request.header("host", "test").header("content-type", "application/json").body(body)?;
        Ok(self.0.send_request(request).await?.map(Body::new))
    }

    /// Posts JSON. A reply with a challenge counts as an answer, like a success.
    pub async fn post(&mut self, path: &str, token: &str, body: &impl ToString) -> Result<Value, AttemptError> {
        let (head, body) =
            timeout(Duration::from_secs(25), self.open(path, token, body.to_string())).await??.into_parts();
        let body: Value = serde_json::from_slice(&axum::body::to_bytes(body, usize::MAX).await?).unwrap_or_default();
        let wait = head.headers.get("retry-after").map_or(0, |value| value.to_str().unwrap().parse().unwrap());
        let why = || body["reason"].as_str().map_or_else(|| format!("{}: {body}", head.status), str::to_owned);
        match head.status.as_u16() {
            200..300 => Ok(body),
            _ if body["challenge"].is_object() => Ok(body),
            400 | 403 | 404 | 405 | 413 => Err(AttemptError::Final(why())),
            _ => Err(AttemptError::Retry(why(), Duration::from_secs(wait))),
        }
    }
}

pub struct Storm {
    /// How many nodes may be trying at once.
    pub at_once: usize,
    /// The time between one node's start and the next's.
    pub spacing: Duration,
    pub done: AtomicUsize,
    /// Why each attempt failed that was followed by another.
    pub retries: std::sync::Mutex<Vec<String>>,
}

impl Storm {
    pub fn new(at_once: usize, spacing: Duration) -> Self {
        Self { at_once, spacing, done: AtomicUsize::new(0), retries: Default::default() }
    }

    pub fn done(&self) -> usize {
        self.done.load(Ordering::Relaxed)
    }

    /// Returns each member's reply or final refusal, and when that came. `attempt` also gets the number of earlier
    /// tries.
    pub fn run(
        &self,
        fleet: &[Member],
        attempt: impl AsyncFn(&Member, usize) -> Result<Value, AttemptError>,
    ) -> Vec<(Result<Value, String>, Duration)> {
        let start = Instant::now();
        let boot = async |(index, member): (usize, &Member)| {
            tokio::time::sleep_until((start + self.spacing * index as u32).into()).await;
            let pauses = ExponentialBuilder::new()
                .with_min_delay(Duration::from_millis(500))
                .with_max_delay(Duration::from_secs(15));
            let mut pauses =
                pauses.without_max_times().with_jitter().with_jitter_seed(index as u64).build().enumerate();
            let outcome = loop {
                let (tries, pause) = pauses.next().unwrap();
                match attempt(member, tries).await {
                    Ok(reply) => break Ok(reply),
                    Err(AttemptError::Retry(why, at_least)) if start.elapsed() < Duration::from_mins(5) => {
                        self.retries.lock().unwrap().push(why);
                        tokio::time::sleep(at_least + pause).await;
                    }
                    Err(AttemptError::Retry(why, _) | AttemptError::Final(why)) => break Err(why),
                }
            };
            self.done.fetch_add(1, Ordering::Relaxed);
            (index, (outcome, start.elapsed()))
        };
        let all = futures::stream::iter(fleet.iter().enumerate()).map(boot).buffer_unordered(self.at_once);
        // Turn off tokio's cooperative budget, or each wake-up of a few nodes would poll all of the thousands that are
        // ready.
        let mut outcomes: Vec<_> = RUNTIME.block_on(tokio::task::unconstrained(all.collect()));
        outcomes.sort_by_key(|(index, _)| *index);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }
}
