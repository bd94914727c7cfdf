//! Tells the server which CAs the node uses, and replaces each certificate whose CA no longer signs.
//!
//! The node asks by a CSR, as its kubelet would. That works however it joined, and needs no new proof.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::api_server::api_server;
use super::certificate::InstalledCertificate;
use super::check_reply::checked_pair;
use super::disk::DiskState;
use super::files::{CLIENT_PAIR, CLUSTER_CA, JOURNAL, KUBEADM_CA, KUBEADM_FLAGS, RESTART_OWED, SERVING_PAIR, under};
use super::options::Options;
use super::transport::Servers;
use super::{keys, kubelet, save_credentials};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::pki::{self, Certificate, ClientTrust};
use crate::text::{printable, report};
use crate::wire::{CAS_PATH, CLIENT_SIGNER, CaReply, CaReport, HttpsUrl, SERVING_SIGNER, Secret};

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

/// It covers a replica that dies while it signs, and a controller manager that has no key.
const LONGEST_WAIT: Duration = Duration::from_mins(1);

/// Returns whether a certificate was replaced.
pub fn follow(options: &Options, disk: &mut DiskState, servers: &Servers<'_>) -> Result<bool, Failure> {
    let certificate = disk.read_certificate().context("there is no kubelet certificate")?;
    let due = tell_server(options, disk, servers, &certificate);
    if !(due.replace_client || due.replace_serving)
        || !disk.follows_cas()
        || !under(&disk.root, CLIENT_PAIR).is_symlink()
    {
        return Ok(false);
    }
    // A client certificate that works is kept, even if the serving certificate cannot be had.
    let outcome = stage_replacements(disk, &certificate, &due);
    let needs_restart = options.restart_command.is_some() || disk.has_enabled_units;
    disk.commit(JOURNAL, "replaced the certificates of an earlier CA", needs_restart)?;
    kubelet::restart(options, disk)?;
    tell_server(options, disk, servers, &disk.read_certificate().unwrap_or(certificate));
    Ok(outcome.context("a certificate is from an earlier CA, and is kept").map(|()| true)?)
}

/// A report that fails is made again at the next run.
fn tell_server(
    options: &Options,
    disk: &DiskState,
    servers: &Servers<'_>,
    certificate: &InstalledCertificate,
) -> CaReply {
    // The running kubelet does not have what is on the disk yet.
    if disk.has(RESTART_OWED) {
        return CaReply::default();
    }
    let files = [Some(CLUSTER_CA), disk.has(KUBEADM_FLAGS).then_some(KUBEADM_CA)];
    let copies = files.into_iter().filter_map(|path| pki::certificates(disk.text(path?)?).ok());
    let mut trusts = pki::ca_ids(&certificate.cluster_cas);
    for others in copies.map(|cas| pki::ca_ids(&cas)) {
        trusts.retain(|id| others.contains(id));
    }
    let request = CaReport { trusts, serving_certificate: serving_chain(disk).map(|chain| pki::to_pem(&chain)) };
    let reply = servers.as_node(certificate).map_err(AttemptError::from).and_then(|servers| {
        servers.first_answer(&Deadline::after(options.timeout), |server| server.post(CAS_PATH, &request))
    });
    reply.unwrap_or_else(|why| {
        report(format_args!("node-join: warning: cannot report the node's CAs: {}", why.into_message()));
        CaReply::default()
    })
}

fn serving_chain(disk: &DiskState) -> Option<Vec<Certificate>> {
    pki::certificates(fs::read(under(&disk.root, SERVING_PAIR)).ok()?).ok()
}

fn stage_replacements(disk: &mut DiskState, certificate: &InstalledCertificate, due: &CaReply) -> Result<()> {
    let url: HttpsUrl = certificate.api_server.parse().map_err(|why| anyhow!("the kubeconfig's server: {why}"))?;
    let api = api_server(&url, &certificate.cluster_cas, certificate)?;
    if due.replace_client {
        let pair = request_pair(&api, certificate, None)?;
        check_new_issuer(&pki::certificates(certificate.pair.expose())?, &pair, &certificate.cluster_cas)?;
        // Every node does this, so a CA that the API server does not trust yet must not take them all from it.
        let new = InstalledCertificate { pair: pair.clone(), ..certificate.clone() };
        let trial = api.as_node(&new)?.first_answer(&Deadline::after(LONGEST_WAIT), |api| api.get::<Value>("/version"));
        trial.map_err(|why| anyhow!("the API server does not accept a new one: {}", why.into_message()))?;
        save_credentials::store_client_pair(disk, &pair);
    }
    if let Some(chain) = serving_chain(disk).filter(|_| due.replace_serving) {
        let hosts = pki::alternative_names(&pki::parse(chain.first().context("there is no certificate")?)?)?;
        let pair = request_pair(&api, certificate, Some(&hosts))?;
        check_new_issuer(&chain, &pair, &certificate.cluster_cas)?;
        save_credentials::replace_serving_pair(disk, &pair);
    }
    Ok(())
}

/// Whoever signed may be a step behind the replica that we asked. Its certificate is not worth a restart.
fn check_new_issuer(earlier: &[Certificate], pair: &Secret, cas: &[Certificate]) -> Result<()> {
    let (later, now) = (pki::certificates(pair.expose())?, Timestamp::now());
    let leads_to = |chain: &[Certificate], ca: &[Certificate]| {
        pki::verify_server(chain, ca, now).is_ok() || ClientTrust::new(ca).is_ok_and(|it| it.verify(chain, now).is_ok())
    };
    ensure!(cas.chunks(1).any(|ca| leads_to(earlier, ca) != leads_to(&later, ca)), "a new one came from the same CA");
    Ok(())
}

/// Files a CSR for a new key, and waits for its certificate. `hosts` are the SANs of a serving certificate.
fn request_pair(api: &Servers<'_>, certificate: &InstalledCertificate, hosts: Option<&[String]>) -> Result<Secret> {
    let key = pki::new_key()?;
    let (signer, usage) = match hosts {
        None => (CLIENT_SIGNER, "client auth"),
        Some(_) => (SERVING_SIGNER, "server auth"),
    };
    let csr = BASE64_STANDARD.encode(keys::csr(&key, Some(&certificate.node), hosts.unwrap_or_default())?);
    let spec = json!({ "request": csr, "signerName": signer, "usages": ["digital signature", usage] });
    let request = json!({ "metadata": { "generateName": "node-join-" }, "spec": spec });
    let deadline = Deadline::after(LONGEST_WAIT);
    let filed = api.first_answer(&deadline, |api| api.post::<Value>(CSRS, &request));
    let filed = filed.map_err(|why| anyhow!("cannot file a CSR: {}", why.into_message()))?;
    let text = |object: &Value, path: &str| object.pointer(path).and_then(Value::as_str).map(printable);
    let name = text(&filed, "/metadata/name").context("the API server gave the CSR no name")?;
    let signed = api.until_answer(&deadline, |api| {
        let csr: Value = api.get(&format!("{CSRS}/{name}"))?;
        if text(&csr, "/status/conditions/0/type").is_some_and(|kind| kind == "Denied") {
            let why = text(&csr, "/status/conditions/0/message").unwrap_or_default();
            return Err(anyhow!("the CSR {name} was denied: {why}").into());
        }
        let chain = csr.pointer("/status/certificate").and_then(|it| BASE64_STANDARD.decode(it.as_str()?).ok());
        chain.ok_or_else(|| AttemptError::retry(format!("the CSR {name} is not signed yet")))
    })?;
    let node = certificate.node.parse().map_err(anyhow::Error::msg)?;
    let serves_under = hosts.map(|_| certificate.cluster_cas.as_slice());
    checked_pair(&pki::certificates(signed)?, &key, &node, serves_under, Timestamp::now())
}
