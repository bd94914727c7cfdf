//! Checks whether the credentials on disk are usable, which is more than whether their files exist.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use serde_json::Value;

use super::files::{NodeFiles, under};
use crate::pki::{self, Certificate, ClientTrust};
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
    /// As the kubeconfig has them. The CAs are empty if it names none.
    pub api_server: String,
    pub cluster_cas: Vec<Certificate>,
}

impl InstalledCertificate {
    pub fn is_issued_by(&self, cas: &[Certificate]) -> bool {
        let chain = pki::certificates(self.pair.expose()).unwrap_or_default();
        ClientTrust::new(cas).is_ok_and(|trust| trust.verify(&chain, self.expires_at).is_ok())
    }
}

/// `None` means that the kubelet could not start on what is there.
pub fn inspect(files: &NodeFiles, now: Timestamp) -> Option<InstalledCertificate> {
    let kubeconfig: Value = serde_saphyr::from_str(&fs::read_to_string(files.kubeconfig()).ok()?).ok()?;
    let cluster = kubeconfig.pointer("/clusters/0/cluster")?;
    let user = kubeconfig.pointer("/users/0/user")?;
    // A kubeconfig gives each part as a file, or in base64 under the same name with `-data`.
    let part = |block: &Value, name: &str| {
        let field = |name: &str| block.get(name)?.as_str().filter(|text| !text.is_empty());
        let bytes = match field(&format!("{name}-data")) {
            Some(data) => BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).ok(),
            None => {
                let path = field(name)?;
                fs::read(files.kubeconfig().with_file_name(path)).or_else(|_| fs::read(under(files.root(), path))).ok()
            }
        };
        Some(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
    };
    // A node that joined some other way may have its pair in the kubeconfig itself.
    let pair = fs::read_to_string(files.client_pair())
        .ok()
        .or_else(|| Some(part(user, "client-certificate")? + "\n" + &part(user, "client-key")?));
    let client = read(pair?, now)?;
    let serving = files.own_serving_pair().map(|path| read(fs::read_to_string(path).ok()?, now));
    let has_lost_serving_pair = !files.own_serving_links().is_empty() && !files.serving_pair().exists();
    Some(InstalledCertificate {
        is_due: client.is_due
            || has_lost_serving_pair
            || serving.is_some_and(|serving| serving.is_none_or(|serving| serving.is_due)),
        api_server: cluster.get("server")?.as_str()?.to_owned(),
        cluster_cas: part(cluster, "certificate-authority")
            .map(pki::certificates)
            .transpose()
            .ok()?
            .unwrap_or_default(),
        ..client
    })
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
        api_server: String::new(),
        cluster_cas: Vec::new(),
    })
}
