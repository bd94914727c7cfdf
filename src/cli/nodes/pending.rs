//! `nodes pending`: the machines that wait for approval, and those that the admin has decided on and that have not joined.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::session::Session;
use crate::authorizers::self_description::serial_and_mac;
use crate::cli::output::{Format, counted, warn};
use crate::cli::spreadsheet;
use crate::cli::table::table;
use crate::cli::times::{ago, until};
use crate::judge::is_waiting;
use crate::ledger::{Approvals, MOST_PENDING};

pub(super) async fn run(session: &Session) -> Result<()> {
    let mut list = session.ledger.approvals().await?;
    list.retain_pending(|fingerprint| is_waiting(&session.ledger, fingerprint));
    if session.output.output == Format::Csv {
        print_csv(&list)?
    } else {
        print(session, &list)?
    }
    if list.pending().len() >= MOST_PENDING {
        warn("the list is full, so more machines may be waiting; those can be approved all the same");
    }
    Ok(())
}

/// The names are left empty, so that `nodes enroll` takes no row that the admin has not filled in.
fn print_csv(list: &Approvals) -> Result<()> {
    spreadsheet::say_row([
        "name",
        "fingerprint",
        "authorizer",
        "from",
        "serial (unchecked)",
        "mac (unchecked)",
        "description (unchecked)",
    ])?;
    list.pending().iter().try_for_each(|(fingerprint, it)| {
        let [serial, mac] = serial_and_mac(&it.claim);
        spreadsheet::say_row(["", fingerprint.as_str(), &it.authorizer, &it.caller.to_string(), serial, mac, &it.claim])
    })
}

fn print(session: &Session, list: &Approvals) -> Result<()> {
    let mut waiting =
        vec![["FINGERPRINT", "AUTHORIZER", "FROM", "FIRST ASKED", "SAYS IT IS (NOT CHECKED)"].map(str::to_owned)];
    for (fingerprint, it) in list.pending() {
        let asked = ago(Some(it.first_asked_at));
        waiting.push([fingerprint.to_string(), it.authorizer.clone(), it.caller.to_string(), asked, it.claim.clone()]);
    }
    let mut decided = Decided::default();
    // These two are from an earlier release, until a server has moved them to records.
    list.approved()
        .iter()
        .for_each(|(key, it)| decided.add(key.as_str(), Some(it.name.as_str()), &it.by, Some(it.until)));
    list.rejected().iter().for_each(|(key, it)| decided.add(key.as_str(), None, &it.by, Some(it.until)));
    let now = session.ledger.now();
    for record in session.ledger.snapshot()?.iter() {
        let record = record?;
        if let Some(it) = record.state().approval(now) {
            decided.add(it.fingerprint.as_str(), Some(record.name()), &it.by, it.until);
        }
        for it in record.state().exclusions(now).filter(|it| !it.is_retirement()) {
            decided.add(&it.change.machine, None, &it.change.by, it.until);
        }
    }
    let Decided { approved, rejected, mut rows, enrolled } = decided;

    let advice = "Compare a fingerprint with the machine's own console, and then run:\n  \
                  node-authorizer nodes approve FINGERPRINT --name NAME";
    let mut sections = vec![match waiting.len() {
        1 => "No machine is waiting for approval.".to_owned(),
        _ => format!("{}\n\n{advice}", table(&waiting)),
    }];
    if !rows.is_empty() {
        rows.insert(0, ["FINGERPRINT", "DECISION", "BY", "LAPSES"].map(str::to_owned));
        sections.push(table(&rows));
    }
    if enrolled > 0 {
        let command = "node-authorizer nodes list --state approved";
        sections.push(format!("{} yet to join: {command}", counted(enrolled, "enrolled machine")));
    }
    session.print(
        sections.join("\n\n"),
        &json!({ "pending": list.pending(), "approved": approved, "rejected": rejected }),
    );
    Ok(())
}

#[derive(Default)]
struct Decided {
    approved: Map<String, Value>,
    rejected: Map<String, Value>,
    rows: Vec<[String; 4]>,
    /// They are only counted in the text, since there can be thousands.
    enrolled: usize,
}

impl Decided {
    /// A decision with no name is a rejection.
    fn add(&mut self, key: &str, name: Option<&str>, by: &str, lapses: Option<Timestamp>) {
        let earlier = match name {
            Some(name) => self.approved.insert(key.to_owned(), json!({ "name": name, "by": by, "until": lapses })),
            None => self.rejected.insert(key.to_owned(), json!({ "by": by, "until": lapses })),
        };
        if name.is_some() && lapses.is_none() {
            self.enrolled += 1;
        } else if earlier.is_none() {
            let decision = name.map_or("rejected".to_owned(), |name| format!("approved as {name}"));
            self.rows.push([key.to_owned(), decision, by.to_owned(), until(lapses)]);
        }
    }
}
