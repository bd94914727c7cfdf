//! The blocks of the config file that are about the port.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::limits::BackEndLimits;
use crate::machine::HostName;
use crate::settings::{ConfigPath, GoDuration, List, ensure_at};
use crate::text::quoted;

/// The `tls` block of the config file.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Tls")]
pub struct TlsSettings {
    pub cert_file: Option<ConfigPath>,
    pub key_file: Option<ConfigPath>,
    /// The signer issues a certificate for these names, in place of the two files.
    #[serde(default, deserialize_with = "crate::settings::with_commas")]
    #[schemars(with = "List<String>")]
    pub names: List<HostName>,
    pub certificate_ttl: Option<GoDuration>,
    // An empty value for either of these is an error, because it would silently turn mutual TLS off.
    #[serde(default, deserialize_with = "crate::settings::given")]
    pub client_ca_file: Option<ConfigPath>,
    #[serde(default, deserialize_with = "crate::settings::given")]
    pub client_common_name: Option<List<String>>,
}

/// A certificate and its key, for a port that does not show the server's own.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CertificateFiles {
    pub cert_file: ConfigPath,
    pub key_file: ConfigPath,
}

/// The `limits` block of the config file.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    pub max_connections: NonZeroU16,
    /// How long a client may take for each of the handshake, the headers and the body.
    pub read_timeout: GoDuration,
    /// How long one join may take, from its last byte to its answer.
    pub join_timeout: GoDuration,
}

impl Default for Limits {
    fn default() -> Self {
        let [read_timeout, join_timeout] = [10, 20].map(|seconds| GoDuration(Duration::from_secs(seconds)));
        Self { max_connections: NonZeroU16::MIN.saturating_add(255), read_timeout, join_timeout }
    }
}

impl Limits {
    /// A back end that has fallen behind keeps an eighth of the slots. Its calls end before the join's own time does, so
    /// that the caller hears which service is at fault.
    pub fn for_back_ends(&self) -> BackEndLimits {
        let share = usize::from(self.max_connections.get() / 8).max(2);
        BackEndLimits { share, timeout: self.join_timeout.0 / 10 * 9 }
    }
}

impl TlsSettings {
    /// Whether it names no certificate, so that the server makes one of its own.
    pub fn is_self_signed(&self) -> bool {
        self.cert_file.is_none() && self.key_file.is_none() && self.names.is_empty()
    }

    /// `has_ca_key` says whether the signer can issue the server's certificate.
    /// A server that admits no join needs none that anyone trusts.
    pub fn check(&self, has_ca_key: bool, admits_joins: bool) -> Result<()> {
        if self.is_self_signed() && !admits_joins {
            return Ok(());
        }
        let files = [&self.cert_file, &self.key_file];
        let by_files =
            files.iter().all(|file| file.is_some()) && self.names.is_empty() && self.certificate_ttl.is_none();
        let by_signer = files.iter().all(|file| file.is_none()) && !self.names.is_empty();
        ensure!(by_files || by_signer, "give certFile and keyFile, or else names (and, if you like, certificateTtl)");
        ensure_at!(
            by_files || has_ca_key,
            "names",
            "this needs the signer `local` or `awsKms`; otherwise give certFile and keyFile"
        );
        ensure_at!(
            self.certificate_ttl.is_none_or(|ttl| ttl.0 >= Duration::from_secs(10)),
            "certificateTtl",
            "the least is 10s"
        );
        if let Some(names) = &self.client_common_name {
            ensure_at!(self.client_ca_file.is_some(), "clientCommonName", "it needs tls.clientCaFile");
            ensure_at!(!names.is_empty(), "clientCommonName", "the list is empty");
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub SocketAddr);

impl TryFrom<String> for Listen {
    type Error = String;

    /// `:10443` means every address, as it does in Go.
    fn try_from(text: String) -> Result<Self, String> {
        let address = if text.starts_with(':') { format!("[::]{text}").parse() } else { text.parse() };
        address.map(Self).map_err(|_| format!("{} is not an address and port, such as \"[::]:10443\"", quoted(&text)))
    }
}
