//! The events that come after a join: a token is used, a certificate is signed, or a secret is bound.

use jiff::{SignedDuration, Timestamp};

use super::entries::{CertificateEntry, Usage};
use super::event::{Lineage, Rejection, TokenUse};
use super::name::{Holder, MOST_CERTIFICATES, NameState, Occupancy, Owner, OwnerSecret, hash_secret, lists};
use crate::wire::JoinSecret;

/// The cluster keeps a CSR for up to a day, and its certificate can be recorded until then.
const CSR_LIFETIME: SignedDuration = SignedDuration::from_hours(25);

/// The controller manager backdates a certificate by this much.
const LONGEST_BACKDATE: SignedDuration = SignedDuration::from_mins(5);

/// Which of a record's lists a certificate belongs in.
enum List {
    Owners,
    Foreign,
    CutOff,
}

impl NameState {
    /// The owner, if this certificate is its own and the name is not revoked.
    pub fn authenticate(&self, sha256: &str, now: Timestamp) -> Result<&Owner, Rejection> {
        if let Some(change) = self.revocation() {
            return Err(Rejection::Revoked { note: change.note.clone() });
        }
        self.owner().filter(|_| self.holder(sha256, now) == Holder::Owner).ok_or(Rejection::NotOnRecord)
    }
}

/// Gives an owner its first secret, or puts a certificate that we missed on the record of the secret's holder. A stolen
/// certificate must not be able to replace a secret.
pub(super) fn bind(
    state: &mut NameState,
    secret: &JoinSecret,
    certificate: &CertificateEntry,
    now: Timestamp,
) -> Result<(), Rejection> {
    // One from before the latest join may be an earlier owner's, or have been cut off unseen.
    let issued_at = certificate.valid_from.and_then(|from| from.checked_add(LONGEST_BACKDATE).ok());
    let is_renewal = |owner: &&Owner| owner.has_secret(secret) && issued_at > owner.latest_join_or_adoption();
    if let Some(owner) = state.active_owner().filter(is_renewal) {
        add(state, certificate, &Lineage::Join(owner.version()), None, now)?;
    }
    let owner = state.authenticate(&certificate.sha256, now)?;
    let hash = hash_secret(&owner.machine, secret);
    let is_first = owner.secret_hash().is_none() && !state.cut_off.secrets.contains(&hash);
    if !is_first && !owner.has_secret(secret) {
        return Err(Rejection::AlreadyJoined);
    }
    if let Some(owner) = state.owner_mut() {
        owner.secret = OwnerSecret::Bound(hash);
    }
    add(state, certificate, &Lineage::Renewal(certificate.sha256.clone()), None, now)
}

/// Pins a token to the CSR's key, unless it is pinned to another. The same key may ask again.
pub(super) fn use_token(state: &mut NameState, request: &TokenUse) -> Result<(), Rejection> {
    if state.ended_tokens.iter().any(|token| token.id == request.id) {
        return Err(Rejection::TokenEnded);
    }
    if state.is_full() {
        return Err(Rejection::RecordFull);
    }
    let is_revoked = state.revocation().is_some();
    let owner = state.owner_mut().ok_or(Rejection::UnknownToken)?;
    let token = owner.token.as_mut().filter(|token| token.id == request.id).ok_or(Rejection::UnknownToken)?;
    match &token.key_sha256 {
        // A record that was revoked by a direct edit still lists its token as live.
        _ if is_revoked => return Err(Rejection::TokenEnded),
        Some(key) if *key == request.key_sha256 => return Ok(()),
        Some(_) => return Err(Rejection::TokenAlreadyUsed),
        // Compare with the time at which the API server received the CSR, since it judges tokens by its own clock.
        None if token.expires_at < request.filed_at => return Err(Rejection::TokenExpired),
        None => {}
    }
    token.key_sha256 = Some(request.key_sha256.clone());
    token.earlier_heartbeat = request.heartbeat;
    // Add a placeholder with only the key, so that the certificate is recognised as the owner's once it is signed.
    owner.certificates.push(CertificateEntry {
        key_sha256: token.key_sha256.clone(),
        expires_at: token.expires_at.checked_add(CSR_LIFETIME).unwrap_or(token.expires_at),
        ..CertificateEntry::default()
    });
    owner.end_repeats();
    Ok(())
}

/// Records a certificate in the same list as the one that it descends from, so that both are cut off together.
pub(super) fn add(
    state: &mut NameState,
    entry: &CertificateEntry,
    lineage: &Lineage,
    issuer: Option<&String>,
    now: Timestamp,
) -> Result<(), Rejection> {
    if state.knows(&entry.sha256) {
        return Ok(());
    }
    if let Lineage::Token(request) = lineage {
        use_token(state, request)?;
    }
    let list = list_for(state, lineage, now)?;
    // A node of this name now has a certificate, perhaps by the owner's token, so an owner with no secret may not ask
    // again.
    if let Some(owner) = state.owner_mut().filter(|_| !matches!(list, Some(List::CutOff))) {
        owner.end_repeats();
    }
    match (list, &mut state.occupancy) {
        (Some(List::Owners), Occupancy::Owned(owner)) => {
            push(&mut owner.certificates, entry.clone(), now);
            // Only the node can say that it has stopped using an earlier CA.
            let cas = &mut owner.tenure.details.cas;
            cas.issuers.extend(issuer.filter(|_| !cas.trusts.is_empty()).cloned());
        }
        (Some(List::Foreign), _) => push(&mut state.foreign, entry.with_usage(Usage::Foreign), now),
        (Some(List::CutOff), _) if entry.is_client() => push(&mut state.cut_off.certificates, entry.clone(), now),
        _ => {}
    }
    Ok(())
}

/// Chooses the list for a new certificate. `None` means that the certificate is left unrecorded.
fn list_for(state: &NameState, lineage: &Lineage, now: Timestamp) -> Result<Option<List>, Rejection> {
    let has_live_owner = state.live_owner().is_some();
    let has_key =
        |entries: &[CertificateEntry], key: &String| entries.iter().any(|it| it.key_sha256.as_ref() == Some(key));
    Ok(match lineage {
        Lineage::Join(joined) => {
            let is_same = state.owner().is_some_and(|own| own.machine == joined.machine && own.secret == joined.secret);
            Some(if is_same { List::Owners } else { List::CutOff })
        }
        Lineage::Renewal(parent) if lists(&state.cut_off.certificates, parent) => Some(List::CutOff),
        // An owner that counts as gone keeps its certificates, in case it turns up again.
        Lineage::Renewal(parent) if lists(state.certificates(), parent) => Some(List::Owners),
        Lineage::Renewal(parent) => match state.holder(parent, now) {
            Holder::Owner => Some(List::Owners),
            Holder::Other => Some(List::Foreign),
            Holder::Former | Holder::Unknown => return Err(Rejection::NotOnRecord),
        },
        // Assume that the running node made an anonymous renewal. Otherwise its certificate would be unknown to us once
        // the cluster is upgraded and reports fingerprints.
        Lineage::AnonymousRenewal if state.revocation().is_some() => None,
        Lineage::AnonymousRenewal if has_live_owner => Some(List::Owners),
        Lineage::AnonymousRenewal => (!state.foreign.is_empty()).then_some(List::Foreign),
        // Ignore a request that was filed before the owner's tenure began. It is how an adopted node originally joined.
        Lineage::OtherToken { filed_at } => {
            (state.tenure().and_then(|tenure| tenure.joined_at) <= Some(*filed_at)).then_some(List::Foreign)
        }
        Lineage::Key(key) if has_key(&state.cut_off.certificates, key) => Some(List::CutOff),
        Lineage::Key(key) if has_key(state.certificates(), key) => Some(List::Owners),
        Lineage::Key(_) => (!has_live_owner).then_some(List::Foreign),
        Lineage::Token(request) => return list_for(state, &Lineage::Key(request.key_sha256.clone()), now),
    })
}

fn push(entries: &mut Vec<CertificateEntry>, entry: CertificateEntry, now: Timestamp) {
    entries.retain(|known| known.expires_at > now);
    if entries.len() < MOST_CERTIFICATES {
        entries.push(entry);
    } else if let Some(last) = entries.iter_mut().rfind(|last| last.is_client()) {
        // The list is full, so the certificate is not recorded. Extend the last entry, to remember how long it could be
        // in use.
        last.expires_at = last.expires_at.max(entry.expires_at);
    }
}
