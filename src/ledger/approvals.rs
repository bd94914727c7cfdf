//! Finds what the admin has decided about a machine, whichever record holds that.

use std::sync::Arc;

use super::approval_list::Approvals;
use super::object::NodeJoin;
use super::records::{Ledger, RecordError};
use super::state::{Action, Change, Enrolment, Event, Exclusion, NameApproval, key_of};
use super::store::StoreError;
use crate::wire::Fingerprint;

/// Each of these is a record's name, with what that record says.
#[derive(Default)]
pub struct MachineStatus {
    /// It is found only for a machine that has a fingerprint.
    pub joined: Option<Arc<NodeJoin>>,
    pub approval: Option<(String, NameApproval)>,
    pub exclusion: Option<(String, Exclusion)>,
}

impl MachineStatus {
    pub fn is_decided(&self) -> bool {
        self.approval.is_some() || self.exclusion.is_some() || self.joined.is_some()
    }
}

/// The record that holds the rejection of a machine which was never given a name.
pub fn rejection_record(fingerprint: &Fingerprint) -> String {
    format!("rejected.{fingerprint}")
}

impl Ledger {
    /// `key` is a fingerprint, or else a machine's ID. This makes no call, and may lag.
    pub fn status_of(&self, key: &str) -> Result<MachineStatus, StoreError> {
        let (mut status, now) = (MachineStatus::default(), self.now());
        let records = self.cache.read(|index| index.about(key))?.into_iter().map(|record| record.unpack());
        let records = records.collect::<Result<Vec<_>, _>>()?;
        let is_ended = |it: &Exclusion| records.iter().any(|record| record.state().has_approved_since(&it.change));
        for record in &records {
            let (name, state) = (|| record.name().to_owned(), record.state());
            let approval = state.approval(now).filter(|approval| approval.fingerprint.as_str() == key);
            status.approval = status.approval.or_else(|| Some((name(), approval?.clone())));
            let exclusion =
                state.exclusions(now).find(|exclusion| exclusion.change.machine == key && !is_ended(exclusion));
            status.exclusion = status.exclusion.or_else(|| Some((name(), exclusion?.clone())));
            if state.machine().is_some_and(|machine| key_of(machine) == key) {
                status.joined = Some(Arc::clone(record));
            }
        }
        Ok(status)
    }

    /// Removes an approval that has lapsed, or whose machine has joined under another name, and a rejection that has lapsed.
    /// It also takes the name from an owner that another record excludes.
    pub async fn reconcile_decisions(&self, record: &NodeJoin) -> Result<(), RecordError> {
        let (state, now) = (record.state(), self.now());
        if let Some(key) = state.machine().map(key_of)
            && self.status_of(&key)?.exclusion.is_some()
        {
            self.record(record.name(), &Event::Expel(key.clone())).await?;
            tracing::info!(target: "audit", node = record.name(), machine = key, action = "expel", "lifecycle");
        } else if let Some(NameApproval { fingerprint, .. }) = state.approval(now)
            && self.status_of(fingerprint.as_str()).map(|it| it.joined.is_some())?
        {
            self.record(record.name(), &Event::WithdrawApproval(fingerprint.clone(), None)).await?;
        } else if state.has_lapsed_entries(now) {
            self.record(record.name(), &Event::DropLapsed).await?;
        }
        Ok(())
    }

    /// Moves these machines' entries from the list of an earlier release to records. A rejection also stays in the list
    /// until it lapses, so that a replica of that release goes on refusing the machine.
    pub async fn carry_over(&self, list: &Approvals, fingerprints: &[&Fingerprint]) -> Result<(), StoreError> {
        for &fingerprint in fingerprints {
            let Some((name, event)) = self.carried_over(list, fingerprint)? else { continue };
            match self.record(&name, &event).await {
                Ok(recorded) => self.wait_until_seen(&recorded.after).await?,
                Err(RecordError::Store(error)) => return Err(error),
                Err(error) => {
                    tracing::warn!(%fingerprint, node = name, %error, "dropped an approval of an earlier release")
                }
            }
        }
        let moved: Vec<_> = fingerprints.iter().filter_map(|it| list.approved().get_key_value(*it)).collect();
        if !moved.is_empty() {
            let remove = |list: &mut Approvals| moved.iter().for_each(|(key, entry)| list.remove_approval(key, entry));
            self.change_approvals(remove).await?;
        }
        Ok(())
    }

    fn carried_over(&self, list: &Approvals, fingerprint: &Fingerprint) -> Result<Option<(String, Event)>, StoreError> {
        let status = self.status_of(fingerprint.as_str())?;
        let change = |action: Action, by: &str, until| Change {
            at: self.now(),
            action,
            by: by.to_owned(),
            detail: format!("until {until}; carried over from the approval list"),
            machine: fingerprint.to_string(),
            ..Change::default()
        };
        let (name, event, change) = match (list.approved().get(fingerprint), list.rejected().get(fingerprint)) {
            _ if status.exclusion.is_some() => return Ok(None),
            (_, Some(entry)) if status.joined.is_none() => {
                let change = change(Action::Reject, &entry.by, entry.until);
                let exclusion = Exclusion { change: change.clone(), until: Some(entry.until), ..Exclusion::default() };
                (rejection_record(fingerprint), Event::Exclude(exclusion.into()), change)
            }
            // That release could leave the approval of a machine that has joined.
            (Some(entry), _) if status.joined.as_ref().is_none_or(|own| own.name() == entry.name.as_str()) => {
                let change = change(Action::Approve, &entry.by, entry.until);
                let enrolment = status.joined.as_ref().and_then(|own| own.state().enrolment().cloned());
                let enrolment: Enrolment = enrolment.unwrap_or_default();
                let approval = NameApproval::new(fingerprint.clone(), &entry.by, Some(entry.until), enrolment);
                (entry.name.to_string(), Event::Approve(approval.into(), change.clone()), change)
            }
            _ => return Ok(None),
        };
        Ok(Some((name, Event::CarryOver(event.into(), change))))
    }
}
