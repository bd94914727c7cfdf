//! Finds a path from a document's certificate to a trusted root.
//!
//! Microsoft changes its intermediate CAs without notice, and a document does not include them. So they are fetched
//! from Microsoft, at the URL that each certificate gives for its issuer. They are trusted only if they lead to a root.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use parking_lot::RwLock;
use reqwest::Client;
use tokio::sync::Mutex;
use x509_parser::extensions::{GeneralName, ParsedExtension};

use crate::cloud::http;
use crate::limits::RateLimiter;
use crate::pki::{self, Certificate};
use crate::text::printable;

const ROOTS: &str = include_str!("roots.pem");

/// The SHA-256 of the key of Microsoft TLS RSA Root G2. It is a root whether or not DigiCert still cross-signs it.
const MICROSOFT_ROOT_KEY: &str = "4b03c9966c863b2c008a95a5ed9254070448c7b219d283102f6a6c5b6e8e2acd";

/// Where a certificate must say that its issuer is, after the scheme.
const PUBLISHED_AT: &str = "www.microsoft.com/pkiops/certs/";

const LONGEST_PATH: usize = 4;
const LARGEST_CERTIFICATE: usize = 16 << 10;
const MOST_KNOWN: usize = 64;

/// After a search that fails, its caller's address gets no other for this long.
const PAUSE: Duration = Duration::from_secs(10);

pub struct Issuers {
    client: Client,
    /// The URL of the folder from which issuers are fetched.
    folder: String,
    roots: Vec<Certificate>,
    /// The CAs that have been part of a valid chain.
    known: RwLock<Vec<Certificate>>,
    /// The latest failure of each address. One search runs at a time, so that a fleet shares the result of the first.
    failures: Mutex<HashMap<IpAddr, (Instant, String)>>,
    /// Anyone can ask for a search, before anything has been authenticated.
    searches: RateLimiter,
}

impl Issuers {
    /// `extra` are trusted as roots too.
    pub fn new(folder: Option<&str>, extra: &[Certificate]) -> Result<Self> {
        let folder = folder.map_or_else(|| format!("https://{PUBLISHED_AT}"), str::to_owned);
        ensure!(
            folder.parse().is_ok_and(|url| http::is_trustworthy(&url)),
            "issuersUrl: it must be https://, or on loopback"
        );
        Ok(Self {
            client: http::client().build()?,
            folder: folder.trim_end_matches('/').to_owned(),
            roots: [&pki::certificates(ROOTS)?, extra].concat(),
            known: RwLock::default(),
            failures: Mutex::default(),
            searches: RateLimiter::new(2, 20),
        })
    }

    pub async fn verify(&self, leaf: &Certificate, caller: IpAddr, now: Timestamp) -> Result<()> {
        if self.check(leaf, &[], now).is_ok() {
            return Ok(());
        }
        let mut failures = self.failures.lock().await;
        if self.check(leaf, &[], now).is_ok() {
            return Ok(());
        }
        failures.retain(|_, (at, _)| at.elapsed() < PAUSE);
        if let Some((_, cause)) = failures.get(&caller) {
            anyhow::bail!("{cause}");
        }
        ensure!(self.searches.take(Instant::now()), "too many documents have unknown issuers");
        let outcome = self.search(leaf, now).await;
        failures.extend(outcome.as_ref().err().map(|error| (caller, (Instant::now(), format!("{error:#}")))));
        outcome
    }

    /// Whether the folder's host answers at all.
    pub async fn probe(&self) -> Result<()> {
        Ok(self.client.head(format!("{}/", self.folder)).send().await.map(drop)?)
    }

    async fn search(&self, leaf: &Certificate, now: Timestamp) -> Result<()> {
        let mut fetched: Vec<Certificate> = Vec::new();
        while let Err(chain_error) = self.check(leaf, &fetched, now) {
            let file = issuers_file(fetched.last().unwrap_or(leaf)).filter(|_| fetched.len() < LONGEST_PATH);
            let chain_error = anyhow!(
                "{chain_error}; a CA that is not published at {PUBLISHED_AT}, such as Azure China's, must be in \
                 authorizers.azure.caFile"
            );
            let url = format!("{}/{}", self.folder, file.ok_or(chain_error)?);
            fetched.push(self.fetch(&url).await.with_context(|| format!("cannot fetch {}", printable(&url)))?);
        }
        let mut known = self.known.write();
        known.retain(|ca| !fetched.contains(ca));
        known.splice(..0, fetched);
        known.truncate(MOST_KNOWN);
        Ok(())
    }

    fn check(&self, leaf: &Certificate, fetched: &[Certificate], now: Timestamp) -> Result<()> {
        let chain = [std::slice::from_ref(leaf), fetched, &self.known.read()].concat();
        let is_pinned = |der: &&Certificate| {
            pki::parse(der).is_ok_and(|ca| pki::sha256_hex(ca.public_key().raw) == MICROSOFT_ROOT_KEY)
        };
        // The leaf is left out, because a caller could put that key in a certificate of its own.
        let roots: Vec<Certificate> =
            self.roots.iter().chain(chain.iter().skip(1).filter(is_pinned)).cloned().collect();
        pki::verify_server(&chain, &roots, now)
    }

    async fn fetch(&self, url: &str) -> Result<Certificate> {
        let der = http::bytes(self.client.get(url).send().await?.error_for_status()?, LARGEST_CERTIFICATE).await?;
        pki::parse(&der)?;
        Ok(der.into())
    }
}

/// The name of the issuer's file, if the certificate says that it is in Microsoft's folder.
fn issuers_file(der: &Certificate) -> Option<String> {
    let certificate = pki::parse(der).ok()?;
    let mut places = certificate.extensions().iter().flat_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityInfoAccess(access) => access.accessdescs.as_slice(),
        _ => &[],
    });
    places.find_map(|place| {
        let GeneralName::URI(url) = place.access_location else { return None };
        let file = url.split_once("://")?.1.strip_prefix(PUBLISHED_AT)?;
        let is_plain =
            file.replace("%20", "").bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        (is_plain && !file.starts_with('.')).then(|| file.to_owned())
    })
}

#[cfg(test)]
mod tests {
    mod recorded {
        use super::super::*;
        use crate::authorizers::azure::document;

        #[test]
        #[ignore = "needs AZURE_TEST_DATA: use tests/run"]
        fn real_documents_chain_to_our_roots_by_the_files_that_their_certificates_name() {
            let folder = std::env::var("AZURE_TEST_DATA").unwrap();
            let ca = |name: &str| pki::read_certificates(format!("{folder}/ca/microsoft-{name}.pem").as_ref()).unwrap();
            let issuers = Issuers::new(None, &[]).unwrap();
            let newest = |root: &str| [ca("tls-g2-rsa-ca-ocsp-02"), ca(root)].concat();
            for (name, time, chain, file) in [
                ("2025-04-23-eastus", 1_745_425_438, ca("azure-rsa-tls-issuing-ca-03"), "Issuing%20CA%2003"),
                ("2025-08-19-southcentralus", 1_755_630_280, ca("azure-rsa-tls-issuing-ca-04"), "Issuing%20CA%2004"),
                ("2026-04-23-eastus", 1_776_959_398, ca("azure-rsa-tls-issuing-ca-04"), "Issuing%20CA%2004"),
                ("2026-07-28-eastus", 1_785_245_040, newest("tls-rsa-root-g2-xsign"), "OCSP%2002"),
                ("2026-07-28-eastus", 1_785_245_040, newest("tls-rsa-root-g2"), "OCSP%2002"),
            ] {
                let text = std::fs::read_to_string(format!("{folder}/documents/{name}.b64")).unwrap();
                let now = Timestamp::from_second(time).unwrap();
                let signed = document::read(&text, "metadata.azure.com").unwrap();
                signed.content.check_times(now).unwrap();
                assert!(signed.content.check_times(Timestamp::now()).is_err());
                assert!(issuers_file(&signed.signer).unwrap().contains(file), "{name}");
                issuers.check(&signed.signer, &chain, now).unwrap();
                assert!(issuers.check(&signed.signer, &[], now).is_err());
                assert!(document::read(&text, "metadata.azure.us").is_err());
            }
            assert!(issuers_file(&ca("tls-g2-rsa-ca-ocsp-02")[0]).unwrap().contains("Root%20G2"));
        }
    }
}
