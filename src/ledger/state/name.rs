//! The state of one node name, and the questions that can be asked of it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use jiff::{SignedDuration, Timestamp};

use super::approvals::{Exclusion, NameApproval};
use super::entries::{Action, CertificateEntry, Change, Details, TokenEntry, UnknownFields, Usage};
use super::exposure::Exposure;
use crate::machine::StoredMachine;
use crate::pki::sha256_hex;
use crate::wire::{CredentialKind, JoinSecret};

/// How long a certificate that we never saw is assumed to last. kops issues them for up to 485 days.
pub(super) const UNSEEN_LIFETIME: SignedDuration = SignedDuration::from_hours(24 * 500);

/// The most certificates that a record lists, which keeps it well under etcd's size limit. Otherwise a node could grow
/// its record until the revocation could not be written.
pub(super) const MOST_CERTIFICATES: usize = 2000;

/// The most addresses that can be pinned to one name. Otherwise one node could take its whole range.
pub const MOST_ADDRESSES: usize = 8;

/// A kubelet renews only near the end of a certificate's life. This limit leaves room for a node that is being debugged.
const MOST_RENEWALS_AN_HOUR: usize = 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NameState {
    pub(super) occupancy: Occupancy,
    pub(super) access: Access,
    pub(super) cut_off: CutOff,
    /// The client certificates of a node that took the name without us, such as a control-plane node.
    pub(super) foreign: Vec<CertificateEntry>,
    /// Tokens that may no longer be used. They are listed until they expire, so that their Secrets can be removed
    /// without the right to list Secrets.
    pub(super) ended_tokens: Vec<TokenEntry>,
    /// The addresses from a rule's `servingAddresses` that only this name's serving certificates may hold.
    pub(super) addresses: BTreeSet<IpAddr>,
    /// It is never the live owner's, since a join uses it up.
    pub(super) approval: Option<Box<NameApproval>>,
    pub(super) exclusions: Vec<Exclusion>,
    pub(super) history: Vec<Change>,
    pub(super) exposure: Option<Box<Exposure>>,
    pub(super) unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every record has an owner")]
pub(super) enum Occupancy {
    /// No machine has had the name. The record exists because of a revocation or a release.
    #[default]
    Unused,
    Owned(Owner),
    /// The owner has been forgotten. Its details stay, to recognise the Node that it left.
    Vacated {
        tenure: Tenure,
        absent_since: Option<Timestamp>,
        at: Timestamp,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub(super) machine: String,
    pub(super) secret: OwnerSecret,
    pub(super) liveness: Liveness,
    pub(super) tenure: Tenure,
    /// While this is set, a certificate for the name that we have never seen counts as the owner's.
    pub(super) adopted_at: Option<Timestamp>,
    pub(super) is_adopted_by_rule: bool,
    pub(super) certificates: Vec<CertificateEntry>,
    /// The one token that may still be used.
    pub(super) token: Option<TokenEntry>,
}

/// When and how a machine has used the name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Tenure {
    pub joined_at: Option<Timestamp>,
    pub last_join_at: Option<Timestamp>,
    /// What the latest join gave.
    pub credential: Option<CredentialKind>,
    pub details: Details,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum OwnerSecret {
    /// The salted hash of the owner's join secret.
    Bound(String),
    /// The owner joined by a protocol that has no secret. It may ask again until its token is used or, if it got
    /// certificates, until its kubelet reports.
    Repeatable,
    /// The owner cannot join until it binds a secret, or the admin releases the name.
    Unbound,
}

/// What the cloud has said of the owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Liveness {
    Present,
    Absent {
        since: Timestamp,
    },
    /// `absent_since` is set if the cloud had stopped listing the machine, which means that it may turn up again.
    Gone {
        at: Timestamp,
        absent_since: Option<Timestamp>,
    },
}

/// What the admin has last decided about the name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Access {
    #[default]
    Normal,
    Revoked(Change),
    /// Until then, the join window does not apply and the owner may bring a new secret.
    Released {
        until: Timestamp,
    },
}

/// Credentials that must never work again.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct CutOff {
    pub certificates: Vec<CertificateEntry>,
    /// Until this time, any certificate that is not on record is denied. It may be an earlier owner's that we never
    /// saw.
    pub unseen_until: Option<Timestamp>,
    /// The hashes of join secrets that the admin has declared stolen.
    pub secrets: Vec<String>,
}

/// Whose a client certificate for the name is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Owner,
    /// It belongs to an earlier owner, or to an owner that is gone.
    Former,
    /// It belongs to a node that took the name without us, after our owner had gone.
    Other,
    Unknown,
}

/// Identifies an owner as of one join, so that a cloud's answer from before a later join can be ignored.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnerVersion {
    pub(super) machine: String,
    pub(super) secret: OwnerSecret,
    pub(super) last_join_at: Option<Timestamp>,
}

impl NameState {
    /// Every word that [`Self::summary`] gives.
    pub const SUMMARIES: [&str; 10] =
        ["joined", "no-secret", "absent", "gone", "vacant", "released", "revoked", "approved", "rejected", "retired"];

    /// The state in one word, as `nodes list` shows it.
    pub fn summary(&self, now: Timestamp) -> &'static str {
        match self.owner() {
            _ if self.revocation().is_some() => "revoked",
            _ if self.approval(now).is_some() => "approved",
            _ if self.is_released(now) => "released",
            None => match self.exclusions.iter().rfind(|exclusion| exclusion.holds(now)) {
                Some(exclusion) if exclusion.is_retirement() => "retired",
                Some(_) => "rejected",
                None => "vacant",
            },
            Some(Owner { liveness: Liveness::Gone { .. }, .. }) => "gone",
            Some(Owner { liveness: Liveness::Absent { .. }, .. }) => "absent",
            Some(Owner { secret: OwnerSecret::Bound(_), .. }) => "joined",
            Some(_) => "no-secret",
        }
    }

    /// The owner, even if its machine is gone.
    pub fn owner(&self) -> Option<&Owner> {
        match &self.occupancy {
            Occupancy::Owned(owner) => Some(owner),
            Occupancy::Unused | Occupancy::Vacated { .. } => None,
        }
    }

    pub fn live_owner(&self) -> Option<&Owner> {
        self.owner().filter(|owner| owner.gone_at().is_none())
    }

    /// The live owner, unless it is revoked. Only such an owner is meant to renew.
    pub fn active_owner(&self) -> Option<&Owner> {
        self.live_owner().filter(|_| self.revocation().is_none())
    }

    /// When the active owner's client certificate expires, unless it renews. An adopted node's may not be known.
    pub fn expires_at(&self) -> Option<Timestamp> {
        Some(self.active_owner()?.latest_certificate()?.expires_at)
    }

    /// The owner's machine ID.
    pub fn machine(&self) -> Option<&str> {
        self.owner().map(Owner::machine)
    }

    /// The details of the owner, or of the last one if the name is vacant.
    pub fn details(&self) -> Option<&Details> {
        self.tenure().map(|tenure| &tenure.details)
    }

    pub fn last_join_at(&self) -> Option<Timestamp> {
        self.tenure()?.last_join_at
    }

    /// Whether the cloud has stopped listing an owner that does not count as gone yet.
    pub fn is_absent(&self) -> bool {
        self.owner().is_some_and(|owner| matches!(owner.liveness, Liveness::Absent { .. }))
    }

    pub fn revocation(&self) -> Option<&Change> {
        match &self.access {
            Access::Revoked(change) => Some(change),
            Access::Normal | Access::Released { .. } => None,
        }
    }

    /// When the admin last released the name.
    pub(super) fn released_at(&self) -> Option<Timestamp> {
        self.history.iter().filter(|change| change.action == Action::Release).map(|change| change.at).max()
    }

    /// What was saved after the latest revocation.
    pub fn exposure(&self) -> Option<&Exposure> {
        self.exposure.as_deref()
    }

    /// The admin's latest changes, oldest first.
    pub fn history(&self) -> &[Change] {
        &self.history
    }

    /// Every address that only this name may have: those that it has asked for, and those that it was enrolled with.
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.addresses_where(|_| true)
    }

    /// The same, without those that it has asked for and that its rule no longer allows.
    pub fn addresses_where(&self, is_allowed: impl Fn(&IpAddr) -> bool) -> BTreeSet<IpAddr> {
        let enrolled = self.enrolment().into_iter().flat_map(|enrolment| &enrolment.addresses);
        self.addresses.iter().filter(|address| is_allowed(address)).chain(enrolled).copied().collect()
    }

    /// When the owner first joined, or was adopted.
    pub fn joined_at(&self) -> Option<Timestamp> {
        self.tenure()?.joined_at
    }

    /// Whether a rule may adopt a Node of this age. A name that the admin has vacated is not given back to the Node that had it.
    pub fn is_open_to_adoption(&self, created_at: Option<Timestamp>) -> bool {
        let is_forgotten = matches!(self.occupancy, Occupancy::Vacated { at, .. } if created_at < Some(at));
        self.live_owner().is_none()
            && self.revocation().is_none()
            && self.approval.is_none()
            && (!is_forgotten || !self.foreign.is_empty())
    }

    pub fn is_released(&self, now: Timestamp) -> bool {
        matches!(self.access, Access::Released { until } if now < until)
    }

    pub fn token(&self) -> Option<&TokenEntry> {
        self.owner()?.token.as_ref()
    }

    /// Whether this is the unused token of the owner's first join. That join has found that no kubelet has had the Node
    /// and that it is not control plane, which saves another read.
    pub fn is_first_token(&self, id: &str) -> bool {
        self.token().is_some_and(|token| token.id == id && token.key_sha256.is_none())
            && self.joined_at() == self.last_join_at()
            && self.owner().is_some_and(|owner| owner.adopted_at.is_none() && owner.certificates.is_empty())
    }

    pub fn ended_tokens(&self) -> &[TokenEntry] {
        &self.ended_tokens
    }

    pub fn has_tokens(&self) -> bool {
        self.token().is_some() || !self.ended_tokens.is_empty()
    }

    pub fn certificates(&self) -> &[CertificateEntry] {
        self.owner().map_or(&[], |owner| &owner.certificates)
    }

    /// Whether the certificate with this fingerprint is listed as the owner's.
    pub fn has_certificate(&self, sha256: &str) -> bool {
        self.certificates().iter().any(|it| it.sha256 == sha256)
    }

    pub fn is_full(&self) -> bool {
        self.certificates().len() + self.foreign.len() >= MOST_CERTIFICATES
    }

    /// Whether the owner has had so many certificates of this kind in the last hour that it must wait for another.
    pub fn renews_too_often(&self, usage: &Usage, now: Timestamp) -> bool {
        self.count_issued(usage, SignedDuration::from_hours(1), now) >= MOST_RENEWALS_AN_HOUR
    }

    /// How many of the owner's live certificates of this kind are no older than `age`.
    pub fn count_issued(&self, usage: &Usage, age: SignedDuration, now: Timestamp) -> usize {
        let is_recent = |entry: &&CertificateEntry| {
            let is_new = entry.valid_from.is_some_and(|from| now.duration_since(from) < age);
            is_new && entry.usage == *usage && now < entry.expires_at
        };
        self.certificates().iter().filter(is_recent).count()
    }

    /// Whether someone who may no longer use the name could still hold a valid certificate for it.
    pub fn is_contested(&self, now: Timestamp) -> bool {
        self.contested_until().is_some_and(|until| now < until)
    }

    /// Whether another node has the name while an earlier holder's certificate may still be valid.
    pub fn is_reused(&self, now: Timestamp) -> bool {
        self.is_contested(now) && (self.live_owner().is_some() || !self.foreign.is_empty())
    }

    pub(super) fn contested_until(&self) -> Option<Timestamp> {
        let cut_off = self.cut_off.certificates.iter().map(|entry| entry.expires_at).chain(self.cut_off.unseen_until);
        let gone_owner = self.owner().filter(|owner| owner.gone_at().is_some() && !owner.is_unmanaged());
        let of_gone_owner = gone_owner.into_iter().flat_map(|owner| {
            let unseen = owner.adopted_at.and_then(|at| at.checked_add(UNSEEN_LIFETIME).ok());
            owner.certificates.iter().filter(|entry| entry.is_client()).map(|entry| entry.expires_at).chain(unseen)
        });
        cut_off.chain(of_gone_owner).max()
    }

    /// The revocation, for as long as a certificate for the name could be valid. The record may have missed one, as
    /// when the node renewed while no server ran.
    pub fn revocation_with_live_certificates(&self, now: Timestamp) -> Option<&Change> {
        self.revocation().filter(|change| {
            now.duration_since(change.at) < UNSEEN_LIFETIME || self.all_certificates().any(|it| now < it.expires_at)
        })
    }

    /// Whether a bootstrap token that is not ours must get no certificate for the name. An owner that was only adopted
    /// may be reinstalled that way, and one that seems to be gone may be replaced.
    pub fn is_kept_from_other_tokens(&self) -> bool {
        self.revocation().is_some()
            || self.live_owner().is_some_and(|owner| owner.credential().is_some() && !self.is_absent())
    }

    /// Says whose the certificate with this fingerprint is.
    pub fn holder(&self, sha256: &str, now: Timestamp) -> Holder {
        let is_adopted = self.live_owner().is_some_and(|owner| owner.adopted_at.is_some());
        match self.listed_holders().find(|(listed, _)| *listed == sha256) {
            Some((_, holder)) => holder,
            None if is_adopted && !self.is_contested(now) => Holder::Owner,
            None => Holder::Unknown,
        }
    }

    /// Each fingerprint on record, with its holder. The first mention of a fingerprint counts.
    pub(super) fn listed_holders(&self) -> impl Iterator<Item = (&str, Holder)> {
        let has_owner = self.live_owner().is_some();
        // Another node's certificate counts only once there is reason to think that our owner has gone. An unmanaged
        // owner gets such a certificate itself, whenever the cluster's own tools reinstall it.
        let foreign = match self.live_owner() {
            _ if !has_owner || self.is_absent() => (self.foreign.as_slice(), Holder::Other),
            Some(owner) if owner.is_unmanaged() => (self.foreign.as_slice(), Holder::Owner),
            _ => (&[][..], Holder::Other),
        };
        let own = match self.owner() {
            _ if has_owner => Holder::Owner,
            Some(owner) if owner.is_unmanaged() => Holder::Other,
            _ => Holder::Former,
        };
        let lists = [(self.cut_off.certificates.as_slice(), Holder::Former), (self.certificates(), own), foreign];
        let all = lists.into_iter().flat_map(|(list, holder)| list.iter().map(move |it| (it.sha256.as_str(), holder)));
        all.filter(|(sha256, _)| !sha256.is_empty())
    }

    /// Whether a node of this name is denied if its certificate is not on record.
    pub fn denies_unknown_certificates(&self, now: Timestamp) -> bool {
        self.revocation().is_some() || self.is_contested(now)
    }

    /// Whether two records are copies of one name's history in one cluster, from different times.
    pub fn is_related_to(&self, other: &Self) -> bool {
        // Without a cloud, a machine's ID is only its name or subject, which another cluster may use too. The secrets
        // must then match as well.
        let is_same_machine = match (self.owner(), other.owner()) {
            (Some(own), Some(other)) => {
                own.machine == other.machine && (own.has_cloud() || own.secret_hash() == other.secret_hash())
            }
            (own, other) => own.is_none() && other.is_none(),
        };
        let is_approved =
            self.machine().zip(other.approval.as_ref()).is_some_and(|(own, approval)| approval.is_for(own));
        let shares_a_change = other.history.iter().any(|it| !it.machine.is_empty() && self.history.contains(it));
        is_same_machine
            || is_approved
            || shares_a_change
            || other.all_certificates().any(|entry| self.knows(&entry.sha256))
    }

    /// Whether any list on the record has this fingerprint.
    pub(super) fn knows(&self, sha256: &str) -> bool {
        !sha256.is_empty() && self.all_certificates().any(|entry| entry.sha256 == sha256)
    }

    pub(super) fn tenure(&self) -> Option<&Tenure> {
        match &self.occupancy {
            Occupancy::Unused => None,
            Occupancy::Owned(Owner { tenure, .. }) | Occupancy::Vacated { tenure, .. } => Some(tenure),
        }
    }

    fn all_certificates(&self) -> impl Iterator<Item = &CertificateEntry> {
        self.certificates().iter().chain(&self.foreign).chain(&self.cut_off.certificates)
    }
}

impl Owner {
    pub fn machine(&self) -> &str {
        &self.machine
    }

    pub fn details(&self) -> &Details {
        &self.tenure.details
    }

    /// What its latest join asked for. An adopted node has never asked.
    pub fn credential(&self) -> Option<CredentialKind> {
        self.tenure.credential
    }

    /// Whether a rule has adopted it, and it has not come to join through us since. The cluster's own tools then decide
    /// who has the name next, with certificates that we may never see. So when its machine goes, nothing is cut off.
    pub fn is_unmanaged(&self) -> bool {
        self.is_adopted_by_rule && !self.has_any_secret()
    }

    pub fn is_adopted_by_rule(&self) -> bool {
        self.is_adopted_by_rule
    }

    pub fn latest_join_or_adoption(&self) -> Option<Timestamp> {
        self.tenure.last_join_at.or(self.tenure.joined_at)
    }

    /// What an authorizer needs to ask about the machine again.
    pub fn stored_machine(&self) -> StoredMachine<'_> {
        let Details { authorizer, provider_id, proven, .. } = self.details();
        StoredMachine { authorizer, id: &self.machine, provider_id: provider_id.as_deref(), proven }
    }

    pub fn version(&self) -> OwnerVersion {
        OwnerVersion {
            machine: self.machine.clone(),
            secret: self.secret.clone(),
            last_join_at: self.tenure.last_join_at,
        }
    }

    /// Whether a cloud can say if the machine still exists.
    pub fn has_cloud(&self) -> bool {
        self.details().provider_id.is_some()
    }

    /// The machine's account and region, or its project and zone.
    pub fn location(&self) -> &str {
        self.machine.rsplit_once([':', '/']).map_or("", |(location, _)| location)
    }

    pub fn absent_since(&self) -> Option<Timestamp> {
        match self.liveness {
            Liveness::Present => None,
            Liveness::Absent { since } => Some(since),
            Liveness::Gone { absent_since, .. } => absent_since,
        }
    }

    pub fn gone_at(&self) -> Option<Timestamp> {
        match self.liveness {
            Liveness::Gone { at, .. } => Some(at),
            Liveness::Present | Liveness::Absent { .. } => None,
        }
    }

    pub fn has_any_secret(&self) -> bool {
        self.secret_hash().is_some()
    }

    pub fn has_secret(&self, secret: &JoinSecret) -> bool {
        let offered = hash_secret(&self.machine, secret);
        self.secret_hash().is_some_and(|own| verify_slices_are_equal(own.as_bytes(), offered.as_bytes()).is_ok())
    }

    /// Whether it got certificates with no join secret, and its kubelet is not known to have reported since.
    pub fn awaits_kubelet(&self) -> bool {
        self.secret == OwnerSecret::Repeatable && self.credential() == Some(CredentialKind::Certificate)
    }

    /// The signed client certificate that lasts longest.
    pub fn latest_certificate(&self) -> Option<&CertificateEntry> {
        let signed = self.certificates.iter().filter(|entry| entry.is_client() && !entry.sha256.is_empty());
        signed.max_by_key(|entry| entry.expires_at)
    }

    pub(super) fn secret_hash(&self) -> Option<&str> {
        match &self.secret {
            OwnerSecret::Bound(hash) => Some(hash),
            OwnerSecret::Repeatable | OwnerSecret::Unbound => None,
        }
    }
}

/// Whether one of the entries has this fingerprint. An entry that has only a key never matches.
pub(super) fn lists(entries: &[CertificateEntry], sha256: &str) -> bool {
    !sha256.is_empty() && entries.iter().any(|entry| entry.sha256 == sha256)
}

/// Hashes a join secret. The machine's ID is the salt, so that the ledger does not show which machines share a secret.
pub(super) fn hash_secret(machine: &str, secret: &JoinSecret) -> String {
    format!("sha256:{}", sha256_hex(format!("{machine}\n{}", secret.expose()).as_bytes()))
}
