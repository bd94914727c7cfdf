//! Checks whether the credentials on disk are usable, which is more than whether their files exist.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use serde_json::Value;

use super::files::NodeFiles;
use crate::pki;
use crate::wire::Secret;

/// Renewal is due when a sixteenth of the lifetime is left. A kubelet rotates at 70 to 90%, so by then it has failed
/// to.
const RENEWAL_DIVISOR: i32 = 16;

/// A certificate that the kubelet can start on.
pub struct InstalledCertificate {
    pub node: String,
    /// The certificate and its key, which belong together.
    pub pair: Secret,
    pub expires_at: Timestamp,
    /// Whether it, or a serving certificate that the kubelet does not rotate, needs renewing.
    pub is_due: bool,
}

pub fn inspect(files: &NodeFiles, now: Timestamp) -> Option<InstalledCertificate> {
    let kubeconfig: Value = serde_saphyr::from_str(&fs::read_to_string(files.kubeconfig()).ok()?).ok()?;
    kubeconfig.pointer("/clusters/0/cluster/server")?;
    // A node that joined some other way may have its pair in the kubeconfig itself.
    let part = |name: &str| {
        let field = |name: &str| kubeconfig.pointer("/users/0/user")?.get(name)?.as_str();
        match field(&format!("{name}-data")) {
            Some(data) => String::from_utf8(BASE64_STANDARD.decode(data).ok()?).ok(),
            None => fs::read_to_string(files.kubeconfig().with_file_name(field(name)?)).ok(),
        }
    };
    let pair = fs::read_to_string(files.client_pair())
        .ok()
        .or_else(|| Some(part("client-certificate")? + "\n" + &part("client-key")?));
    let mut client = read(pair?, now)?;
    let serving = files.own_serving_pair().map(|path| read(fs::read_to_string(path).ok()?, now));
    client.is_due |= serving.is_some_and(|serving| serving.is_none_or(|serving| serving.is_due));
    Some(client)
}

/// Parses a certificate and its key, unless they have expired. A certificate that is not valid yet is accepted, because
/// the clock is behind and asking again would not help.
fn read(pair: String, now: Timestamp) -> Option<InstalledCertificate> {
    let identity =
        CertifiedKey::from_der(pki::certificates(&pair).ok()?, pki::private_key(&pair).ok()?, &pki::provider()).ok()?;
    let leaf = pki::parse(identity.cert.first()?).ok()?;
    let (from, expires_at) = pki::validity(&leaf);
    let is_due = expires_at.duration_since(now) < expires_at.duration_since(from) / RENEWAL_DIVISOR;
    (now < expires_at).then_some(InstalledCertificate {
        node: pki::node_as_authenticated(leaf.subject())?.to_owned(),
        expires_at,
        is_due,
        pair: pair.into(),
    })
}
