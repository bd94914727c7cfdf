//! Reads the kubelet's certificates, and checks that they are usable, which is more than that their files exist.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use serde_json::Value;

use super::files::{CLIENT_PAIR, Layout, OWN_SUFFIX, SERVING_LINKS, SERVING_PAIR, SERVING_TARGET, followed, under};
use crate::pki::{self, Certificate, ClientTrust};
use crate::wire::Secret;

/// Renewal is due when a sixteenth of the lifetime is left. A kubelet rotates at 70 to 90%, so by then it has failed
/// to.
const RENEWAL_DIVISOR: i32 = 16;

/// A certificate that the kubelet can start on until it expires.
#[derive(Clone)]
pub struct InstalledCertificate {
    pub node: String,
    /// The certificate and its key, which belong together.
    pub pair: Secret,
    pub renew_at: Timestamp,
    pub expires_at: Timestamp,
    /// As the kubeconfig has them. The CAs are empty if it names none.
    pub kubeconfig: Value,
    pub api_server: String,
    pub cluster_cas: Vec<Certificate>,
}

#[derive(Default)]
pub struct ServingFiles {
    /// When to renew our own pair. `None` means that there is none, or that the kubelet has taken over its rotation.
    pub renew_at: Option<Timestamp>,
    /// Whether our own pair is there, and one of the links to it is not.
    pub lacks_link: bool,
    /// The links that we made, unless they lead to the kubelet's own pair. An admin may have put others in their place.
    pub own_links: Vec<&'static str>,
}

impl InstalledCertificate {
    /// `None` means that the kubelet could not start on what is there.
    pub fn read(root: &Path, layout: Layout, kubeconfig: &str) -> Option<Self> {
        let kubeconfig: Value = serde_saphyr::from_str(kubeconfig).ok()?;
        let cluster = kubeconfig.pointer("/clusters/0/cluster")?;
        let user = kubeconfig.pointer("/users/0/user")?;
        // A kubeconfig gives each part as a file, or in base64 under the same name with `-data`.
        let part = |block: &Value, name: &str| {
            let field = |name: &str| block.get(name)?.as_str().filter(|text| !text.is_empty());
            let bytes = match field(&format!("{name}-data")) {
                Some(data) => BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).ok(),
                None => {
                    let path = field(name)?;
                    let beside = under(root, layout.kubeconfig()).with_file_name(path);
                    fs::read(beside).or_else(|_| fs::read(followed(root, path))).ok()
                }
            };
            Some(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
        };
        // A node that joined some other way may have its pair in the kubeconfig itself.
        let pair = fs::read_to_string(followed(root, CLIENT_PAIR))
            .ok()
            .or_else(|| Some(part(user, "client-certificate")? + "\n" + &part(user, "client-key")?))?;
        let (node, renew_at, expires_at) = parse_pair(&pair)?;
        let api_server = cluster.get("server")?.as_str()?.to_owned();
        let cluster_cas = part(cluster, "certificate-authority").map_or(Ok(Vec::new()), pki::certificates).ok()?;
        Some(Self { node, pair: pair.into(), renew_at, expires_at, kubeconfig, api_server, cluster_cas })
    }

    pub fn is_issued_by(&self, cas: &[Certificate]) -> bool {
        let chain = pki::certificates(self.pair.expose()).unwrap_or_default();
        ClientTrust::new(cas).is_ok_and(|trust| trust.verify(&chain, self.expires_at).is_ok())
    }
}

impl ServingFiles {
    pub fn read(root: &Path) -> Self {
        let target = |link: &str| fs::read_link(under(root, link)).unwrap_or_default().display().to_string();
        let (is_own, pair) =
            (target(SERVING_PAIR).ends_with(OWN_SUFFIX), fs::read_to_string(followed(root, SERVING_PAIR)));
        let mut own_links = Vec::from_iter(is_own.then_some(SERVING_PAIR));
        own_links
            .extend(SERVING_LINKS.iter().filter(|link| (is_own || pair.is_err()) && target(link) == SERVING_TARGET));
        let lacks_link = is_own && pair.is_ok() && SERVING_LINKS.iter().any(|link| !under(root, link).exists());
        // A pair that is lost or damaged is due at once.
        let renew_at = pair.ok().and_then(|pair| parse_pair(&pair)).map_or(Timestamp::MIN, |(_, renew_at, _)| renew_at);
        Self { renew_at: (!own_links.is_empty()).then_some(renew_at), lacks_link, own_links }
    }
}

/// Returns the node of a certificate and its key, when they are due for renewal, and when they expire.
fn parse_pair(pair: &str) -> Option<(String, Timestamp, Timestamp)> {
    let identity =
        CertifiedKey::from_der(pki::certificates(pair).ok()?, pki::private_key(pair).ok()?, &pki::provider()).ok()?;
    let leaf = pki::parse(identity.cert.first()?).ok()?;
    let (from, expires_at) = pki::validity(&leaf);
    let renew_at = expires_at.checked_sub(expires_at.duration_since(from) / RENEWAL_DIVISOR).ok()?;
    Some((pki::node_as_authenticated(leaf.subject())?.to_owned(), renew_at, expires_at))
}
