//! Which CAs may vouch for the server, found in any of kubeadm's three ways.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::pki::sha256_hex;
use crate::pki::{self, Certificate};
use crate::system::files;
use crate::text::odd_space;

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
pub struct Discovery {
    /// The CA that the server's certificate must chain to
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// In place of --ca-file: the hash of the CA's public key, as kubeadm prints it; repeat it to allow several
    #[arg(long = "ca-cert-hash", value_name = "sha256:HEX")]
    pins: Vec<Pin>,

    /// In place of --ca-file: a kubeconfig whose cluster has that CA
    #[arg(long, value_name = "FILE")]
    discovery_file: Option<PathBuf>,
}

impl Discovery {
    /// The CAs that can be read from local files, without calling a server.
    pub fn local_roots(&self) -> Result<Vec<Certificate>> {
        match (&self.ca_file, &self.discovery_file) {
            (Some(path), _) => pki::read_certificates(path).context("--ca-file"),
            (_, Some(path)) => from_kubeconfig(path).with_context(|| format!("--discovery-file {}", path.display())),
            _ => Ok(Vec::new()),
        }
    }

    /// A hash of the CAs and pins that the flags give, which changes when the admin changes them.
    pub fn digest(&self) -> Result<String> {
        let pins: String = self.pins.iter().map(|pin| pin.0.as_str()).collect();
        Ok(sha256_hex((pki::to_pem(&self.local_roots()?) + &pins).as_bytes()))
    }

    /// If the cluster's CA is also the server's, returns its bundle as a file to keep, so that the node follows a later
    /// rotation. Otherwise the cluster's CA is never trusted to vouch for the server.
    pub fn learn(&self, bundle: &str, trusted: &[Certificate]) -> Result<Option<String>> {
        let cas = pki::certificates(bundle)?;
        let text = format!("Learnt from {}\n{}", self.digest()?, pki::to_pem(&cas));
        Ok(cas.iter().any(|ca| trusted.contains(ca)).then_some(text))
    }

    /// The CAs in the text that [`Self::learn`] gave. There are none if the flags' CAs have changed since.
    pub fn learnt_roots(&self, text: Option<&str>) -> Result<Vec<Certificate>> {
        let bundle = text.unwrap_or_default().strip_prefix(&format!("Learnt from {}\n", self.digest()?));
        Ok(bundle.and_then(|bundle| pki::certificates(bundle).ok()).unwrap_or_default())
    }

    /// The file that the CAs are read from, unless they are known by their hashes.
    pub fn file(&self) -> Option<&Path> {
        self.ca_file.as_deref().or(self.discovery_file.as_deref())
    }

    /// The flag that was given, for messages.
    pub fn flag(&self) -> String {
        match (&self.ca_file, &self.discovery_file) {
            (Some(path), _) => format!("--ca-file {}", path.display()),
            (_, Some(path)) => format!("--discovery-file {}", path.display()),
            _ => "--ca-cert-hash".to_owned(),
        }
    }

    pub fn has_pins(&self) -> bool {
        !self.pins.is_empty()
    }

    /// Returns the CAs of an unverified bundle that match a pin. The rest could be anyone's.
    pub fn pinned(&self, bundle: &str) -> Vec<Certificate> {
        let is_pinned = |der: &Certificate| {
            pki::parse(der).is_ok_and(|ca| self.pins.contains(&Pin(sha256_hex(ca.public_key().raw))))
        };
        pki::certificates(bundle).unwrap_or_default().into_iter().filter(is_pinned).collect()
    }
}

/// The SHA-256 of a SubjectPublicKeyInfo, in lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Pin(String);

impl FromStr for Pin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.strip_prefix("sha256:").filter(|digits| digits.len() == 64 && hex::decode(digits).is_ok());
        digits.map(|digits| Self(digits.to_ascii_lowercase())).ok_or("it must be sha256: and 64 hexadecimal digits")
    }
}

/// The CA of the current context's cluster, or of the only cluster.
fn from_kubeconfig(path: &Path) -> Result<Vec<Certificate>> {
    let text = files::read_text(path)?;
    let advice = |otherwise: &str| odd_space(&text).unwrap_or_else(|| otherwise.to_owned());
    // Drop the parser's error, because it could quote a credential. As for kubectl, only the first document counts.
    let documents: Vec<Value> = serde_saphyr::from_multiple(&text).ok().with_context(|| advice("it is not YAML"))?;
    let config = documents.into_iter().find(|document| !document.is_null()).unwrap_or_default();
    let list = |key: &str| config.get(key).and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default();
    let named =
        |key: &str, name: Option<&Value>| list(key).iter().find(|entry| name.is_some() && entry.get("name") == name);
    let current = named("contexts", config.get("current-context"))
        .and_then(|entry| named("clusters", entry.pointer("/context/cluster")));
    let cluster = match (current, list("clusters")) {
        (Some(cluster), _) | (None, [cluster]) => cluster,
        _ => bail!(advice("it must be a kubeconfig with one cluster, or with a current context")),
    };
    let field = |name: &str| cluster.get("cluster")?.get(name)?.as_str().filter(|text| !text.is_empty());
    match (field("certificate-authority-data"), field("certificate-authority")) {
        (Some(data), _) => {
            let pem =
                BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).context("its CA is not base64")?;
            pki::certificates(pem)
        }
        (None, Some(file)) => pki::read_certificates(&path.parent().unwrap_or(path).join(file)),
        (None, None) => bail!(advice("its cluster has no certificate-authority")),
    }
}
