//! Tries a config's files as a server would at its start, for `config check`. Nothing is sent, and a file that is not on
//! this machine is passed over.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result};

use super::file::Config;
use super::findings::{Finding, Level};
use crate::issuer::Authority;
use crate::net::{Identity, MutualTls};
use crate::pki::{self, Certificate};
use crate::text::causes;

/// `cluster_cas` stand in for `cluster.caFile`, if the caller knows them.
pub async fn findings_in_files(config: &Config, cluster_cas: Option<Vec<Certificate>>) -> Vec<Finding> {
    let Config { cluster, tls, folder, .. } = config;
    let mut found = Findings(Vec::new());
    let read_bundle = || pki::read_certificates(&cluster.ca_file.at(folder)).context("cluster.caFile");
    let bundle = cluster_cas.or_else(|| found.unless_absent(read_bundle()));
    let mutual_tls = found.unless_absent(MutualTls::new(tls, folder)).flatten();
    if let Some((cert, key)) = tls.cert_file.as_ref().zip(tls.key_file.as_ref()) {
        found.unless_absent(Identity::from_files(&cert.at(folder), &key.at(folder)).context("tls"));
    }
    if let Some(signer) = config.signer().ok().flatten() {
        let ca = found.unless_absent(signer.settings.check(folder).with_context(|| signer.key())).flatten();
        if let Some((ca, bundle)) = ca.zip(bundle.as_ref()) {
            found.unless_absent(Authority::new(ca, bundle).await.with_context(|| signer.key()));
        }
    }
    let other_cas: Vec<_> = bundle.into_iter().flatten().chain(mutual_tls.into_iter().flat_map(|it| it.cas)).collect();
    for outcome in config.authorizers.enabled().try_each(folder, &other_cas) {
        for warning in found.unless_absent(outcome).unwrap_or_default() {
            found.add(Level::Warning, warning);
        }
    }
    found.0
}

struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, level: Level, message: String) {
        if self.0.iter().all(|known| known.message != message) {
            self.0.push(Finding { level, line: None, column: None, message });
        }
    }

    fn unless_absent<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let kinds = error.chain().filter_map(|cause| cause.downcast_ref()).map(io::Error::kind);
        if !kinds.into_iter().any(|kind| matches!(kind, ErrorKind::NotFound | ErrorKind::PermissionDenied)) {
            self.add(Level::Error, causes(error.as_ref()));
        }
        None
    }
}
