//! `nodes enroll`: approves the machines of a CSV file. It checks every row before it writes, and writes only what differs.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::approve::{check_name, enrolment_of, has_joined_by_approval, is_reserved, withdraw_other};
use super::confirm::{Confirmation, FEW};
use super::inventory::{self, Inventory, Machine};
use super::picked::IN_FLIGHT;
use super::report::{self, Row};
use super::session::Session;
use crate::cli::output::counted;
use crate::cli::terminal::with_progress;
use crate::ledger::{Action, Approvals, Change, Enrolment, Event, MachineStatus, NameApproval, RecordError};
use crate::policy::Policy;
use crate::text::{printable, report};

const MOST_PROBLEMS_SHOWN: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    /// A CSV file with the columns name and fingerprint, and optionally addresses, labels and taints
    file: PathBuf,

    #[command(flatten)]
    confirmation: Confirmation,

    /// A note of why, which is kept in the history
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
}

/// What a row needs. Each text is the detail that is shown.
enum Step {
    Enroll(String),
    Update(String),
    Nothing,
    /// The admin has retired or rejected the machine, and its row may simply not have been deleted yet.
    Skip(&'static str),
}

/// The rows that change what a machine has, or that take a name from another. A wrong file could do that to a whole fleet.
#[derive(Default)]
struct Risks {
    rows: Vec<Row>,
    not_joined: usize,
    has_replacement: bool,
}

/// What the rows are checked against.
struct Checker<'a> {
    session: &'a Session,
    inventory: &'a Inventory,
    by_name: HashMap<&'a str, &'a Machine>,
    policy: Option<Policy>,
    nodes: HashSet<String>,
    list: Approvals,
    /// The row that has each name, fingerprint and address so far.
    first_rows: HashMap<String, usize>,
    risks: Risks,
}

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        let inventory =
            Inventory::read(&self.file).with_context(|| format!("cannot enroll {}", self.file.display()))?;
        session.check_all_readable()?;
        let (steps, risks) = plan(session, &inventory).await?;
        let mut failures = HashMap::new();
        if !self.confirmation.dry_run {
            if risks.has_replacement || risks.rows.len() > FEW {
                self.confirmation.ask(session, "change", &risks.rows, risks.not_joined, "")?;
            }
            failures = self.apply(session, &inventory, &steps).await?;
        }
        let [mut enrolled, mut updated, mut unchanged, mut skipped] = [0; 4];
        let failed = failures.len();
        let mut rows = Vec::new();
        for (machine, step) in inventory.machines.iter().zip(steps) {
            let (count, result, detail) = match (failures.remove(&machine.row), step) {
                (Some(error), _) => {
                    rows.push(Row::new(&machine.name, Err(error)));
                    continue;
                }
                (None, Step::Enroll(detail)) => {
                    (&mut enrolled, if self.confirmation.dry_run { "would enroll" } else { "enrolled" }, detail)
                }
                (None, Step::Update(detail)) => {
                    (&mut updated, if self.confirmation.dry_run { "would update" } else { "updated" }, detail)
                }
                (None, Step::Skip(why)) => (&mut skipped, "skipped", why.to_owned()),
                (None, Step::Nothing) => {
                    unchanged += 1;
                    continue;
                }
            };
            *count += 1;
            rows.push(Row::new(&machine.name, Ok((result, detail))));
        }
        report::print(session, &rows, "Nothing differs from the file.");
        let done = if self.confirmation.dry_run { ["to enroll", "to update"] } else { ["enrolled", "updated"] };
        report(format_args!(
            "{enrolled} {}, {updated} {}, {unchanged} unchanged, {skipped} skipped.",
            done[0], done[1]
        ));
        if !inventory.note_heads.is_empty() {
            report(format_args!("These columns are only notes: {}.", printable(&inventory.note_heads.join(", "))));
        }
        ensure!(failed == 0, "{failed} of the rows could not be written; run this again to finish");
        Ok(())
    }

    /// Returns the failures, by row.
    async fn apply(
        &self,
        session: &Session,
        inventory: &Inventory,
        steps: &[Step],
    ) -> Result<HashMap<usize, anyhow::Error>> {
        let ledger = &session.ledger;
        let change = session.change(Action::Enroll, &self.reason).await?;
        let mut work = Vec::new();
        for (machine, step) in inventory.machines.iter().zip(steps) {
            if let Step::Enroll(detail) | Step::Update(detail) = step {
                let MachineStatus { joined, approval, .. } = ledger.status_of(machine.fingerprint.as_str())?;
                // It is kept from now, because a withdrawal takes it away. Most rows are new, and keep nothing.
                let status = MachineStatus { joined, approval, exclusion: None };
                work.push((machine, detail, status.is_decided().then(|| Box::new(status))));
            }
        }
        // Every machine gives up its old name first, so that two can swap names, and none is ever approved for both.
        let earlier: Vec<_> =
            work.iter().filter_map(|(machine, _, status)| Some((*machine, status.as_deref()?))).collect();
        let withdrawals =
            earlier.iter().map(|(machine, status)| withdraw_other(session, status, &machine.name, &change));
        let withdrawn = with_progress("Renaming", IN_FLIGHT, withdrawals).await;
        withdrawn.into_iter().collect::<Result<()>>().context("run this again to finish")?;

        let write = async |(machine, detail, status): &(&Machine, &String, Option<Box<MachineStatus>>)| {
            let undecided = MachineStatus::default();
            let old = match enrolment_of(session, &machine.name, status.as_deref().unwrap_or(&undecided), |it| {
                inventory.lists(it)
            }) {
                Ok(old) => old,
                Err(error) => return Some((machine.row, error)),
            };
            let enrolment = inventory.applied(machine, old);
            let approval = NameApproval::new(machine.fingerprint.clone(), &change.by, None, enrolment);
            let change = Change {
                machine: machine.fingerprint.to_string(),
                detail: printable(detail),
                ..session.stamped(&change)
            };
            let error =
                match ledger.record(machine.name.as_str(), &Event::Approve(approval.into(), change)).await.err()? {
                    RecordError::Rejected(why) => why.into_refusal(&machine.name).into(),
                    RecordError::Store(error) => anyhow::Error::from(error),
                };
            Some((machine.row, error))
        };
        Ok(with_progress("Enrolling", IN_FLIGHT, work.iter().map(write)).await.into_iter().flatten().collect())
    }
}

/// Gives the step of each machine, or reports every problem of the file.
async fn plan(session: &Session, inventory: &Inventory) -> Result<(Vec<Step>, Risks)> {
    let mut checker = Checker {
        session,
        inventory,
        by_name: inventory.machines.iter().map(|machine| (machine.name.as_str(), machine)).collect(),
        policy: session.policy_if_known().await?,
        nodes: HashSet::new(),
        list: session.ledger.approvals().await?,
        first_rows: HashMap::new(),
        risks: Risks::default(),
    };
    if let Some(nodes) = session.ledger.nodes() {
        checker.nodes.extend(nodes.names().await?);
    }
    let (mut steps, mut problems) = (Vec::new(), inventory.problems.clone());
    for machine in &inventory.machines {
        match checker.step(machine) {
            Ok(step) => steps.push(step),
            Err(error) => problems.push((machine.row, format!("{error:#}"))),
        }
    }
    problems.sort();
    for (row, problem) in problems.iter().take(MOST_PROBLEMS_SHOWN) {
        report(format_args!("row {row}: {problem}"));
    }
    ensure!(problems.is_empty(), "nothing was enrolled, because of {}", counted(problems.len(), "bad row"));
    Ok((steps, checker.risks))
}

impl Checker<'_> {
    fn step(&mut self, machine: &Machine) -> Result<Step> {
        let (Machine { name, fingerprint, row, .. }, ledger) = (machine, &self.session.ledger);
        let status = ledger.status_of(fingerprint.as_str())?;
        match &status.exclusion {
            Some((_, exclusion)) if exclusion.is_retirement() => return Ok(Step::Skip("its machine is retired")),
            None if !self.list.rejected().contains_key(fingerprint) => {}
            _ => return Ok(Step::Skip("its machine was rejected; `nodes approve` ends that")),
        }
        let addresses = machine.addresses.iter().flatten().map(|address| format!("the address {address}"));
        for what in [format!("the name {name}"), format!("the fingerprint {fingerprint}")].into_iter().chain(addresses)
        {
            let first = *self.first_rows.entry(what.clone()).or_insert(*row);
            ensure!(first == *row, "row {first} has {what} too");
        }
        let record = ledger.last_seen(name.as_str())?;
        let state = record.as_ref().map(|record| record.state());
        check_name(self.policy.as_ref(), name, fingerprint, &status, state, self.nodes.contains(name.as_str()))?;
        machine.addresses.iter().flatten().try_for_each(|address| self.check_address(machine, *address))?;

        let old = enrolment_of(self.session, name, &status, |it| self.inventory.lists(it))?;
        let new = self.inventory.applied(machine, old.clone());
        let (is_known, nothing) = (status.is_decided(), Enrolment::default());
        let mut details = inventory::differences(if is_known { &old } else { &nothing }, &new);
        let is_changed = is_known && !details.is_empty();
        details.extend((is_known && old.notes != new.notes).then(|| "notes".to_owned()));
        match &status.approval {
            Some((own, _)) if own != name.as_str() => details.insert(0, format!("renamed from {own}")),
            Some((_, approval)) if approval.until.is_some() => details.push("its approval no longer lapses".to_owned()),
            None if status.joined.is_some() && !has_joined_by_approval(&status) => details.push("approved".to_owned()),
            _ => {}
        }
        let other = state.and_then(|state| state.approval(ledger.now())).filter(|it| it.fingerprint != *fingerprint);
        details.extend(other.map(|other| format!("in place of {}", other.fingerprint)));
        if is_changed || other.is_some() {
            self.risks.rows.push(Row::new(name, Ok(("would change", details.join("; ")))));
            self.risks.not_joined += usize::from(status.joined.is_none());
            self.risks.has_replacement |= other.is_some();
        }
        Ok(match (is_known, details.is_empty()) {
            (false, _) => Step::Enroll(details.join("; ")),
            (true, false) => Step::Update(details.join("; ")),
            (true, true) => Step::Nothing,
        })
    }

    fn check_address(&self, machine: &Machine, address: IpAddr) -> Result<()> {
        ensure!(
            !is_reserved(self.policy.as_ref(), &address.to_string()),
            "{address} is reserved for the control plane"
        );
        let ledger = &self.session.ledger;
        for holder in ledger.names_at(address)?.into_iter().filter(|holder| holder != machine.name.as_str()) {
            let record = ledger.last_seen(&holder)?;
            let state = record.as_ref().map(|record| record.state());
            // The file may move an address that it gave: from another of its rows, or with a machine that it renames.
            let is_enrolled = state.and_then(|it| it.enrolment()).is_some_and(|it| it.addresses.contains(&address));
            let is_own =
                state.and_then(|it| it.approval(ledger.now())).is_some_and(|it| it.fingerprint == machine.fingerprint);
            if !is_enrolled || !(is_own || self.by_name.contains_key(holder.as_str())) {
                bail!("{address} is pinned to {holder}; `node-authorizer nodes address {address} --free` frees it");
            }
        }
        Ok(())
    }
}
