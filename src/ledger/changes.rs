//! What a record means, and every way in which it changes apart from a join's own credentials.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use jiff::{SignedDuration, Timestamp};

use super::record::{CertificateEntry, Change, Record};
use crate::authorizers::Presence;
use crate::pki::sha256_hex;
use crate::policy::Grant;
use crate::wire::{JoinSecret, NodeName, Reason, Refusal};

/// The longest that a certificate from before adoption is taken to last. kops gives up to 485 days.
const LONGEST_UNKNOWN: SignedDuration = SignedDuration::from_hours(24 * 500);

const LONGEST_HISTORY: usize = 32;

/// Keeps a record well under etcd's size limit, which would otherwise let a node make itself impossible to revoke.
const MOST_CERTIFICATES: usize = 2000;

/// The usage of a certificate that someone else issued for the name, after our owner had gone.
const FOREIGN: &str = "foreign";

/// Whose a client certificate for the record's name is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Owner,
    /// An earlier owner's, or that of an owner that is gone.
    Former,
    /// That of a node that came by the name some other way, after our owner had gone.
    Other,
    Unknown,
}

impl Record {
    pub fn has_tokens(&self) -> bool {
        self.token.is_some() || !self.replaced_tokens.is_empty()
    }

    pub fn has_secret(&self, secret: &JoinSecret) -> bool {
        verify_slices_are_equal(self.secret_hash.as_bytes(), self.hash(secret).as_bytes()).is_ok()
    }

    /// The machine is named because a secret stays void after its machine has lost the name.
    pub fn is_voided(&self, machine: &str, secret: &JoinSecret) -> bool {
        self.voided_secrets.contains(&hash(machine, secret))
    }

    pub fn is_full(&self) -> bool {
        self.certificates.len() >= MOST_CERTIFICATES
    }

    pub fn has_live_owner(&self) -> bool {
        !self.machine.is_empty() && self.gone_at.is_none()
    }

    /// Whether its cloud has stopped listing an owner that does not count as gone yet.
    pub fn is_absent(&self) -> bool {
        self.has_live_owner() && self.absent_since.is_some()
    }

    /// The owner's account and region, or its project and zone.
    pub fn location(&self) -> &str {
        self.machine.rsplit_once([':', '/']).map_or("", |(location, _)| location)
    }

    /// Whether two records are copies of one name's history in one cluster, from different times.
    pub fn is_related_to(&self, other: &Self) -> bool {
        let fingerprints = |record: &Self| -> Vec<String> {
            let all = record.certificates.iter().chain(&record.cut_off).map(|entry| entry.sha256.clone());
            all.filter(|sha256| !sha256.is_empty()).collect()
        };
        let own = fingerprints(self);
        // With no cloud, a machine is only its name or subject, which another cluster may have too.
        let is_same_machine =
            self.machine == other.machine && (self.has_cloud() || self.secret_hash == other.secret_hash);
        is_same_machine || fingerprints(other).iter().any(|sha256| own.contains(sha256))
    }

    /// The owner's client certificate that lasts longest.
    pub fn latest_certificate(&self) -> Option<&CertificateEntry> {
        let signed = self.certificates.iter().filter(|entry| entry.is_client() && !entry.sha256.is_empty());
        signed.max_by_key(|entry| entry.expires_at).filter(|_| self.has_live_owner() && self.revoked.is_none())
    }

    /// Whether a cloud can say if the owner still exists.
    pub fn has_cloud(&self) -> bool {
        !self.machine.is_empty() && !self.provider_id.is_empty()
    }

    pub fn is_released(&self, now: Timestamp) -> bool {
        self.released_until.is_some_and(|until| now < until)
    }

    /// Whether another machine may take the name. With no cloud to ask, the admin's release decides.
    pub fn is_free(&self, now: Timestamp) -> bool {
        !self.has_live_owner() || (!self.has_cloud() && self.is_released(now))
    }

    /// Whether nothing would be lost with the record.
    pub fn is_spent(&self, now: Timestamp) -> bool {
        !self.has_live_owner()
            && self.revoked.is_none()
            && !self.has_tokens()
            && !self.is_released(now)
            && !self.is_contested(now)
    }

    /// Whether someone who may no longer have the name could still hold a valid certificate for it.
    pub fn is_contested(&self, now: Timestamp) -> bool {
        let mut ends: Vec<Timestamp> =
            self.cut_off.iter().map(|entry| entry.expires_at).chain(self.unknown_cut_off_until).collect();
        if !self.has_live_owner() {
            ends.extend(self.certificates.iter().filter(|entry| entry.is_client()).map(|entry| entry.expires_at));
            ends.extend(self.adopted_at.and_then(|at| at.checked_add(LONGEST_UNKNOWN).ok()));
        }
        ends.into_iter().any(|end| now < end)
    }

    pub fn check_not_revoked(&self, name: &NodeName) -> Result<(), Refusal> {
        let detail = format!("The node {name} is revoked. Only `node-authorizer nodes release {name}` ends that.");
        self.revoked.as_ref().map_or(Ok(()), |change| Err(Refusal::new(Reason::Revoked, detail).because(&change.note)))
    }

    /// `sha256` is the certificate's fingerprint.
    pub fn holder(&self, sha256: &str) -> Holder {
        let is_it = |entry: &&CertificateEntry| !sha256.is_empty() && entry.sha256 == sha256;
        // Another node's certificate counts only once there is reason to think that our owner has gone.
        let counts = |entry: &&CertificateEntry| entry.usage != FOREIGN || !self.has_live_owner() || self.is_absent();
        match self.certificates.iter().find(is_it).filter(counts) {
            _ if self.cut_off.iter().any(|entry| is_it(&entry)) => Holder::Former,
            Some(entry) if entry.usage == FOREIGN => Holder::Other,
            Some(_) if self.has_live_owner() => Holder::Owner,
            Some(_) => Holder::Former,
            None if self.adopted_at.is_some() && !self.is_contested(Timestamp::now()) && self.has_live_owner() => {
                Holder::Owner
            }
            None => Holder::Unknown,
        }
    }

    /// Why the API server should refuse a request from this node with this certificate.
    pub fn denial(&self, sha256: Option<&str>, now: Timestamp) -> Option<&'static str> {
        match sha256.map(|sha256| self.holder(sha256)) {
            _ if self.revoked.is_some() => Some("the node is revoked"),
            Some(Holder::Former) => Some("this certificate was issued to a machine that no longer has the node's name"),
            // A list of bad fingerprints is not enough. Anyone can give a certificate another one and leave it valid,
            // by adding bytes after its signature, or by negating the `s` of an ECDSA signature.
            Some(Holder::Unknown) if self.is_contested(now) => {
                Some("this name has had an earlier owner, and this certificate is not on its record")
            }
            _ => None,
        }
    }

    /// Gives the name to a machine and its secret. Whatever was issued under another of either is cut off.
    pub(super) fn hand_to(&mut self, machine: &str, secret: Option<&JoinSecret>, now: Timestamp) {
        self.claim_foreign();
        self.cut_off_certificates(now);
        if self.machine != machine {
            (self.machine, self.joined_at) = (machine.to_owned(), Some(now));
        }
        self.secret_hash = secret.map(|secret| self.hash(secret)).unwrap_or_default();
        self.may_repeat = secret.is_none();
    }

    /// Gives a record that has no secret its first. Returns whether it now has this one.
    pub fn bind(&mut self, secret: &JoinSecret) -> bool {
        if self.secret_hash.is_empty() && !self.is_voided(&self.machine, secret) {
            (self.secret_hash, self.may_repeat) = (self.hash(secret), false);
        }
        self.has_secret(secret)
    }

    /// Takes a running node's machine as the owner, with no secret, and with certificates that we have never seen.
    pub fn adopt(&mut self, grant: &Grant, change: Change) {
        self.vacate(change.at);
        self.claim_foreign();
        self.machine = grant.machine().facts().id.clone();
        (self.joined_at, self.adopted_at) = (Some(change.at), Some(change.at));
        self.describe(grant);
        self.log(change);
    }

    /// Notes what has just been learnt of the owner.
    pub(super) fn describe(&mut self, grant: &Grant) {
        let machine = grant.machine();
        self.authorizer = machine.authorizer().to_owned();
        self.rule = grant.rule().to_owned();
        self.provider_id = machine.facts().provider_id.to_string();
        self.source_address = grant.caller().map(|caller| caller.to_string()).unwrap_or_default();
        self.proven = machine.proven().clone();
        (self.started_at, self.absent_since, self.gone_at) = (machine.facts().started_at, None, None);
    }

    /// Notes what the cloud says of the owner. One that was only absent, and turns up again, gets everything back.
    pub fn observe(&mut self, presence: Presence, now: Timestamp) {
        match presence {
            Presence::Present => (self.absent_since, self.gone_at) = (None, None),
            Presence::Absent if self.gone_at.is_none() => _ = self.absent_since.get_or_insert(now),
            Presence::Absent => {}
            Presence::Gone => self.mark_gone(now),
        }
    }

    /// Cuts the owner's certificates off, and frees the name.
    pub fn mark_gone(&mut self, now: Timestamp) {
        self.gone_at.get_or_insert(now);
        self.end_token();
    }

    pub fn revoke(&mut self, change: Change) {
        (self.revoked, self.released_until) = (Some(change.clone()), None);
        self.end_token();
        self.log(change);
    }

    /// Ends a revocation, and until `until` lifts the join window and lets the owner pick a new secret.
    pub fn release(&mut self, until: Timestamp, change: Change) {
        (self.revoked, self.released_until) = (None, Some(until));
        self.log(change);
    }

    /// Leaves the name with no owner. The provider ID stays, to tell the Node that the owner left.
    pub fn vacate(&mut self, now: Timestamp) {
        self.cut_off_certificates(now);
        if !std::mem::take(&mut self.machine).is_empty() {
            self.gone_at.get_or_insert(now);
        }
        self.secret_hash.clear();
    }

    /// For after a theft: no certificate that exists now works again, and neither does the secret.
    pub fn void(&mut self, now: Timestamp) {
        // With no owner, we have never seen what the thief holds.
        if self.machine.is_empty() {
            self.unknown_cut_off_until = now.checked_add(LONGEST_UNKNOWN).ok();
        }
        self.claim_foreign();
        self.cut_off_certificates(now);
        let hash = std::mem::take(&mut self.secret_hash);
        if !hash.is_empty() && !self.voided_secrets.contains(&hash) {
            self.voided_secrets.push(hash);
        }
        self.voided_secrets.drain(..self.voided_secrets.len().saturating_sub(LONGEST_HISTORY));
    }

    /// Counts other nodes' certificates as the owner's from now on.
    fn claim_foreign(&mut self) {
        for entry in self.certificates.iter_mut().filter(|entry| entry.usage == FOREIGN) {
            entry.usage = "client".to_owned();
        }
    }

    fn cut_off_certificates(&mut self, now: Timestamp) {
        self.may_repeat = false;
        self.end_token();
        self.cut_off.extend(
            self.certificates.extract_if(.., |entry| entry.usage != FOREIGN).filter(CertificateEntry::is_client),
        );
        if self.adopted_at.take().is_some() {
            self.unknown_cut_off_until = now.checked_add(LONGEST_UNKNOWN).ok();
        }
    }

    /// Adds a certificate that the controller manager signed, beside the one that it descends from: the one that
    /// asked for it, or the key that a token was pinned to. Returns false if it should have one, and that is not here.
    pub fn add_descendant(&mut self, entry: &CertificateEntry, asked_by: Option<&str>, key_sha256: &str) -> bool {
        let is_pinned =
            |entries: &[CertificateEntry]| entries.iter().any(|entry| entry.key_sha256.as_deref() == Some(key_sha256));
        let holder = match asked_by {
            _ if self.certificates.iter().chain(&self.cut_off).any(|known| known.sha256 == entry.sha256) => {
                return true;
            }
            Some(sha256) => self.holder(sha256),
            None if is_pinned(&self.cut_off) => Holder::Former,
            None if is_pinned(&self.certificates) => Holder::Owner,
            None if !self.has_live_owner() => Holder::Other,
            // Someone else approved it, perhaps for the owner's token.
            None => {
                self.may_repeat = false;
                return true;
            }
        };
        // The certificates of an owner that is only taken for gone stay its own, in case it turns up.
        let is_owners = asked_by.is_some_and(|sha256| self.certificates.iter().any(|entry| entry.sha256 == sha256));
        let (entries, usage) = match holder {
            Holder::Unknown => return false,
            Holder::Former if !is_owners => (&mut self.cut_off, "client"),
            Holder::Owner | Holder::Former => (&mut self.certificates, "client"),
            Holder::Other => (&mut self.certificates, FOREIGN),
        };
        entries.retain(|known| known.expires_at > Timestamp::now());
        match entries.len() {
            ..MOST_CERTIFICATES => entries.push(CertificateEntry { usage: usage.to_owned(), ..entry.clone() }),
            // It stays unknown, and all that matters then is how long it could be in use.
            _ => entries
                .iter_mut()
                .rfind(|last| last.is_client())
                .into_iter()
                .for_each(|last| last.expires_at = last.expires_at.max(entry.expires_at)),
        }
        true
    }

    /// Adds a certificate that another node got for the name with a token that is not ours, as when kubeadm joins a
    /// control-plane node under the name of a worker that has just died.
    pub fn add_foreign(&mut self, entry: &CertificateEntry, filed_at: Timestamp) {
        self.may_repeat = false;
        // An earlier one is how a node that was then adopted had joined.
        if self.joined_at <= Some(filed_at) {
            self.add_once(CertificateEntry { usage: FOREIGN.to_owned(), ..entry.clone() });
        }
    }

    /// Adds a renewal from before Kubernetes 1.32, which does not say which certificate asked. It is taken for the
    /// owner's, or the owner would be a stranger once the cluster is upgraded.
    pub fn add_anonymous_renewal(&mut self, entry: &CertificateEntry) {
        if self.revoked.is_some() {
            return;
        }
        if self.has_live_owner() {
            self.add_once(entry.clone());
        } else if self.certificates.iter().any(|known| known.usage == FOREIGN) {
            self.add_once(CertificateEntry { usage: FOREIGN.to_owned(), ..entry.clone() });
        }
    }

    fn add_once(&mut self, entry: CertificateEntry) {
        if !self.is_full() && self.certificates.iter().chain(&self.cut_off).all(|known| known.sha256 != entry.sha256) {
            self.certificates.push(entry);
        }
    }

    /// Combines this with another copy of the name's record. The one that changed later wins, but no fingerprint
    /// is lost, and neither is a revocation that no later release ended.
    pub fn merge(&mut self, mut other: Self, now: Timestamp) {
        // Only this copy's tokens can have Secrets.
        (other.token, other.replaced_tokens) = (None, Vec::new());
        let is_same_holder =
            self.machine == other.machine && (self.secret_hash == other.secret_hash || self.adopted_at.is_some());
        // Times are to the second. Within one, the copy that has cut off the other's certificates came later.
        let succeeds = |one: &Self, two: &Self| two.certificates.iter().any(|entry| one.cut_off.contains(entry));
        if (other.changed_at(), succeeds(&other, self)) > (self.changed_at(), succeeds(self, &other)) {
            self.end_token();
            other.replaced_tokens = std::mem::take(&mut self.replaced_tokens);
            other.owned_since_generation = self.owned_since_generation;
            std::mem::swap(self, &mut other);
        }
        self.may_repeat &= other.may_repeat || !is_same_holder;
        if !is_same_holder {
            other.cut_off_certificates(now);
        } else if self.secret_hash.is_empty() && !self.voided_secrets.contains(&other.secret_hash) {
            self.secret_hash = other.secret_hash;
        }
        for (own, more) in [(&mut self.certificates, other.certificates), (&mut self.cut_off, other.cut_off)] {
            let new: Vec<_> = more.into_iter().filter(|entry| !own.contains(entry)).collect();
            own.extend(new);
        }
        other.voided_secrets.retain(|hash| !self.voided_secrets.contains(hash));
        self.voided_secrets.extend(other.voided_secrets);
        if self.voided_secrets.contains(&self.secret_hash) {
            self.void(now);
        }
        self.unknown_cut_off_until = self.unknown_cut_off_until.max(other.unknown_cut_off_until);
        let is_ended =
            |revoked: &Change| self.history.iter().any(|change| change.action == "release" && change.at >= revoked.at);
        if let Some(revoked) = other.revoked.filter(|revoked| self.revoked.is_none() && !is_ended(revoked)) {
            self.revoke(revoked);
        }
    }

    pub fn drop_expired(&mut self, now: Timestamp) {
        self.certificates.retain(|certificate| certificate.expires_at > now);
        self.cut_off.retain(|certificate| certificate.expires_at > now);
    }

    pub(super) fn end_token(&mut self) {
        self.replaced_tokens.extend(self.token.take());
    }

    pub fn forget_token(&mut self, id: &str) {
        self.token.take_if(|token| token.id == id);
        self.replaced_tokens.retain(|token| token.id != id);
    }

    pub fn log(&mut self, change: Change) {
        self.history.push(change);
        self.history.drain(..self.history.len().saturating_sub(LONGEST_HISTORY));
    }

    /// An import is no news in itself, or a second import of a later file would lose to the first.
    fn changed_at(&self) -> Option<Timestamp> {
        let changes = self.history.iter().filter(|change| change.action != "import");
        changes.map(|change| change.at).max().max(self.last_join_at)
    }

    fn hash(&self, secret: &JoinSecret) -> String {
        hash(&self.machine, secret)
    }
}

/// Salted, so that two machines from one image with one secret do not show it.
fn hash(machine: &str, secret: &JoinSecret) -> String {
    format!("sha256:{}", sha256_hex(format!("{machine}\n{}", secret.expose()).as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_from_the_same_second_wins_a_merge_from_either_side() {
        let now = Timestamp::now();
        let entry = CertificateEntry { usage: "client".into(), sha256: "first".into(), ..CertificateEntry::default() };
        let first =
            Record { machine: "first".into(), last_join_at: Some(now), certificates: vec![entry], ..Record::default() };
        let mut second = first.clone();
        second.hand_to("second", None, now);
        for (mut own, other) in [(first.clone(), second.clone()), (second, first)] {
            own.merge(other, now);
            assert_eq!((own.machine.as_str(), own.holder("first")), ("second", Holder::Former));
        }
    }
}
