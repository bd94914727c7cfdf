//! `nodes export` and `nodes import`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde::Deserialize;
use serde_json::json;

use super::Session;
use crate::cli::output::table;
use crate::cli::say;
use crate::files;
use crate::ledger::{Change, NodeJoin, Record, is_control_plane};
use crate::wire::NodeName;

/// The same form as `kubectl get nodejoins -o json`.
pub async fn export(session: &Session) -> Result<()> {
    let mut records = session.ledger.select(|_| true).await?;
    records.sort_by(|a, b| a.name().cmp(b.name()));
    say(format_args!("{:#}", json!({ "apiVersion": "v1", "kind": "List", "items": records })));
    session.check_all_readable()
}

pub async fn import(session: &Session, path: &Path, dry_run: bool, live_owners: bool) -> Result<()> {
    let records = read(path).with_context(|| format!("cannot import {}", path.display()))?;
    if !live_owners {
        check_related(session, &records).await?;
    }
    let change = session.change("import", "").await;
    let (mut rows, mut items, mut failures) = (vec![["NAME", "RESULT"].map(str::to_owned)], Vec::new(), 0);
    for (name, record) in records {
        let result =
            merge(session, &name, &record, &change, dry_run).await.map(str::to_owned).unwrap_or_else(|error| {
                failures += 1;
                format!("failed: {error:#}")
            });
        items.push(json!({ "name": name, "result": result }));
        rows.push([name.to_string(), result]);
    }
    session.print(table(&rows), &items.into());
    ensure!(failures == 0, "{failures} of the records could not be imported");
    Ok(())
}

/// Another cluster's export can share names with this one, and merging it would cut their owners off.
async fn check_related(session: &Session, records: &[(NodeName, Record)]) -> Result<()> {
    let mut names = Vec::new();
    for (name, imported) in records {
        let own = session.ledger.last_seen(name.as_str()).await?;
        let own = own.as_ref().map(|own| &own.spec);
        if own.is_some_and(|own| own.is_related_to(imported)) {
            continue;
        }
        let is_anothers = |node: &Node| {
            let provider_id = node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()).unwrap_or_default();
            let revoked_id = imported.revoked.as_ref().and_then(|change| change.provider_id.as_deref());
            is_control_plane(node) || provider_id != revoked_id.unwrap_or(&imported.provider_id)
        };
        let denies_strangers = imported.denial(Some(""), Timestamp::now()).is_some();
        if own.is_some_and(Record::has_live_owner)
            || (denies_strangers && session.node(name).await?.as_ref().is_some_and(is_anothers))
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
fn read(path: &Path) -> Result<Vec<(NodeName, Record)>> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<NodeJoin>,
    }

    let text = files::read_text(path)?;
    let list: List =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).context("it is not the output of `nodes export`")?;
    let check = |item: NodeJoin| {
        ensure!(item.has_our_kind(), "{:?} is not a nodeauthorizer.dev/v1 NodeJoin", item.name());
        Ok((item.name().parse().map_err(anyhow::Error::msg)?, item.spec))
    };
    list.items.into_iter().map(check).collect()
}

async fn merge(
    session: &Session,
    name: &NodeName,
    imported: &Record,
    change: &Change,
    dry_run: bool,
) -> Result<&'static str> {
    if let Some(other) = session.ledger.name_of(&imported.machine).await?.filter(|other| other != name.as_str()) {
        bail!("its machine now has the name {other}");
    }
    let merge = |record: &mut Record, existed: bool| {
        let mut merged = record.clone();
        if existed {
            merged.merge(imported.clone(), Timestamp::now());
        } else {
            merged = Record { token: None, replaced_tokens: Vec::new(), ..imported.clone() };
        }
        match (merged == *record, dry_run) {
            (true, _) => "unchanged",
            (false, true) => {
                if existed {
                    "would be updated"
                } else {
                    "would be created"
                }
            }
            (false, false) => {
                *record = merged;
                record.log(change.clone());
                if existed { "updated" } else { "created" }
            }
        }
    };
    Ok(session.ledger.edit(name, merge).await?)
}
