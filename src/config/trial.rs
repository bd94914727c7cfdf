//! Tries a config's files as a server would at its start, for `config check`. Nothing is sent, and a file that is not on
//! this machine is named and passed over.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result};

use super::file::Config;
use super::findings::{Finding, Level};
use super::helm::POD_FOLDER;
use crate::issuer::Authority;
use crate::net::{Identity, MutualTls};
use crate::pki::{self, Certificate};
use crate::settings::Folder;
use crate::system::files;
use crate::text::causes;

/// `cluster_cas` stand in for `cluster.caFile`, if the caller knows them. A file that is passed over gives a
/// finding at the level `Ok`.
pub async fn findings_in_files(config: &Config, cluster_cas: Option<Vec<Certificate>>) -> Vec<Finding> {
    let Config { cluster, tls, folder, .. } = config;
    let mut found = Findings { all: Vec::new(), folder };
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
    if let Some(file) = config.kubernetes.as_ref().and_then(|it| it.kubeconfig.as_ref()).filter(|_| !folder.is_in_pod())
    {
        let path = file.unwatched(folder);
        if found.unless_absent(files::read_text(&path).context("kubernetes.kubeconfig")).is_some() {
            // The files that it names may be elsewhere too.
            found.unless_absent(crate::kube::server_config(Some(&path)).await);
        }
    }
    let other_cas: Vec<_> = bundle.into_iter().flatten().chain(mutual_tls.into_iter().flat_map(|it| it.cas)).collect();
    for outcome in config.authorizers.enabled().try_each(folder, &other_cas) {
        for warning in found.unless_absent(outcome).unwrap_or_default() {
            found.add(Level::Warning, warning);
        }
    }
    found.all
}

struct Findings<'a> {
    all: Vec<Finding>,
    folder: &'a Folder,
}

impl Findings<'_> {
    fn add(&mut self, level: Level, message: String) {
        if self.all.iter().all(|known| known.message != message) {
            self.all.push(Finding { level, line: None, column: None, message });
        }
    }

    fn unless_absent<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let kinds = error.chain().filter_map(|cause| cause.downcast_ref()).map(io::Error::kind);
        let is_absent = kinds.into_iter().any(|kind| matches!(kind, ErrorKind::NotFound | ErrorKind::PermissionDenied));
        let message = self.folder.as_in_pod(&causes(error.as_ref()));
        if !is_absent {
            self.add(Level::Error, message);
        // A pod's files are never here, except those of the config's own folder, which the values should list.
        } else if !self.folder.is_in_pod() || message.contains(&format!(" {POD_FOLDER}/")) {
            self.add(Level::Ok, message);
        }
        None
    }
}
