//! Checks the connection's client certificate against the device CAs.

use std::sync::Arc;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use x509_parser::objects::{oid_registry, oid2abbrev};
use x509_parser::prelude::{AttributeTypeAndValue, GeneralName, X509Certificate, X509Name};

use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::authorizers::setup::{Additions, DeviceCaFlag, Setup};
use crate::machine::{Evidence, FactSchema, Facts, HostName, Key, Verifier};
use crate::pki::{self, ClientTrust, sha256_hex};
use crate::settings::ConfigPath;
use crate::wire::{Reason, Refusal};

const NAMED_ATTRIBUTES: [&str; 8] = ["CN", "O", "OU", "C", "L", "ST", "DC", "serialNumber"];

/// Where the image, or whoever sets the machine up, must have put its own certificate and key.
const CERT_FILE: &str = "/etc/node-authorizer/device.crt";
const KEY_FILE: &str = "/etc/node-authorizer/device.key";

pub const SETUP: Setup = Setup {
    device_ca: DeviceCaFlag::Required,
    additions: |_| Additions {
        node_join_flags: Some(format!("--tls-cert {CERT_FILE} --tls-key {KEY_FILE}")),
        note: Some(format!("Each machine needs its own certificate and key, as {CERT_FILE} and {KEY_FILE}.")),
        ..Additions::default()
    },
    ..Setup::PLAIN
};

pub fn schema() -> FactSchema {
    FactSchema {
        family: "x509",
        keys: vec![
            Key::new(
                "issuer",
                is_distinguished_name,
                "\"CN=Devices,O=Acme\", as `openssl x509 -nameopt RFC2253` prints it",
            ),
            Key::new(
                "subject",
                is_distinguished_name,
                "\"CN=metal-1,O=Acme\", as `openssl x509 -nameopt RFC2253` prints it",
            ),
            Key::new("commonName", |value| !value.is_empty(), "metal-1"),
            Key { is_list: true, ..Key::new("organization", |value| !value.is_empty(), "Acme") },
            Key { is_list: true, ..Key::new("organizationalUnit", |value| !value.is_empty(), "workers") },
        ],
        namings: &["commonName", "dnsName", "lowercaseCommonName"],
        ..FactSchema::default()
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    ca_file: ConfigPath,
}

struct DeviceCas {
    /// Each CA is checked separately, so that we know which one vouched for a machine.
    cas: Vec<DeviceCa>,
    /// The cluster's CAs and those for mutual TLS.
    others: Option<ClientTrust>,
    warnings: Vec<String>,
}

struct DeviceCa {
    name: String,
    key_sha256: String,
    trust: ClientTrust,
    expires_at: Timestamp,
}

impl AuthorizerSettings for Settings {
    fn build(&self, context: &BuildContext<'_>) -> anyhow::Result<AuthorizerParts> {
        Ok(AuthorizerParts { verifier: Arc::new(read_device_cas(self, context)?), inventory: None })
    }
}

fn read_device_cas(settings: &Settings, context: &BuildContext<'_>) -> anyhow::Result<DeviceCas> {
    let mut warnings = Vec::new();
    let all = pki::read_certificates(&settings.ca_file.at(context.folder))?;
    let mut cas = Vec::new();
    for der in &all {
        let ca = pki::parse(der)?;
        let name = distinguished_name(ca.subject());
        ensure!(ca.is_ca(), "caFile: \"{name}\" is not a CA");
        let overlaps = |other: X509Certificate<'_>| {
            pki::is_for_key(&other, ca.public_key().raw)
                || pki::may_have_signed(&ca, &other)
                || pki::may_have_signed(&other, &ca)
        };
        ensure!(
            !context.other_cas.iter().any(|other| pki::parse(other).is_ok_and(overlaps)),
            "caFile: \"{name}\" is, has signed or was signed by a CA in cluster.caFile or tls.clientCaFile, so one's \
             certificates would pass for the other's; use a CA that is for devices alone"
        );
        // Refuse a CA whose parent is also listed, or a machine's identity would depend on how much of its chain it
        // sent.
        let is_above =
            |other: X509Certificate<'_>| other.subject() != ca.subject() && pki::may_have_signed(&other, &ca);
        ensure!(
            !all.iter().any(|other| pki::parse(other).is_ok_and(is_above)),
            "caFile: it has \"{name}\" and also the CA above it; keep one, and have machines send any CAs in between"
        );
        warnings.extend(
            pki::key_problem(&ca).map(|problem| format!("caFile: no machine can join by one CA, because {problem}")),
        );
        cas.push(DeviceCa {
            name,
            key_sha256: sha256_hex(ca.public_key().raw),
            trust: ClientTrust::new(std::slice::from_ref(der))?,
            expires_at: pki::validity(&ca).1,
        });
    }
    let others = (!context.other_cas.is_empty()).then(|| ClientTrust::new(context.other_cas)).transpose()?;
    Ok(DeviceCas { cas, others, warnings })
}

#[async_trait]
impl Verifier for DeviceCas {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let leaf =
            evidence.certificates.first().ok_or_else(|| invalid("none was sent; give --tls-cert and --tls-key"))?;
        let now = Timestamp::now();
        let mut errors = Vec::new();
        // Check this for each request too, because start-up cannot see a link through an intermediate CA that is in
        // neither file.
        if self.others.as_ref().is_some_and(|others| others.verify(&evidence.certificates, now).is_ok()) {
            return Err(invalid("it is from the cluster's CA or that for mutual TLS"));
        }
        for DeviceCa { name: ca, key_sha256, trust, expires_at } in &self.cas {
            match trust.verify(&evidence.certificates, now) {
                // webpki does not look at the dates of a CA that it is given to trust.
                Ok(()) if *expires_at < now => {
                    errors.insert(0, format!("cannot be used, because the CA expired at {expires_at}"))
                }
                Ok(()) => {
                    let facts = facts(ca, leaf).map_err(|error| invalid(&format!("{error:#}")))?;
                    return Ok(Facts { trust_anchor: Some(key_sha256.clone()), ..facts });
                }
                Err(error) if error.is_not_valid_yet => {
                    return Err(Refusal::clock_skew("The certificate is not valid yet", now));
                }
                // With several CAs, all but one say that they did not issue it, so any other reason comes first.
                Err(error) if error.is_from_another_ca => errors.push(error.why),
                Err(error) => errors.insert(0, error.why),
            }
        }
        let why = errors.first().map_or("", String::as_str);
        Err(invalid(&format!("it {why}")).because(format_args!("the certificate {}", errors.join("; "))))
    }

    /// A machine on record is admitted only while the CA that vouched for it is still in `caFile`.
    fn check_still_trusted(&self, proven: &mut Facts) -> Result<(), Refusal> {
        // An older record has only the CA's name, in the machine's ID.
        let has_vouched = |ca: &DeviceCa| {
            proven.id.starts_with(&id_prefix(&ca.name)) && proven.trust_anchor.iter().all(|key| *key == ca.key_sha256)
        };
        if !self.cas.iter().any(has_vouched) {
            return Err(invalid("the CA that vouched for it is no longer in authorizers.x509.caFile"));
        }
        Ok(())
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn reads_client_certificate(&self) -> bool {
        true
    }
}

/// Reads the facts from a device certificate. The ID is made of the CA and the subject, so a machine keeps it when its
/// certificate is renewed.
fn facts(ca: &str, der: &[u8]) -> anyhow::Result<Facts> {
    let leaf = pki::parse(der)?;
    let subject = distinguished_name(leaf.subject());
    let common_name = pki::common_name(leaf.subject());
    ensure!(
        !subject.is_empty(),
        "its subject is empty. A machine is known by its subject, so issue it with a common name"
    );
    let sans = leaf
        .subject_alternative_name()
        .ok()
        .context("its subjectAltName cannot be read")?
        .map(|extension| extension.value.general_names.as_slice())
        .unwrap_or_default();
    let first_dns_name = sans.iter().find(|name| matches!(name, GeneralName::DNSName(_))).and_then(pki::host_of);
    let mut facts = Facts { id: id_prefix(ca) + &subject, ..Facts::default() };
    facts.names.extend(common_name.map(|name| ("commonName".to_owned(), name.to_owned())));
    facts.names.extend(first_dns_name.map(|name| ("dnsName".to_owned(), name.to_ascii_lowercase())));
    facts.names.extend(common_name.map(|name| ("lowercaseCommonName".to_owned(), name.to_ascii_lowercase())));
    facts.serving_names = sans.iter().filter_map(HostName::of).collect();
    facts.set("issuer", [distinguished_name(leaf.issuer())]);
    facts.set("subject", [subject]);
    facts.set("commonName", common_name);
    facts.set("organization", leaf.subject().iter_organization().filter_map(|value| value.as_str().ok()));
    facts.set("organizationalUnit", leaf.subject().iter_organizational_unit().filter_map(|value| value.as_str().ok()));
    Ok(facts)
}

fn id_prefix(ca: &str) -> String {
    format!("x509:{:.32}:", sha256_hex(ca.as_bytes()))
}

/// Formats a name as RFC 4514 does. x509-parser's own format does not escape, so two names could look the same.
fn distinguished_name(name: &X509Name<'_>) -> String {
    fn backwards(items: impl Iterator<Item = String>, separator: &str) -> String {
        items.collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().join(separator)
    }
    backwards(name.iter().map(|part| backwards(part.iter().map(attribute), "+")), ",")
}

fn attribute(attribute: &AttributeTypeAndValue<'_>) -> String {
    let key = match oid2abbrev(attribute.attr_type(), oid_registry()) {
        Ok(known) if NAMED_ATTRIBUTES.contains(&known) => known.to_owned(),
        // Use the numeric OID for the rest. The library's names for them could change, and a machine's ID with them.
        _ => attribute.attr_type().to_id_string(),
    };
    let Ok(text) = attribute.as_str() else { return format!("{key}=#{}", hex::encode(attribute.as_slice())) };
    let escape = |(at, c): (usize, char)| match c {
        '\\' | ',' | '+' | '"' | '<' | '>' | ';' => format!("\\{c}"),
        '#' | ' ' if at == 0 => format!("\\{c}"),
        ' ' if at + 1 == text.len() => "\\ ".to_owned(),
        c if c.is_ascii_control() => format!("\\{:02X}", u32::from(c)),
        c => c.to_string(),
    };
    format!("{key}={}", text.char_indices().map(escape).collect::<String>())
}

fn is_distinguished_name(text: &str) -> bool {
    let is_key =
        |key: &str| NAMED_ATTRIBUTES.contains(&key) || key.split('.').all(|number| number.parse::<u64>().is_ok());
    let unescaped = text.replace("\\\\", "").replace("\\,", "").replace("\\+", "");
    unescaped.split([',', '+']).all(|attribute| attribute.split_once('=').is_some_and(|(key, _)| is_key(key)))
}

fn invalid(why: &str) -> Refusal {
    Refusal::new(Reason::InvalidProof, format!("The proof is the machine's TLS client certificate, and {why}."))
}
