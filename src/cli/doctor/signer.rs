//! The checks of certificates and of the CA.

use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::config::AuthInfo;

use super::findings::Findings;
use crate::cli::output::some_of;
use crate::config::{Config, Level};
use crate::issuer::{Issuer, Profile};
use crate::kube::{csr, list_in_pages};
use crate::pki;
use crate::signers::SelectedSigner;

const SOON: SignedDuration = SignedDuration::from_hours(24 * 30);

pub async fn check(config: &Config, admin: Option<kube::Config>, findings: &mut Findings) {
    let signer = config.signer().ok().flatten();
    let signing = signer.and_then(|signer| signer.settings.cert_file());
    let files = [
        ("cluster.caFile", Some(&config.cluster.ca_file)),
        ("tls.certFile", config.tls.cert_file.as_ref()),
        ("tls.clientCaFile", config.tls.client_ca_file.as_ref()),
        ("the signer's certFile", signing),
    ];
    for (setting, file) in files.into_iter().filter_map(|(setting, file)| Some((setting, file?))) {
        let expiry = first_expiry(&file.at(&config.folder));
        let left = expiry.as_ref().map_or(SignedDuration::ZERO, |(_, at)| at.duration_since(Timestamp::now()));
        let problem = expiry.map(|(subject, at)| (left < SOON).then(|| format!("\"{subject}\" is valid until {at}")));
        findings.add(
            &format!("expiry of {setting}"),
            if left.is_positive() { Level::Warning } else { Level::Error },
            problem,
            "Renew it. For a CA, see docs/tasks/rotate-ca.md.",
        );
    }
    if let Some(admin) = &admin {
        findings.require(
            "approved CSRs are signed",
            overdue_requests(admin).await,
            "Give the controller manager its --cluster-signing-key-file, or give this server a signer that has a CA key.",
        );
    }
    if let Some(signer) = signer.filter(|signer| signer.has_key()) {
        let name = if admin.is_some() { "the API server trusts our CA" } else { "the signer" };
        findings.require(
            name,
            trust(config, signer, admin).await,
            "Add the signer's CA to the API server's --client-ca-file.",
        );
    }
}

/// Names the kubelets' CSRs that are approved, and that nothing signs.
async fn overdue_requests(admin: &kube::Config) -> Result<Option<String>> {
    let overdue = |request: csr::Request| {
        let approved_at = request.status.as_ref()?.conditions.as_ref()?.first()?.last_update_time.as_ref()?.0;
        let is_late = Duration::try_from(Timestamp::now().duration_since(approved_at)).ok()? > csr::SIGNING_PATIENCE;
        let is_a_kubelets = [csr::CLIENT_SIGNER, csr::SERVING_SIGNER].contains(&request.spec.signer_name.as_str());
        request.metadata.name.clone().filter(|_| is_late && is_a_kubelets && csr::awaits_signer(&request))
    };
    let names = list_in_pages("list CSRs", &kube::Api::all(crate::kube::client(admin.clone())?), overdue).await?;
    Ok(some_of(&names)
        .map(|names| format!("the controller manager may have no signing key, since nothing has signed {names}")))
}

fn first_expiry(path: &std::path::Path) -> Result<(String, Timestamp)> {
    let certificates = pki::read_certificates(path)?;
    let expiries = certificates
        .iter()
        .filter_map(|der| pki::parse(der).ok())
        .map(|it| (it.subject().to_string(), pki::validity(&it).1));
    expiries.min_by_key(|(_, at)| *at).context("there is no certificate")
}

/// Signs a certificate for a minute, for a node that does not exist, and shows it to the API server.
async fn trust(config: &Config, signer: SelectedSigner<'_>, admin: Option<kube::Config>) -> Result<Option<String>> {
    let bundle = pki::read_certificates(&config.cluster.ca_file.at(&config.folder))?;
    let issuer = Issuer::new(Some(signer), None, &bundle, &config.folder).await?;
    let name = "node-authorizer-doctor".parse().map_err(anyhow::Error::msg)?;
    let key = pki::new_key()?;
    let authority = issuer.authority().context("there is no CA")?;
    #[expect(clippy::disallowed_methods, reason = "the key never leaves this process, and the node does not exist")]
    let signed = authority.sign_without_claim(&Profile::KubeletClient(&name), &key, Duration::from_mins(1)).await?;
    let Some(mut connection) = admin else { return Ok(None) };
    connection.auth_info = AuthInfo::default();
    connection.auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(pki::to_pem(&signed.chain)));
    connection.auth_info.client_key_data = Some(BASE64_STANDARD.encode(key.serialize_pem()).into());
    let client = crate::kube::client(connection)?;
    let review = crate::kube::create("use a trial certificate", &client, SelfSubjectReview::default()).await;
    Ok(review.err().map(|error| error.to_string()))
}
