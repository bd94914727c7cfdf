//! The JSON in which a state is stored, in a NodeJoin's `spec` and in the ledger file.
//!
//! This format is released, so old and new replicas can share it. It is looser than [`NameState`], and a record that
//! describes no legal state is refused as it is read. The doc comments below become the descriptions in the CRD.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::approvals::{Exclusion, NameApproval};
use super::entries::{CertificateEntry, Change, Details, Enrolment, TokenEntry, UnknownFields, Usage};
use super::exposure::Exposure;
use super::name::{Access, CutOff, Liveness, NameState, Occupancy, Owner, OwnerSecret, Tenure};
use crate::machine::{ProvenFacts, TlsClient};
use crate::pki::CaUse;
use crate::wire::CredentialKind;

/// A state, with the one field that the cluster store keeps beside it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "StoredRecord", into = "StoredRecord")]
pub struct Spec {
    pub state: NameState,
    pub owned_since_generation: Option<i64>,
}

/// Which machine owns a node's name, and the credentials that it was given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema, kube::CustomResource)]
#[kube(group = "nodeauthorizer.dev", version = "v1", kind = "NodeJoin", root = "NodeJoinDefinition")]
#[kube(doc = "The record of one node name. It is named after the node.")]
#[kube(shortname = "nj", selectable = ".spec.rule", selectable = ".spec.authorizer", selectable = ".spec.credential")]
#[kube(selectable = ".spec.machine", selectable = ".spec.providerId", selectable = ".spec.sourceAddress")]
#[kube(selectable = ".spec.revoked.action")]
#[kube(printcolumn = r#"{"name": "Machine", "type": "string", "jsonPath": ".spec.machine"}"#)]
#[kube(printcolumn = r#"{"name": "Rule", "type": "string", "jsonPath": ".spec.rule"}"#)]
#[kube(printcolumn = r#"{"name": "Credential", "type": "string", "jsonPath": ".spec.credential"}"#)]
#[kube(printcolumn = r#"{"name": "Last join", "type": "date", "jsonPath": ".spec.lastJoinAt"}"#)]
#[kube(printcolumn = r#"{"name": "Revoked", "type": "date", "jsonPath": ".spec.revoked.at"}"#)]
#[kube(printcolumn = r#"{"name": "Gone", "type": "date", "jsonPath": ".spec.goneAt"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name": "Authorizer", "type": "string", "jsonPath": ".spec.authorizer", "priority": 1}"#)]
#[kube(printcolumn = r#"{"name": "Source", "type": "string", "jsonPath": ".spec.sourceAddress", "priority": 1}"#)]
#[kube(printcolumn = r#"{"name": "Provider ID", "type": "string", "jsonPath": ".spec.providerId", "priority": 1}"#)]
#[serde(default, rename_all = "camelCase")]
pub struct StoredRecord {
    /// The owner. It is empty if the name has none.
    machine: String,
    /// A salted hash of the owner's join secret. It is empty if the owner has none.
    secret_hash: String,
    /// The owner joined with no secret and has not used its token or registered its Node, so it may ask again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    may_repeat: bool,
    /// The hashes of secrets that the admin has declared stolen.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    voided_secrets: Vec<String>,
    /// When the owner first joined, or was adopted.
    #[serde(skip_serializing_if = "Option::is_none")]
    joined_at: Option<Timestamp>,
    /// The object's generation at which this owner took the name over, if the object is older than that.
    #[serde(skip_serializing_if = "Option::is_none")]
    owned_since_generation: Option<i64>,
    /// While this is set, a certificate for the name that is not on record counts as the owner's.
    #[serde(skip_serializing_if = "Option::is_none")]
    adopted_at: Option<Timestamp>,
    /// A rule with `adopt` put the owner on record.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    adopted_by_rule: bool,
    /// The addresses from a rule's servingAddresses that are pinned to this name.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    serving_addresses: BTreeSet<IpAddr>,
    /// How the machine proved itself at the latest join.
    authorizer: String,
    /// The rule that admitted the latest join, or that the admin has moved the node to.
    rule: String,
    /// The values that the rule's labelsFrom gave.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<String, String>,
    /// The keys for which the rule's labelsFrom gave null.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    omitted_labels: Vec<String>,
    /// The cloud's ID for the Node.
    provider_id: String,
    /// Where the latest join came from.
    source_address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    mutual_tls: Option<TlsClient>,
    /// What the latest join gave.
    credential: String,
    proven: ProvenFacts,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_join_at: Option<Timestamp>,
    /// When the machine had last started, as of the latest join.
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<Timestamp>,
    /// The Node's heartbeat at the latest join by nodeup. A different one shows that the kubelet has reported since.
    #[serde(skip_serializing_if = "Option::is_none")]
    earlier_heartbeat: Option<Timestamp>,
    /// The CAs that the node trusts, and those that issued its certificates, as of its latest join or report.
    #[serde(skip_serializing_if = "CaUse::is_unknown")]
    cas: CaUse,
    /// Since when the cloud has not listed the owner.
    #[serde(skip_serializing_if = "Option::is_none")]
    absent_since: Option<Timestamp>,
    /// When the owner was found to be gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    gone_at: Option<Timestamp>,
    /// The revocation that is in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    revoked: Option<Change>,
    /// Until when a join may bring a new secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    released_until: Option<Timestamp>,
    /// Every certificate for the name that had not expired by the latest join, and is not cut off.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    certificates: Vec<CertificateEntry>,
    /// The client certificates of earlier owners, and of earlier secrets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cut_off: Vec<CertificateEntry>,
    /// Until when a certificate that is not on record is denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    unknown_cut_off_until: Option<Timestamp>,
    /// The one token that may still be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<TokenEntry>,
    /// Tokens that may no longer be used, until they expire.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    replaced_tokens: Vec<TokenEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval: Option<Box<NameApproval>>,
    #[serde(skip_serializing_if = "Enrolment::is_empty")]
    enrolment: Enrolment,
    /// The machines that the admin has rejected or retired.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    exclusions: Vec<Exclusion>,
    /// The admin's latest changes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    history: Vec<Change>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exposure: Option<Box<Exposure>>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl TryFrom<StoredRecord> for Spec {
    type Error = &'static str;

    fn try_from(mut stored: StoredRecord) -> Result<Self, Self::Error> {
        let foreign = stored.certificates.extract_if(.., |entry| entry.usage == Usage::Foreign).collect();
        // A replica of an earlier release admits a machine by its own list, and leaves this field as it is.
        if let Some(used) = stored.approval.take_if(|approval| approval.is_for(&stored.machine)) {
            stored.enrolment = used.enrolment;
        }
        let occupancy = stored.take_occupancy()?;
        let access = match (stored.revoked, stored.released_until) {
            (None, None) => Access::Normal,
            (Some(change), None) => Access::Revoked(change),
            (None, Some(until)) => Access::Released { until },
            (Some(_), Some(_)) => return Err("it has both revoked and releasedUntil"),
        };
        let cut_off = CutOff {
            certificates: stored.cut_off,
            unseen_until: stored.unknown_cut_off_until,
            secrets: stored.voided_secrets,
        };
        let state = NameState {
            occupancy,
            access,
            cut_off,
            foreign,
            ended_tokens: stored.replaced_tokens,
            addresses: stored.serving_addresses,
            approval: stored.approval,
            exclusions: stored.exclusions,
            history: stored.history,
            exposure: stored.exposure,
            unknown: stored.unknown,
        };
        Ok(Self { state, owned_since_generation: stored.owned_since_generation })
    }
}

impl From<Spec> for StoredRecord {
    fn from(Spec { state, owned_since_generation }: Spec) -> Self {
        let mut stored = Self {
            owned_since_generation,
            voided_secrets: state.cut_off.secrets,
            cut_off: state.cut_off.certificates,
            unknown_cut_off_until: state.cut_off.unseen_until,
            replaced_tokens: state.ended_tokens,
            serving_addresses: state.addresses,
            approval: state.approval,
            exclusions: state.exclusions,
            history: state.history,
            exposure: state.exposure,
            unknown: state.unknown,
            ..Self::default()
        };
        match state.access {
            Access::Normal => {}
            Access::Revoked(change) => stored.revoked = Some(change),
            Access::Released { until } => stored.released_until = Some(until),
        }
        match state.occupancy {
            Occupancy::Unused => {}
            Occupancy::Owned(owner) => stored.set_owner(owner),
            Occupancy::Vacated { tenure, absent_since, at } => {
                stored.absent_since = absent_since;
                stored.gone_at = Some(at);
                stored.set_tenure(tenure);
            }
        }
        stored.certificates.extend(state.foreign);
        stored
    }
}

impl StoredRecord {
    fn take_occupancy(&mut self) -> Result<Occupancy, &'static str> {
        let tenure = self.take_tenure()?;
        let secret = match (take_text(&mut self.secret_hash), self.may_repeat) {
            (Some(hash), false) => OwnerSecret::Bound(hash),
            (None, true) => OwnerSecret::Repeatable,
            (None, false) => OwnerSecret::Unbound,
            (Some(_), true) => return Err("it has both secretHash and mayRepeat"),
        };
        let Some(machine) = take_text(&mut self.machine) else {
            // An earlier release could leave a renewed certificate here. With no owner, it counts as cut off.
            self.cut_off.append(&mut self.certificates);
            let has_credentials = self.token.is_some() || self.adopted_at.is_some();
            return match self.gone_at {
                _ if has_credentials || secret != OwnerSecret::Unbound => {
                    Err("it has an owner's credentials, but no machine")
                }
                Some(at) => Ok(Occupancy::Vacated { tenure, absent_since: self.absent_since, at }),
                None if tenure == Tenure::default() && self.absent_since.is_none() => Ok(Occupancy::Unused),
                None => Err("it describes a join, but has neither machine nor goneAt"),
            };
        };
        let liveness = match (self.gone_at, self.absent_since) {
            (Some(at), absent_since) => Liveness::Gone { at, absent_since },
            (None, Some(since)) => Liveness::Absent { since },
            (None, None) => Liveness::Present,
        };
        Ok(Occupancy::Owned(Owner {
            machine,
            secret,
            liveness,
            adopted_at: self.adopted_at,
            // An earlier release keeps this field when a machine joins under the name.
            is_adopted_by_rule: self.adopted_by_rule && tenure.credential.is_none(),
            certificates: std::mem::take(&mut self.certificates),
            token: self.token.take(),
            tenure,
        }))
    }

    fn take_tenure(&mut self) -> Result<Tenure, &'static str> {
        let credential = match self.credential.as_str() {
            "" => None,
            "certificate" => Some(CredentialKind::Certificate),
            "token" => Some(CredentialKind::Token),
            _ => return Err("its credential is neither certificate nor token"),
        };
        let source_address = take_text(&mut self.source_address).map(|text| text.parse()).transpose();
        let details = Details {
            authorizer: std::mem::take(&mut self.authorizer),
            rule: std::mem::take(&mut self.rule),
            labels: (self.omitted_labels.drain(..).map(|key| (key, None)))
                .chain(std::mem::take(&mut self.labels).into_iter().map(|(key, value)| (key, Some(value))))
                .collect(),
            mutual_tls: self.mutual_tls.take(),
            provider_id: take_text(&mut self.provider_id),
            source_address: source_address.map_err(|_| "its sourceAddress is not an address")?,
            proven: std::mem::take(&mut self.proven),
            started_at: self.started_at,
            earlier_heartbeat: self.earlier_heartbeat,
            cas: std::mem::take(&mut self.cas),
            enrolment: std::mem::take(&mut self.enrolment),
        };
        Ok(Tenure { joined_at: self.joined_at, last_join_at: self.last_join_at, credential, details })
    }

    fn set_owner(&mut self, owner: Owner) {
        self.secret_hash = owner.secret_hash().unwrap_or_default().to_owned();
        self.may_repeat = owner.secret == OwnerSecret::Repeatable;
        self.absent_since = owner.absent_since();
        self.gone_at = owner.gone_at();
        self.machine = owner.machine;
        self.adopted_at = owner.adopted_at;
        self.adopted_by_rule = owner.is_adopted_by_rule;
        self.certificates = owner.certificates;
        self.token = owner.token;
        self.set_tenure(owner.tenure);
    }

    fn set_tenure(&mut self, Tenure { joined_at, last_join_at, credential, details }: Tenure) {
        self.joined_at = joined_at;
        self.last_join_at = last_join_at;
        self.credential = credential.map(|kind| kind.to_string()).unwrap_or_default();
        self.authorizer = details.authorizer;
        self.rule = details.rule;
        for (key, value) in details.labels {
            match value {
                Some(value) => _ = self.labels.insert(key, value),
                None => self.omitted_labels.push(key),
            }
        }
        self.mutual_tls = details.mutual_tls;
        self.provider_id = details.provider_id.unwrap_or_default();
        self.source_address = details.source_address.map(|address| address.to_string()).unwrap_or_default();
        self.proven = details.proven;
        self.started_at = details.started_at;
        self.earlier_heartbeat = details.earlier_heartbeat;
        self.cas = details.cas;
        self.enrolment = details.enrolment;
    }
}

/// The stored form has an empty string where there is no value.
fn take_text(text: &mut String) -> Option<String> {
    Some(std::mem::take(text)).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::ledger::state::standing::Standing;

    #[test]
    fn the_charts_crd_is_current() {
        crate::kube::definitions::assert_current::<NodeJoinDefinition>("nodejoins.yaml");
    }

    #[test]
    fn refuses_a_record_that_describes_no_legal_state() {
        let time = "2026-01-01T00:00:00Z";
        for (record, cause) in [
            (json!({"revoked": {}, "releasedUntil": time}), "both revoked and releasedUntil"),
            (json!({"machine": "m", "secretHash": "h", "mayRepeat": true}), "both secretHash and mayRepeat"),
            (json!({"secretHash": "h"}), "no machine"),
            (json!({"goneAt": time, "token": {}}), "no machine"),
            (json!({"adoptedAt": time}), "no machine"),
            (json!({"rule": "workers"}), "neither machine nor goneAt"),
            (json!({"machine": "m", "credential": "password"}), "neither certificate nor token"),
            (json!({"machine": "m", "sourceAddress": "here"}), "not an address"),
        ] {
            let error = serde_json::from_value::<Spec>(record.clone()).unwrap_err();
            assert!(error.to_string().contains(cause), "{record}: {error}");
        }
    }

    #[test]
    fn a_certificate_with_no_owner_is_cut_off() {
        let spec: Spec = serde_json::from_value(json!({"certificates": [{"usage": "client", "sha256": "a"}]})).unwrap();
        assert!(Standing::of(&spec.state).denial(Some("a"), Timestamp::UNIX_EPOCH).is_some());
    }

    #[test]
    fn keeps_fields_and_values_that_a_later_release_may_add() {
        let record = json!({
            "machine": "m", "later": 1, "proven": {"later": 2}, "token": {"later": 3},
            "certificates": [{"usage": "peer", "later": 4}], "history": [{"action": "approve", "later": 5}],
        });
        let written: Value = serde_json::to_value(serde_json::from_value::<Spec>(record.clone()).unwrap()).unwrap();
        for path in ["/later", "/proven/later", "/token/later", "/certificates/0/later", "/history/0/later"] {
            assert_eq!(written.pointer(path), record.pointer(path));
        }
        assert_eq!([&written["certificates"][0]["usage"], &written["history"][0]["action"]], ["peer", "approve"]);
    }
}
