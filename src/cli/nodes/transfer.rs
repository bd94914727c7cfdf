//! `nodes export` and `nodes import`.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;

use super::session::Session;
use crate::cli::output::{say, say_json_array, warn};
use crate::cli::table::table;
use crate::cli::terminal::progress;
use crate::history::{self, Backup};
use crate::ledger::{Action, Change, Event, NameState, NodeJoin, NodeSummary, apply};
use crate::system::files;
use crate::text::report;
use crate::wire::NodeName;

/// An export of 10,000 records and 400 days of history has about a quarter of this.
const LARGEST_FILE: u64 = 256 << 20;

/// Prints every record, in the same form as `kubectl get nodejoins -o json`, and the history beside them.
pub async fn export(session: &Session) -> Result<()> {
    let records = session.ledger.snapshot()?;
    say("{\n  \"apiVersion\": \"v1\",");
    match history::export(&session.history, session.ledger.now()).await {
        Ok(backup) => say(format_args!("  \"history\": {},", serde_json::to_string(&backup)?)),
        Err(error) => warn(format_args!("the export lacks the history: {error:#}")),
    }
    if session.ledger.approvals().await.is_ok_and(|list| !list.approved().is_empty()) {
        warn(
            "the export lacks the approvals of an earlier release, until a server of this one has moved them to records",
        );
    }
    say_json_array("  ", ["\"items\": ", ","], records.iter().map(|record| record.map(|record| json!(record))))?;
    say("  \"kind\": \"List\"\n}");
    session.check_all_readable()
}

pub async fn import(session: &Session, path: &Path, dry_run: bool, live_owners: bool) -> Result<()> {
    let (records, backup) = read(path).with_context(|| format!("cannot import {}", path.display()))?;
    if !live_owners {
        check_related(session, &records).await?;
    }
    let change = session.change(Action::Import, "").await?;
    // The history goes first, so that the replicas do not copy the same entries from the records.
    let entries = history::import(&session.history, &backup, &change.by, dry_run).await;
    let mut rows = vec![["NAME", "RESULT"].map(str::to_owned)];
    let mut items = Vec::new();
    let mut failures = 0;
    for (name, record) in progress("Importing", records.len()).wrap_iter(records.into_iter()) {
        let result = merge(session, &name, &record, &session.stamped(&change), dry_run)
            .await
            .map(str::to_owned)
            .unwrap_or_else(|error| {
                failures += 1;
                format!("failed: {error:#}")
            });
        items.push(json!({ "name": name, "result": result }));
        rows.push([name.to_string(), result]);
    }
    session.print(table(&rows), &items.into());
    let entries = entries.context("the history could not be imported")?;
    if entries > 0 {
        report(format_args!(
            "Entries that {} added to the history: {entries}.",
            if dry_run { "would be" } else { "were" }
        ));
    }
    ensure!(failures == 0, "{failures} of the records could not be imported");
    Ok(())
}

/// Refuses records that are unrelated to the nodes that have those names here. Another cluster's export can share names
/// with this one, and merging it would cut their owners off.
async fn check_related(session: &Session, records: &[(NodeName, NameState)]) -> Result<()> {
    let mut names = Vec::new();
    for (name, imported) in progress("Checking", records.len()).wrap_iter(records.iter()) {
        let own = session.ledger.last_seen(name.as_str())?;
        let own = own.as_ref().map(|own| own.state());
        if own.is_some_and(|own| own.is_related_to(imported)) {
            continue;
        }
        let revoked_id = imported.revocation().and_then(|change| change.provider_id.as_ref());
        let provider_id = revoked_id.or(imported.details().and_then(|details| details.provider_id.as_ref()));
        let is_anothers = |node: NodeSummary| node.is_control_plane || node.provider_id.as_ref() != provider_id;
        if own.and_then(NameState::live_owner).is_some()
            || (imported.denies_unknown_certificates(session.ledger.now())
                && session.ledger.node(name.as_str()).await?.is_some_and(is_anothers))
        {
            names.push(name.as_str());
        }
    }
    ensure!(
        names.is_empty(),
        "nothing was imported: the file's records of {} have nothing in common with the machines that own those names \
         here. If the export is really this cluster's, add --live-owners",
        names.join(", ")
    );
    Ok(())
}

/// Checks the whole file before anything is written.
fn read(path: &Path) -> Result<(Vec<(NodeName, NameState)>, Backup)> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<NodeJoin>,
        #[serde(default)]
        history: Backup,
    }

    let text = files::to_text(files::read_at_most(File::open(path)?, LARGEST_FILE)?)?;
    let list: List = serde_json::from_str(&text).context("it is not the output of `nodes export`")?;
    let check = |item: NodeJoin| {
        ensure!(item.has_our_kind(), "{:?} is not a nodeauthorizer.dev/v1 NodeJoin", item.name());
        Ok((item.name().parse().map_err(anyhow::Error::msg)?, item.state().clone()))
    };
    Ok((list.items.into_iter().map(check).collect::<Result<_>>()?, list.history))
}

async fn merge(
    session: &Session,
    name: &NodeName,
    imported: &NameState,
    change: &Change,
    dry_run: bool,
) -> Result<&'static str> {
    let ledger = &session.ledger;
    if let Some(machine) = imported.machine()
        && let Some(other) = ledger.record_of(machine)?.filter(|other| other.name() != name.as_str())
    {
        bail!("its machine now has the name {}", other.name());
    }
    let event = Event::Import { copy: Box::new(imported.clone()), change: change.clone() };
    if dry_run {
        let Some(own) = ledger.get(name.as_str()).await? else { return Ok("would be created") };
        let is_same =
            apply(Some(own.state()), &event, session.ledger.now()).is_ok_and(|next| next.state() == own.state());
        return Ok(if is_same { "unchanged" } else { "would be updated" });
    }
    let recorded = ledger.record(name.as_str(), &event).await?;
    Ok(match recorded.before {
        None => "created",
        Some(before) if before.state() == recorded.after.state() => "unchanged",
        Some(_) => "updated",
    })
}
