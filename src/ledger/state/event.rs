//! Everything that can happen to a name, what must then be done elsewhere, and why an event can be rejected.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;

use super::approvals::{Exclusion, NameApproval};
use super::entries::{CertificateEntry, Change, Details, TokenEntry};
use super::exposure::Exposure;
use super::name::{NameState, OwnerVersion};
use crate::machine::Presence;
use crate::pki::CaUse;
use crate::policy::ComputedLabels;
use crate::wire::{Fingerprint, JoinSecret, NodeName, Reason, Refusal};

pub enum Event {
    Join(Join),
    /// A node shows this client certificate and a join secret. If the record has one of the two, it gains the other.
    Bind {
        secret: JoinSecret,
        certificate: CertificateEntry,
    },
    /// A token is used to ask for a certificate.
    UseToken(TokenUse),
    /// The Secrets of the tokens with these IDs no longer exist.
    ForgetTokens(Vec<String>),
    /// Certificates for the name have been signed, other than in a join's own write.
    AddCertificates {
        entries: Vec<CertificateEntry>,
        lineage: Lineage,
        /// The ID of their CA.
        issuer: Option<String>,
    },
    /// The holder of the client certificate with this fingerprint says which CAs it uses.
    ReportCas {
        sha256: String,
        cas: CaUse,
    },
    /// The Node has been read for an owner that awaits its kubelet.
    SeeNode {
        owner: OwnerVersion,
        node: NodeSummary,
    },
    /// The cloud has answered about the owner.
    Observe {
        owner: OwnerVersion,
        presence: Presence,
    },
    /// The owner has been absent since this time, which is long enough for it to count as gone.
    AcceptAbsence {
        owner: OwnerVersion,
        since: Timestamp,
    },
    /// The admin says that an absent owner is gone.
    ConfirmGone(Change),
    Revoke(Change),
    /// More has been found of what a revoked node could reach.
    AddExposure(Exposure),
    Release(Release),
    /// A running node's machine becomes the owner, with no secret and with certificates that we have never seen.
    Adopt {
        machine: String,
        details: Details,
        /// Absent if a rule adopts it.
        change: Option<Change>,
    },
    /// Addresses are pinned to the name, or freed. `change` is set if the admin does so.
    SetAddresses {
        add: BTreeSet<IpAddr>,
        remove: BTreeSet<IpAddr>,
        change: Option<Change>,
    },
    /// The admin lets a machine have the name. An earlier approval is replaced.
    Approve(Box<NameApproval>, Change),
    /// This machine's approval is taken back. `change` is absent if the machine has joined under another name.
    WithdrawApproval(Fingerprint, Option<Change>),
    /// The admin rejects a machine that is not the owner.
    Exclude(Box<Exclusion>),
    /// The admin cuts off the owner, or else the approved machine, and keeps it out for good.
    Retire(Change),
    /// The machine with this key has joined although it is excluded, as after a restore.
    Expel(String),
    /// The admin ends the exclusion of the machine that the change names.
    Readmit(Change),
    /// An approval or a rejection comes from the list in which an earlier release kept them. It is applied only once.
    CarryOver(Box<Event>, Change),
    /// Approvals and rejections that have lapsed are removed.
    DropLapsed,
    /// The admin puts the owner under the rule that matches it now, with the labels that this rule computes.
    Move {
        owner: OwnerVersion,
        rule: String,
        labels: ComputedLabels,
        change: Change,
    },
    /// The owner's rule computes labels that it does not have yet. Those that it has keep their values.
    AddLabels {
        owner: OwnerVersion,
        rule: String,
        labels: ComputedLabels,
    },
    /// Another copy of the record is merged in.
    Import {
        copy: Box<NameState>,
        change: Change,
    },
    /// The owner turns out to have an older record under another name.
    Withdraw,
    /// Asks for the record to be removed, if nothing needs it. `node` is the Node of that name.
    Collect {
        node: Option<NodeSummary>,
    },
}

/// A machine that policy has admitted asks for the name. Only the ledger makes one, and only from a `Grant`.
pub struct Join {
    pub(in crate::ledger) machine: String,
    pub(in crate::ledger) details: Details,
    /// Absent for a protocol that has no join secret.
    pub(in crate::ledger) secret: Option<JoinSecret>,
    pub(in crate::ledger) is_within_join_window: bool,
    pub(in crate::ledger) allows_new_secret_after_restart: bool,
    pub(in crate::ledger) allows_new_secret_after_reinstall: bool,
    pub(in crate::ledger) issuance: Issuance,
    /// The lifetime of what is issued.
    pub(in crate::ledger) lifetime: Duration,
    /// The Node of that name. It matters only if the machine is not the owner yet, or the join is relayed.
    pub(in crate::ledger) node: Option<NodeSummary>,
    pub(in crate::ledger) may_delete_stale_node: bool,
}

impl Join {
    /// Whether it asks for certificates with no join secret, as kops's nodeup does. Another server then signs them.
    pub(super) fn is_relayed(&self) -> bool {
        self.secret.is_none() && matches!(self.issuance, Issuance::Certificates(_))
    }
}

/// What a join hands out, as the ledger records it.
#[derive(Clone)]
pub enum Issuance {
    /// Empty if they are signed only after the claim, and added by [`Event::AddCertificates`].
    Certificates(Vec<CertificateEntry>),
    Token(TokenEntry),
}

#[derive(Clone)]
pub struct TokenUse {
    pub id: String,
    pub key_sha256: String,
    /// When the API server received the CSR.
    pub filed_at: Timestamp,
    /// The Node's latest heartbeat.
    pub heartbeat: Option<Timestamp>,
}

/// How a certificate came to be signed, which decides whose it is.
#[derive(Clone)]
pub enum Lineage {
    /// We asked for it, after this join.
    Join(OwnerVersion),
    /// A node renewed the certificate with this fingerprint.
    Renewal(String),
    /// A node renewed, and the API server did not say with which certificate, as before Kubernetes 1.32.
    AnonymousRenewal,
    /// It was asked for with a bootstrap token that is not ours, such as kubeadm's.
    OtherToken { filed_at: Timestamp },
    /// All that is known is the hash of its key, to which one of our tokens may have been pinned.
    Key(String),
    /// We signed it for one of our tokens, which the same change pins to its key.
    Token(TokenUse),
}

pub struct Release {
    /// The end of the window in which the owner may bring a new secret. With none, the release only ends a revocation.
    pub until: Option<Timestamp>,
    /// Void every certificate that exists now, and the join secret.
    pub cut_off: bool,
    /// Forget the owner.
    pub vacate: bool,
    pub change: Change,
}

/// What the ledger needs to know of a Node object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSummary {
    pub uid: Option<String>,
    pub created_at: Option<Timestamp>,
    pub provider_id: Option<String>,
    pub is_control_plane: bool,
    pub has_had_kubelet: bool,
    /// When a kubelet last reported, by its own clock.
    pub heartbeat: Option<Timestamp>,
}

/// Work that follows from a decision, and that the caller does.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::enum_variant_names, reason = "each is a deletion, and the reader should see that")]
pub enum Effect {
    /// Delete the earlier owner's Node, before the new state is stored.
    DeleteNode { uid: Option<String> },
    /// Delete the Secret of the token with this ID, after the new state is stored.
    DeleteTokenSecret(String),
    /// Delete the record, and store nothing.
    DeleteRecord,
}

/// Why an event changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum Rejection {
    NoRecord,
    Revoked {
        note: String,
    },
    SecretVoided,
    Excluded {
        is_retired: bool,
        note: String,
    },
    /// The approval that the machine was admitted by has been used or taken back.
    NotApproved,
    AlreadyJoined,
    /// The owner asks again with no join secret, after its kubelet has reported.
    AlreadyRegistered,
    NameInUse {
        why: String,
    },
    /// A Node has the name, and no record shows that it was left by a machine that is gone.
    NodeInTheWay {
        why: &'static str,
    },
    JoinWindowClosed,
    TooManyCredentials {
        live: usize,
        wait: Duration,
    },
    /// The certificate that was shown, or that asked for a renewal, is not the owner's.
    NotOnRecord,
    /// The token is not one of this name's.
    UnknownToken,
    TokenEnded,
    TokenExpired,
    TokenAlreadyUsed,
    RecordFull,
    TooManyAddresses,
    NotAbsent,
    NotRevoked,
    /// The name has had another join since its owner was judged.
    OwnerChanged,
    StillNeeded,
}

impl From<&Exclusion> for Rejection {
    fn from(exclusion: &Exclusion) -> Self {
        Self::Excluded { is_retired: exclusion.is_retirement(), note: exclusion.change.note.clone() }
    }
}

impl Rejection {
    /// The answer for a machine whose own request was rejected.
    pub fn into_refusal(self, name: &NodeName) -> Refusal {
        let release = format!("`node-authorizer nodes release {name}`");
        match self {
            Self::Revoked { note } => {
                Refusal::new(Reason::Revoked, format!("The node {name} is revoked. Only {release} ends that."))
                    .because(note)
            }
            Self::Excluded { is_retired: true, note } => {
                Refusal::new(Reason::Revoked, format!("The admin has retired this machine, which was {name}."))
                    .because(note)
            }
            Self::Excluded { note, .. } => {
                Refusal::new(Reason::ApprovalRejected, "The admin has rejected this machine.").because(note)
            }
            Self::NotApproved => {
                Refusal::new(Reason::ApprovalPending, "This machine's approval has just been used or taken back.")
            }
            Self::SecretVoided => Refusal::new(
                Reason::SecretVoided,
                "The admin has voided this join secret. Make a new one: node-join does so by itself.",
            ),
            Self::AlreadyJoined => {
                let detail = format!(
                    "This machine has joined before, and not with this join secret. If it has lost its secret, the \
                     admin runs {release}."
                );
                Refusal::new(Reason::AlreadyJoined, detail)
            }
            Self::AlreadyRegistered => {
                let detail = format!(
                    "This machine has joined before, and keeps the certificates that it has. If it has lost them, the \
                     admin runs {release}."
                );
                Refusal::new(Reason::AlreadyRegistered, detail)
            }
            Self::NameInUse { why } => {
                let detail = format!(
                    "Another machine has the name {name}. Try again: it passes on once that one is gone. Where no \
                     cloud can say so, the admin runs {release}."
                );
                Refusal::new(Reason::NameInUse, detail).because(why).after(Duration::from_secs(10))
            }
            Self::NodeInTheWay { why } => {
                let detail = format!(
                    "A Node named {name} exists already. If its machine is gone, or is this one with a new disk, the \
                     admin runs `kubectl delete node {name}`. Then try again."
                );
                Refusal::new(Reason::NameInUse, detail).because(why).after(Duration::from_secs(10))
            }
            Self::JoinWindowClosed => {
                let detail = format!(
                    "This machine started too long ago for a first join. Stop and start it, or have the admin run \
                     {release}."
                );
                Refusal::new(Reason::JoinWindowClosed, detail)
            }
            Self::TooManyCredentials { live, wait } => {
                let detail =
                    format!("This machine already has {live} live credentials. Find out why it keeps asking for more.");
                Refusal::new(Reason::RateLimited, detail).after(wait)
            }
            Self::NotOnRecord => Refusal::new(
                Reason::NotAdopted,
                format!(
                    "This certificate is not on record for {name}. Run `node-join --force` on the node, to join again."
                ),
            ),
            Self::NoRecord => {
                let detail = format!(
                    "This certificate is not on record for {name}. The admin runs `node-authorizer nodes adopt {name}`."
                );
                Refusal::new(Reason::NotAdopted, detail)
            }
            // A machine's own request never causes these rejections.
            Self::UnknownToken
            | Self::TokenEnded
            | Self::TokenExpired
            | Self::TokenAlreadyUsed
            | Self::RecordFull
            | Self::TooManyAddresses
            | Self::NotAbsent
            | Self::NotRevoked
            | Self::OwnerChanged
            | Self::StillNeeded => Refusal::outage(Reason::ServerError, format_args!("{self:?}")),
        }
    }
}
