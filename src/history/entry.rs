//! One line of the history, and how such lines are read from a record.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::ledger::{Action, Change, NodeJoin};
use crate::pki::sha256;
use crate::wire::Fingerprint;

pub const JOIN: &str = "join";
/// A rule has put a Node on record.
pub const ADOPT_BY_RULE: &str = "adopt-by-rule";
pub const CONFIG: &str = "config";
pub const DELETE: &str = "delete";
/// Something may be missing from this time on.
pub const GAP: &str = "gap";

/// Every action that an entry can have, other than a gap.
pub const ACTIONS: [&str; 18] = [
    JOIN,
    ADOPT_BY_RULE,
    CONFIG,
    DELETE,
    "revoke",
    "release",
    "adopt",
    "confirm-gone",
    "import",
    "move",
    "address",
    "approve",
    "enroll",
    "withdraw",
    "reject",
    "retire",
    "readmit",
    "edit",
];

/// It stands for the importer of an entry that came with a restored record.
pub const RESTORE: &str = "a restore";

/// A record that is created with entries older than this has been restored from a backup. The chart's admission policy
/// has the same limit, and does not check who such entries name.
const RESTORED_AFTER: SignedDuration = SignedDuration::from_mins(10);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub at: Timestamp,
    pub action: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub machine: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rule: String,
    /// The admin who acted, or who approved a machine that has joined.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub by: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// Set if the entry came from a backup, so that only this user vouches for it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub imported_by: String,
}

impl Entry {
    pub fn new(at: Timestamp, action: &str, detail: String) -> Self {
        Self { at, action: action.to_owned(), detail, ..Self::default() }
    }

    /// Whether a machine caused it. Those are kept apart, so that no number of them pushes an admin's action out.
    pub fn is_of_a_machine(&self) -> bool {
        [JOIN, ADOPT_BY_RULE].contains(&self.action.as_str())
    }

    /// It is the same on every replica, and leaves out what a later change to the record can alter.
    pub fn id(&self) -> u64 {
        let own = match self.action.as_str() {
            JOIN | ADOPT_BY_RULE => [""; 3],
            // Only one replica learns who has deleted a record.
            DELETE => [&self.detail, "", ""],
            _ => [&self.detail, self.by.as_str(), &self.reason],
        };
        let at = (self.action != DELETE).then_some(self.at);
        // Two approvals of one name can differ only in their machines.
        let machine =
            self.machine.parse::<Fingerprint>().is_ok_and(|it| it.as_str() == self.machine && !self.is_of_a_machine());
        let machine = machine.then_some(&self.machine);
        let digest = sha256(serde_json::json!([at, self.action, self.node, machine, own]).to_string().as_bytes());
        digest.as_ref().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }

    /// Every entry that a record shows: its latest join or adoption, and the admins' changes.
    pub fn all_in(record: &NodeJoin) -> Vec<Self> {
        let state = record.state();
        let details = state.details();
        let of_owner = |at: Timestamp, action: &str| {
            let is_owners = state.joined_at().is_some_and(|since| since <= at);
            let restored = record.created_at().filter(|created| created.duration_since(at) > RESTORED_AFTER);
            Self {
                node: record.name().to_owned(),
                machine: state.machine().filter(|_| is_owners).unwrap_or_default().to_owned(),
                rule: details.filter(|_| is_owners).map(|details| details.rule.clone()).unwrap_or_default(),
                imported_by: restored.map(|_| RESTORE.to_owned()).unwrap_or_default(),
                ..Self::new(at, action, String::new())
            }
        };
        let import = state.history().iter().rposition(|change| change.action == Action::Import);
        let importer = import.and_then(|index| state.history().get(index));
        let mut all = Vec::new();
        for (index, Change { at, action, by, note, detail, machine, .. }) in state.history().iter().enumerate() {
            let mut entry = of_owner(*at, &action.to_string());
            (entry.by, entry.reason) = (by.clone(), note.clone());
            entry.detail.clone_from(detail);
            entry.machine = if machine.is_empty() { entry.machine } else { machine.clone() };
            importer.filter(|_| Some(index) < import).inspect(|it| entry.imported_by.clone_from(&it.by));
            all.push(entry);
        }
        let adoption = state.owner().filter(|owner| owner.is_adopted_by_rule()).and(state.joined_at());
        let mut latest =
            state.last_join_at().map(|at| of_owner(at, JOIN)).or(adoption.map(|at| of_owner(at, ADOPT_BY_RULE)));
        if let Some((entry, details)) = latest.as_mut().zip(details) {
            details.proven.approved_by().unwrap_or_default().clone_into(&mut entry.by);
            entry.detail = details.source_address.map(|address| format!("from {address}")).unwrap_or_default();
            importer.filter(|it| entry.at < it.at).inspect(|it| entry.imported_by.clone_from(&it.by));
            // A name that has been vacated has forgotten its machine, but the change that vacated it has not.
            let vacated = state.history().iter().find(|it| {
                it.at >= entry.at && matches!(it.action, Action::Release | Action::Retire) && !it.machine.is_empty()
            });
            vacated.filter(|_| entry.machine.is_empty()).inspect(|it| entry.machine.clone_from(&it.machine));
        }
        all.extend(latest);
        all
    }
}
