//! Makes HTTP calls: with curl, unless they only poll for a state.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use super::pki::Pair;
use super::process::command;
use super::{Run, Value, read};

pub struct Call {
    curl: Command,
    body: Vec<u8>,
}

#[derive(Debug)]
pub struct Reply {
    /// 0 if there was no reply.
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Call {
    pub fn get(url: &str, ca: &Path) -> Self {
        let mut curl = command("curl");
        curl.words("--silent --show-error --include --globoff --max-time 60 --header Expect: --cacert")
            .arg(ca)
            .arg(url);
        Self { curl, body: Vec::new() }
    }

    pub fn post(self, body: impl AsRef<[u8]>) -> Self {
        Self { body: body.as_ref().to_vec(), ..self.args(["--data-binary", "@-"]) }
    }

    pub fn json(self, body: &Value) -> Self {
        self.header("Content-Type: application/json").post(body.to_string())
    }

    pub fn header(self, line: &str) -> Self {
        self.args(["--header", line])
    }

    /// Sets the source address.
    pub fn from(self, address: &str) -> Self {
        self.args(["--interface", address])
    }

    pub fn identity(self, pair: &Pair) -> Self {
        self.args(["--cert", pair.cert.to_str().unwrap(), "--key", pair.key.to_str().unwrap()])
    }

    pub fn args<const N: usize>(mut self, arguments: [&str; N]) -> Self {
        self.curl.args(arguments);
        self
    }

    pub fn send(mut self) -> Reply {
        let output = self.curl.feed(&self.body);
        match output.stdout.split_once("\r\n\r\n") {
            Some((head, body)) => {
                Reply { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.into(), body: body.into() }
            }
            None => Reply { status: 0, head: String::new(), body: output.stderr },
        }
    }
}

/// A client in this process. Starting curl takes 25 ms of a core, which is too much for every round of a wait.
pub struct Poller(ureq::Agent);

impl Poller {
    pub fn new(ca: &Path, identity: Option<&Pair>) -> Self {
        let certificates = |path: &Path| -> Vec<_> {
            let blocks = pem::parse_many(read(path)).unwrap();
            blocks
                .iter()
                .filter(|block| block.tag() == "CERTIFICATE")
                .map(|block| Certificate::from_der(block.contents()).to_owned())
                .collect()
        };
        let identity = identity.map(|pair| {
            let key = PrivateKey::from_pem(read(&pair.key).as_bytes()).unwrap();
            ClientCert::new_with_certs(&certificates(&pair.cert), key)
        });
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .root_certs(RootCerts::new_with_certs(&certificates(ca)))
            .client_cert(identity);
        // No connection is kept, since tests restart the servers.
        let config = ureq::Agent::config_builder().proxy(None).max_idle_connections(0).http_status_as_error(false);
        Self(config.timeout_global(Some(Duration::from_secs(60))).tls_config(tls.build()).build().into())
    }

    /// The reply has no head.
    pub fn get(&self, url: &str) -> Reply {
        let reply = self.0.get(url).call().and_then(|mut response| {
            let body = response.body_mut().with_config().read_to_string()?;
            Ok((response.status().as_u16(), body))
        });
        let (status, body) = reply.unwrap_or_else(|error| (0, error.to_string()));
        Reply { status, head: String::new(), body }
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .filter_map(|line| line.split_once(':'))
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.trim())
    }

    #[track_caller]
    pub fn value(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!(matches!(self.status, 200 | 201), "{self:?}");
        self.value()
    }

    /// Asserts a well-formed problem, such as `"403 invalid-proof"`, and returns it.
    #[track_caller]
    pub fn problem(&self, expected: &str) -> Value {
        let problem = self.value();
        assert_eq!(format!("{} {}", self.status, problem["reason"].as_str().unwrap_or("")), expected, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        assert_eq!(problem["status"], self.status);
        assert_eq!(problem["requestId"].as_str(), self.header("request-id"));
        let is_retry = matches!(self.status, 408 | 409 | 429 | 503) && problem["reason"] != "already-registered";
        assert_eq!(self.header("retry-after").is_some(), is_retry, "{self:?}");
        problem
    }
}
