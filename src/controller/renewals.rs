//! Finds the nodes whose certificates will expire, for the metrics and for `doctor`.

use anyhow::Result;
use jiff::Timestamp;
use kube::Client;

use crate::kube::access::User;
use crate::kube::{Right, call, csr};
use crate::ledger::{CertificateEntry, Ledger, NameState, Owner};
use crate::machine::NodeState;
use crate::telemetry::metrics::{METRICS, set_count};

/// The first minor version of Kubernetes that says which certificate asks for a renewal.
const FIRST_MINOR_WITH_FINGERPRINTS: u32 = 32;

#[derive(Default)]
pub struct Survey {
    /// The Nodes that have no owner on record.
    pub unrecorded: Vec<String>,
    /// The Nodes whose renewals neither we nor the controller manager will approve.
    pub unrenewed: Vec<String>,
    /// The running nodes that should have renewed by now.
    pub overdue: Vec<String>,
    /// When the first of the nodes' certificates expires.
    earliest_expiry: Option<Timestamp>,
}

pub async fn measure(client: &Client, ledger: &Ledger) -> Result<()> {
    let survey = survey(client, ledger).await?;
    set_count(&METRICS.unrecorded_nodes, survey.unrecorded.len());
    set_count(&METRICS.unrenewed_nodes, survey.unrenewed.len());
    set_count(&METRICS.overdue_nodes, survey.overdue.len());
    METRICS.earliest_node_expiry.set(survey.earliest_expiry.unwrap_or_default().as_second());
    Ok(())
}

pub async fn survey(client: &Client, ledger: &Ledger) -> Result<Survey> {
    let mut survey = Survey::default();
    let Some(nodes) = ledger.nodes() else { return Ok(survey) };
    let names = nodes.names().await?;
    if names.is_empty() {
        return Ok(survey);
    }
    let can_judge_renewals = has_fingerprints(client).await?;
    let all_may_renew = may_all_renew(client).await?;
    let now = Timestamp::now();
    for name in names {
        // A record that cannot be read has an alert of its own.
        let Ok(record) = ledger.last_seen(&name) else { continue };
        let state = record.as_ref().map(|record| record.state());
        let owner = state.and_then(NameState::owner);
        let has_live_owner = state.and_then(NameState::live_owner).is_some();
        survey.unrecorded.extend(owner.is_none().then(|| name.clone()));
        let is_ours = can_judge_renewals && has_live_owner;
        let is_cut_off = !has_live_owner && state.is_some_and(|state| state.denies_unknown_certificates(now));
        if !(is_ours || is_cut_off || all_may_renew || may_renew_itself(client, &name).await?) {
            survey.unrenewed.push(name.clone());
        }
        let renewing = state.and_then(NameState::active_owner);
        let Some(certificate) = renewing.and_then(Owner::latest_certificate) else { continue };
        if certificate.expires_at > now && survey.earliest_expiry.is_none_or(|first| certificate.expires_at < first) {
            survey.earliest_expiry = Some(certificate.expires_at);
        }
        let valid_from = certificate.valid_from.or(state.and_then(NameState::last_join_at));
        if is_overdue(certificate, valid_from, now)
            && matches!(ledger.node_state(&name).await?, NodeState::Running | NodeState::ControlPlane)
        {
            survey.overdue.push(name);
        }
    }
    Ok(survey)
}

/// Whether less than a twentieth of the lifetime is left. A kubelet renews with at least a tenth left, so renewal has
/// then failed.
fn is_overdue(certificate: &CertificateEntry, valid_from: Option<Timestamp>, now: Timestamp) -> bool {
    valid_from.is_some_and(|from| {
        certificate.expires_at.duration_since(now) < certificate.expires_at.duration_since(from) / 20
    })
}

/// Whether the API server tells us which certificate a request was made with.
pub async fn has_fingerprints(client: &Client) -> Result<bool> {
    let version = call("get the version", client.apiserver_version()).await?;
    Ok(version.minor.trim_end_matches('+').parse().ok().is_none_or(|minor: u32| minor >= FIRST_MINOR_WITH_FINGERPRINTS))
}

/// Whether a binding lets the controller manager approve the renewals of every node.
pub async fn may_all_renew(client: &Client) -> Result<bool> {
    may_renew_itself(client, "node-authorizer-doctor").await
}

/// Whether a binding lets the controller manager approve this node's renewals.
async fn may_renew_itself(client: &Client, node: &str) -> Result<bool> {
    let user = format!("system:node:{node}");
    Ok(Right::new("create", csr::RENEWAL_APPROVAL).check_for(client, User::node(&user)).await?.allowed)
}
