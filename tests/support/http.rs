//! Makes HTTP calls with curl.

use std::path::Path;
use std::process::Command;

use super::pki::Pair;
use super::process::command;
use super::{Run, Value};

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
