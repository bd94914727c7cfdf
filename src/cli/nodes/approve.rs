//! `nodes pending`, `nodes approve` and `nodes reject`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::session::Session;
use crate::cli::output::warn;
use crate::cli::table::table;
use crate::cli::times::{ago, parse_span, until};
use crate::ledger::{ApprovalEntry, MOST_PENDING, Owner};
use crate::policy::LONGEST_NEW_NAME;
use crate::wire::{Fingerprint, NodeName};

#[derive(clap::Args)]
pub struct Options {
    /// The fingerprint that the machine shows on its console, or a TPM's whole hash
    fingerprint: Fingerprint,

    /// The name that its node will have
    #[arg(long, value_name = "NAME", value_parser = NodeName::in_any_case)]
    name: NodeName,

    /// How long the machine has to join
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = parse_span)]
    valid_for: Duration,
}

pub(super) async fn pending(session: &Session) -> Result<()> {
    let list = session.ledger.approvals().await?;
    let mut waiting =
        vec![["FINGERPRINT", "AUTHORIZER", "FROM", "FIRST ASKED", "SAYS IT IS (NOT CHECKED)"].map(str::to_owned)];
    for (fingerprint, it) in list.pending() {
        let asked = ago(Some(it.first_asked_at));
        waiting.push([fingerprint.to_string(), it.authorizer.clone(), it.caller.to_string(), asked, it.claim.clone()]);
    }
    let mut decided = vec![["FINGERPRINT", "DECISION", "BY", "LAPSES"].map(str::to_owned)];
    for (fingerprint, it) in list.approved() {
        decided.push([
            fingerprint.to_string(),
            format!("approved as {}", it.name),
            it.by.clone(),
            until(Some(it.until)),
        ]);
    }
    for (fingerprint, it) in list.rejected() {
        decided.push([fingerprint.to_string(), "rejected".to_owned(), it.by.clone(), until(Some(it.until))]);
    }
    let advice = "Compare a fingerprint with the machine's own console, and then run:\n  \
                  node-authorizer nodes approve FINGERPRINT --name NAME";
    let mut sections = vec![match waiting.len() {
        1 => "No machine is waiting for approval.".to_owned(),
        _ => format!("{}\n\n{advice}", table(&waiting)),
    }];
    sections.extend((decided.len() > 1).then(|| table(&decided)));
    session.print(sections.join("\n\n"), &json!(list));
    if list.pending().len() >= MOST_PENDING {
        warn("the list is full, so more machines may be waiting; those can be approved all the same");
    }
    Ok(())
}

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        let Self { fingerprint, name, .. } = self;
        ensure!(
            name.as_str().len() <= LONGEST_NEW_NAME,
            "--name: a node's name has at most {LONGEST_NEW_NAME} characters"
        );
        let joined_as = joined_as(session, fingerprint)?;
        match &joined_as {
            Some((own, _)) if own != name.as_str() => bail!("{fingerprint} has joined as {own}, and keeps that name"),
            Some((_, true)) => bail!("{fingerprint} is already approved, and has joined as {name}"),
            Some((_, false)) => {}
            None => check_name_is_free(session, name).await?,
        }
        let until = session.ledger.now().checked_add(Duration::from_secs(self.valid_for.as_secs()))?;
        let approval = ApprovalEntry { name: name.clone(), by: session.user().await, until };
        let request = session.ledger.change_approvals(|list| list.approve(fingerprint, &approval)).await?;
        let next = match &request {
            Some(request) => format!("It is waiting at {}, and joins when it next asks.", request.caller),
            None => format!("It is not waiting now, and has until {until} to join."),
        };
        let json = json!({ "fingerprint": fingerprint, "name": name, "until": until, "wasWaiting": request.is_some() });
        session.print(format!("Approved {fingerprint} as {name}. {next}"), &json);
        Ok(())
    }
}

pub(super) async fn reject(session: &Session, fingerprint: &Fingerprint) -> Result<()> {
    if let Some((name, _)) = joined_as(session, fingerprint)? {
        bail!("{fingerprint} has already joined; to cut it off, run `node-authorizer nodes revoke {name}`");
    }
    let by = session.user().await;
    let until = session.ledger.change_approvals(|list| list.reject(fingerprint, &by, session.ledger.now())).await?;
    let text = format!("Rejected {fingerprint}. It is denied, and stays off the list until {until}.");
    session.print(text, &json!({ "fingerprint": fingerprint, "until": until }));
    Ok(())
}

/// The name that this key has on record, and whether it got that by an approval.
fn joined_as(session: &Session, fingerprint: &Fingerprint) -> Result<Option<(String, bool)>> {
    let records = session.ledger.select(|state| state.owner().is_some_and(|owner| !owner.has_cloud()))?;
    let is_this_key = |owner: &&Owner| owner.machine().parse().as_ref() == Ok(fingerprint);
    Ok(records.iter().find_map(|record| {
        let owner = record.state().owner().filter(is_this_key)?;
        Some((record.name().to_owned(), owner.details().proven.approved_by().is_some()))
    }))
}

/// The join checks this too. It is checked here so that the admin hears of it, and not only the machine.
async fn check_name_is_free(session: &Session, name: &NodeName) -> Result<()> {
    let Some(record) = session.ledger.get(name.as_str()).await? else {
        let node = session.ledger.node(name.as_str()).await?;
        ensure!(
            node.is_none(),
            "{name} has a Node that did not join through us; choose another name, or adopt that Node"
        );
        return Ok(());
    };
    let state = record.state();
    ensure!(
        state.revocation().is_none() && state.live_owner().is_none(),
        "{name} is taken or revoked. If this machine replaces the one that had it, first run `node-authorizer nodes \
         release {name} --vacate`"
    );
    Ok(())
}
