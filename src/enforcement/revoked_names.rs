//! The names that the admission policy lists, and what a name's record means for that list.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::RwLock;

use crate::ledger::{NameState, Rejection, Standing};
use crate::wire::{NodeName, Refusal};

/// Each name, with the time of its revocation.
pub type RevokedNames = BTreeMap<String, Timestamp>;

/// A change to one name. Each has the time of a revocation, so that a writer who lags cannot undo a later one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    Add(Timestamp),
    /// Removes the name, unless it was revoked after this time.
    Remove(Timestamp),
}

/// How the list and a record compare.
#[derive(Debug, PartialEq)]
pub enum Listing {
    Right,
    Needs(Edit),
    /// The name is listed, but its record shows neither that revocation nor a release. It stays listed, since the
    /// record has probably been lost.
    WithoutRecord,
}

/// The list as this replica has last seen it. It is `None` until the policy has been read.
#[derive(Default)]
pub struct ListedNames(RwLock<Option<Arc<RevokedNames>>>);

impl Listing {
    pub fn of(listed: Option<Timestamp>, state: Option<&NameState>, now: Timestamp) -> Self {
        let revocation = state.and_then(|state| state.revocation_with_live_certificates(now));
        match (revocation, listed, state) {
            (Some(change), ..) if listed < Some(change.at) => Self::Needs(Edit::Add(change.at)),
            (Some(_), ..) | (None, None, _) => Self::Right,
            (None, Some(at), Some(state))
                if state.revocation().is_some_and(|expired| expired.at >= at)
                    || Standing::of(state).is_released_since(at) =>
            {
                Self::Needs(Edit::Remove(at))
            }
            (None, Some(_), _) => Self::WithoutRecord,
        }
    }
}

impl ListedNames {
    pub fn get(&self) -> Option<Arc<RevokedNames>> {
        self.0.read().clone()
    }

    /// Returns the earlier list.
    pub fn replace(&self, names: Arc<RevokedNames>) -> Option<Arc<RevokedNames>> {
        self.0.write().replace(names)
    }

    /// Whether the name is listed, and its record, if any, shows no release since. So a revocation also holds if its
    /// record is lost, or has not been read yet.
    pub fn revokes(&self, name: &str, standing: Option<&Standing>) -> bool {
        let listed = self.0.read().as_ref().and_then(|names| names.get(name).copied());
        listed.is_some_and(|at| !standing.is_some_and(|standing| standing.is_released_since(at)))
    }

    pub fn check_join(&self, name: &NodeName, state: Option<&NameState>) -> Result<(), Refusal> {
        let note = "the admission policy lists the name, though its record shows no revocation";
        if self.revokes(name.as_str(), None) && self.revokes(name.as_str(), state.map(Standing::of).as_ref()) {
            return Err(Rejection::Revoked { note: note.to_owned() }.into_refusal(name));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Edit::{Add, Remove};
    use super::Listing::{Needs, Right, WithoutRecord};
    use super::*;
    use crate::ledger::NodeJoin;

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(number * 86_400).unwrap()
    }

    #[test]
    fn a_name_leaves_by_a_release_or_by_expiry_and_never_for_want_of_a_record() {
        let revoked = json!({"machine": "m", "revoked": {"at": day(10)}});
        let long_lived = json!({"machine": "m", "revoked": {"at": day(10)}, "certificates": [{"expiresAt": day(900)}]});
        let released = |at| json!({"machine": "m", "history": [{"action": "release", "at": day(at)}]});
        for (record, listed, today, expected) in [
            (&revoked, None, 11, Needs(Add(day(10)))),
            (&revoked, Some(5), 11, Needs(Add(day(10)))),
            (&revoked, Some(10), 509, Right),
            (&revoked, Some(10), 510, Needs(Remove(day(10)))),
            (&revoked, None, 510, Right),
            (&revoked, Some(505), 510, WithoutRecord),
            (&long_lived, Some(10), 899, Right),
            (&long_lived, Some(10), 900, Needs(Remove(day(10)))),
            (&released(10), Some(10), 11, Needs(Remove(day(10)))),
            (&released(10), None, 11, Right),
            (&released(9), Some(10), 11, WithoutRecord),
            (&json!({"machine": "m"}), Some(10), 11, WithoutRecord),
            (&Value::Null, Some(10), 9000, WithoutRecord),
        ] {
            let object = serde_json::from_value::<NodeJoin>(json!({"metadata": {}, "spec": record})).ok();
            assert_eq!(object.is_none(), record.is_null());
            let listing = Listing::of(listed.map(day), object.as_ref().map(NodeJoin::state), day(today));
            assert_eq!(listing, expected, "{record} {listed:?} {today}");
        }
    }
}
