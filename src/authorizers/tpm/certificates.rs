//! Finds which CA has certified an endorsement key.
//!
//! Chains are walked here and not by webpki, which refuses the critical extensions that TPM makers use.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use x509_parser::prelude::{GeneralName, X509Certificate};

use crate::pki::{self, Certificate};

/// tcg-kp-EKCertificate.
const ENDORSEMENT_USAGE: &str = "2.23.133.8.1";

/// tcg-at-tpmManufacturer. The TCG's EK Credential Profile has a maker put it in each certificate's subjectAltName.
const MANUFACTURER: &str = "2.23.133.2.1";

/// The names in the CAs of well-known makers and clouds, in lower case. The list only gives an early error. What
/// keeps any maker's CA from admitting machines is [`has_makers_profile`].
const MAKERS: [&str; 16] = [
    "advanced micro devices",
    "amazon web services",
    "atmel",
    "broadcom",
    "globalsign",
    "google llc",
    "infineon",
    "intel corporation",
    "microsoft corporation",
    "nationz",
    "nsing",
    "nuvoton",
    "qualcomm",
    "sealsq",
    "stmicroelectronics",
    "www.intel.com",
];

pub struct Authority {
    pub key_sha256: String,
    /// The common name of one of the operator's own CAs, or the organization of a maker's.
    pub name: String,
    pub is_own: bool,
    certificate: Certificate,
}

/// Why no CA vouches for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CertificateProblem {
    NoCertificate,
    Untrusted,
    WrongUsage,
    /// A CA of `caFile` has issued it in the form that makers use.
    MakersProfile,
    NotYetValid,
    Expired,
}

pub struct Authorities {
    all: Vec<Authority>,
    /// Whether the operator's own CAs may issue certificates in the form that makers use.
    allows_makers_profile: bool,
    pub warnings: Vec<String>,
}

impl Authority {
    fn new(der: &Certificate, ca: &X509Certificate<'_>, is_own: bool) -> Result<Self> {
        let subject = ca.subject();
        ensure!(ca.is_ca(), "\"{subject}\" is not a CA");
        let name = organization(ca).filter(|_| !is_own).or(pki::common_name(subject)).unwrap_or_default();
        ensure!(!name.is_empty(), "\"{subject}\" has no common name for a rule to match");
        let key_sha256 = pki::sha256_hex(ca.public_key().raw);
        Ok(Self { key_sha256, name: name.to_owned(), is_own, certificate: der.clone() })
    }
}

impl Authorities {
    pub fn new(own: &[Certificate], makers: &[Certificate], allows_makers_profile: bool) -> Result<Self> {
        let (mut all, mut warnings) = (Vec::new(), Vec::new());
        for der in own {
            let ca = pki::parse(der)?;
            let is_known = |name: &str| {
                let name = name.to_lowercase();
                MAKERS
                    .iter()
                    .filter_map(|maker| name.strip_prefix(maker))
                    .any(|rest| !rest.starts_with(char::is_alphabetic))
            };
            ensure!(
                !makers.contains(der) && !organization(&ca).or(pki::common_name(ca.subject())).is_some_and(is_known),
                "caFile: \"{}\" is a maker's CA, which would admit every TPM that it ever sold; put it in makerCaFile",
                ca.subject()
            );
            all.push(Authority::new(der, &ca, true).context("caFile")?);
            warnings
                .extend(pki::key_problem(&ca).map(|why| format!("caFile: no TPM can join by one CA, because {why}")));
        }
        // Makers' bundles are large and come from others, and they admit nothing. So one odd entry is left out.
        for der in makers {
            match Authority::new(der, &pki::parse(der)?, false) {
                Ok(authority) => all.push(authority),
                Err(why) => warnings.push(format!("makerCaFile: {why}, so it is left out")),
            }
        }
        Ok(Self { all, allows_makers_profile, warnings })
    }

    pub fn with_key(&self, key_sha256: &str) -> Option<&Authority> {
        self.all.iter().find(|authority| authority.key_sha256 == key_sha256)
    }

    pub fn own(&self) -> impl Iterator<Item = (&str, Timestamp)> {
        let own = self.all.iter().filter(|authority| authority.is_own);
        own.filter_map(|it| Some((it.name.as_str(), pki::validity(&pki::parse(&it.certificate).ok()?).1)))
    }

    /// The nearest trusted CA above `leaf`, or else why there is none. `sent` are CAs that came with it.
    pub fn above(
        &self,
        leaf: &X509Certificate<'_>,
        sent: &[X509Certificate<'_>],
        now: Timestamp,
    ) -> Result<&Authority, CertificateProblem> {
        let mut path = vec![leaf];
        while let Some(&child) = path.last().filter(|_| path.len() <= sent.len() + 1) {
            let issued = |ca: &X509Certificate<'_>| may_issue(ca, path.len() - 1) && pki::has_signed(ca, child);
            let mut trusted: Vec<_> = (self.all.iter())
                .filter_map(|authority| Some((authority, pki::parse(&authority.certificate).ok().filter(issued)?)))
                .collect();
            // A CA that was renewed can be there twice.
            trusted.sort_by_key(|(_, ca)| pki::validity(ca).1);
            if let Some((authority, ca)) = trusted.pop() {
                path.push(&ca);
                if authority.is_own && !self.allows_makers_profile && has_makers_profile(leaf) {
                    return Err(CertificateProblem::MakersProfile);
                }
                return if authority.is_own { check_own(&path, now) } else { Ok(()) }.map(|()| authority);
            }
            let Some(parent) = sent.iter().find(|ca| issued(ca)) else { break };
            path.push(parent);
        }
        Err(CertificateProblem::Untrusted)
    }
}

fn organization<'a>(ca: &'a X509Certificate<'_>) -> Option<&'a str> {
    ca.subject().iter_organization().find_map(|name| name.as_str().ok())
}

/// Whether a certificate describes a model of TPM, as makers' do, and not one of the operator's machines: it names a
/// manufacturer, or it has no subject. A maker has issued such a certificate for every TPM that it ever sold.
fn has_makers_profile(leaf: &X509Certificate<'_>) -> bool {
    let Ok(extension) = leaf.subject_alternative_name() else { return true };
    let names = extension.iter().flat_map(|it| &it.value.general_names).filter_map(|name| match name {
        GeneralName::DirectoryName(name) => Some(name),
        _ => None,
    });
    let mut attributes = names.chain([leaf.subject()]).flat_map(|name| name.iter_attributes());
    attributes.any(|it| it.attr_type().to_id_string() == MANUFACTURER) || leaf.subject().iter().next().is_none()
}

/// Whether a certificate may sign another, with this many CAs below it.
fn may_issue(ca: &X509Certificate<'_>, below: usize) -> bool {
    let constraints = ca.basic_constraints().ok().flatten().map(|extension| extension.value);
    let is_short_enough = |longest: u32| u32::try_from(below).is_ok_and(|below| below <= longest);
    constraints.is_some_and(|it| it.ca && it.path_len_constraint.is_none_or(is_short_enough))
        && ca.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
}

/// The checks for a chain that can admit a machine. A maker's chain is spared them: it only names the maker, its dates
/// often disagree, and its certificates cannot be renewed.
fn check_own(path: &[&X509Certificate<'_>], now: Timestamp) -> Result<(), CertificateProblem> {
    // Without this, a TLS certificate from the same CA would let its ordinary key pass for a TPM's.
    let usage = path.first().and_then(|leaf| leaf.extended_key_usage().ok().flatten());
    if !usage.is_some_and(|usage| usage.value.other.iter().any(|oid| oid.to_id_string() == ENDORSEMENT_USAGE)) {
        return Err(CertificateProblem::WrongUsage);
    }
    path.iter().map(|certificate| pki::validity(certificate)).try_for_each(|(from, until)| match now {
        _ if now < from => Err(CertificateProblem::NotYetValid),
        _ if until < now => Err(CertificateProblem::Expired),
        _ => Ok(()),
    })
}

#[cfg(test)]
mod tests {
    mod recorded {
        use super::super::*;

        fn path(name: &str) -> std::path::PathBuf {
            format!("{}/{name}", std::env::var("TPM_TEST_DATA").unwrap()).into()
        }

        fn all_cas() -> Vec<Certificate> {
            path("ca").read_dir().unwrap().flat_map(|it| pki::read_certificates(&it.unwrap().path()).unwrap()).collect()
        }

        #[test]
        #[ignore = "needs TPM_TEST_DATA: use tests/run"]
        fn each_makers_certificate_leads_to_its_root_and_to_no_other() {
            let cas = all_cas();
            let sent: Vec<_> = cas.iter().map(|der| pki::parse(der).unwrap()).collect();
            let is_root = |der: &Certificate| pki::parse(der).is_ok_and(|ca| ca.subject() == ca.issuer());
            let roots: Vec<_> = cas.iter().filter(|der| is_root(der)).cloned().collect();
            for (name, maker) in [
                ("infineon-rsa2048", "Infineon Technologies AG"),
                ("stmicro-rsa2048", "GlobalSign"),
                ("nuvoton-rsa2048-unsorted-set", "Nuvoton Technology Corporation"),
                ("intel-ptt-rsa2048", "Intel Corporation"),
                ("gce-vtpm-rsa2048", "Google LLC"),
                ("gce-vtpm-p256", "Google LLC"),
            ] {
                let der = std::fs::read(path(&format!("ek/{name}.der"))).unwrap();
                let leaf = pki::parse(&der).unwrap();
                let hashes = std::fs::read_to_string(path("ek-public-hashes.txt")).unwrap();
                assert!(hashes.contains(&format!("{}  {name}", pki::sha256_hex(leaf.public_key().raw))));
                let mut trusted = Authorities::new(&[], &roots, false).unwrap();
                assert_eq!(
                    trusted.above(&leaf, &sent, Timestamp::now()).map(|ca| ca.name.as_str()),
                    Ok(maker),
                    "{name}"
                );
                // Even if a maker is on no list, and its CAs are given as the operator's own.
                let mut as_own = Authorities::new(&[], &roots, false).unwrap();
                as_own.all.iter_mut().for_each(|ca| ca.is_own = true);
                assert!(as_own.above(&leaf, &sent, pki::validity(&leaf).0).is_err_and(|it| {
                    matches!(it, CertificateProblem::MakersProfile | CertificateProblem::WrongUsage)
                }));
                trusted.all.retain(|ca| ca.name != maker);
                assert_eq!(
                    trusted.above(&leaf, &sent, Timestamp::now()).err(),
                    Some(CertificateProblem::Untrusted),
                    "{name}"
                );
            }
        }

        #[test]
        #[ignore = "needs TPM_TEST_DATA: use tests/run"]
        fn no_makers_ca_passes_for_the_operators_own() {
            for ca in all_cas() {
                assert!(
                    Authorities::new(&[ca], &[], false).err().unwrap().to_string().contains("put it in makerCaFile")
                );
            }
        }
    }
}
