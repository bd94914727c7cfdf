//! A node's present state, in a sentence for the admin.

use jiff::Timestamp;

use crate::ledger::{Change, NodeJoin};

/// It is `None` for a node that has joined and is in good standing, since its latest decision says that.
pub fn describe(record: &NodeJoin, now: Timestamp) -> Option<String> {
    let (name, state) = (record.name(), record.state());
    let who = |Change { by, at, note, .. }: &Change| {
        let by = if by.is_empty() { String::new() } else { format!(" by {by}") };
        format!("{by} at {at:.0}{}", if note.is_empty() { String::new() } else { format!(" ({note})") })
    };
    if let Some(change) = state.revocation() {
        return Some(format!("{name} was revoked{}. `node-authorizer nodes release {name}` ends that.", who(change)));
    } else if let Some(approval) = state.approval(now) {
        return Some(format!(
            "{} has approved {} as {name}, and it has not joined yet.",
            approval.by, approval.fingerprint
        ));
    }
    match state.owner() {
        Some(owner) if owner.gone_at().is_some() => {
            Some(format!("The machine of {name} is gone, and the name is free."))
        }
        Some(_) if state.is_absent() => Some(format!("The cloud no longer lists the machine of {name}.")),
        Some(_) if state.is_released(now) => {
            Some(format!("{name} is released, so its machine may join with a new secret."))
        }
        Some(owner) if owner.credential().is_none() => {
            Some(format!("{name} was adopted under the rule {}, and has not joined through us.", owner.details().rule))
        }
        Some(_) => None,
        None => Some(match state.exclusions(now).last() {
            Some(it) if it.is_retirement() => format!("The machine of {name} was retired{}.", who(&it.change)),
            Some(it) => format!("The machine {} was rejected{}.", it.change.machine, who(&it.change)),
            None => format!("No machine has the name {name}."),
        }),
    }
}
