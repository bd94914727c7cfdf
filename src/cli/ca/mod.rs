//! `ca status`: who trusts which CA, who depends on which, and whether a rotation's next step is safe.

mod progress;
mod users;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use self::progress::Progress;
use self::users::{Kind, User};
use super::connection::Target;
use super::output::{Output, counted};
use super::table::table;
use crate::pki::CaUse;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show who trusts and who depends on each CA. It exits 0 only if the next step of a rotation is safe
    Status(Box<Options>),
}

#[derive(clap::Args)]
pub struct Options {
    /// The ID of the CA that the cluster is moving to [default: the one that was made last]
    #[arg(long, value_name = "ID")]
    to: Option<String>,

    /// Exit 0 only if this is the next step, which a script should wait for
    #[arg(long, value_name = "NUMBER", value_parser = ["3", "4"])]
    step: Option<String>,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    output: Output,
}

pub async fn run(Command::Status(options): Command) -> Result<()> {
    let connection = options.target.connect().await?;
    let mut logs = connection.logs().await?;
    logs.retain(|(_, log)| log.is_of_a_running_replica());
    let cas: BTreeMap<_, _> = logs.iter().flat_map(|(_, log)| log.replica.cas.bundle.clone()).collect();
    let latest =
        cas.values().max().context("no replica is running that reports its CAs; see `node-authorizer status`")?;
    let users = users::all(&connection, &logs).await?;
    // If a node has never heard of a CA that every replica hands out, that CA was added later, whatever its date.
    let is_in_every_bundle = |id: &&String| logs.iter().all(|(_, log)| log.replica.cas.bundle.contains_key(*id));
    let could_be_new = |id: &String| {
        let mut nodes = users.iter().filter(|user| user.kind != Kind::ControlPlane && user.cas.trusts.contains(id));
        nodes.all(|user| cas.keys().filter(is_in_every_bundle).all(|other| user.cas.trusts.contains(other)))
    };
    let newest: Vec<&String> = cas.keys().filter(|id| cas.get(*id) == Some(latest)).collect();
    let ids = Vec::from_iter(cas.keys().cloned()).join(", ");
    let new = match (options.to, newest.as_slice()) {
        (Some(id), _) if cas.contains_key(&id) => id,
        (None, [id]) if could_be_new(id) => (*id).clone(),
        _ => bail!("say which CA the cluster is moving to, with --to and one of {ids}"),
    };

    let signs = |id: &String| logs.iter().any(|(_, log)| log.replica.cas.signer == *id);
    let mut progress = Progress::of(&users, &new, cas.len() > 1);
    let start = cas.get(&new).filter(|start| connection.ledger.now() < **start);
    progress.obstacles.extend(start.map(|start| format!("The new CA is not valid until {start}.")));
    let mut rows = vec![["CA", "MADE", "ROLE"].map(str::to_owned)];
    for (id, made_at) in &cas {
        let roles = [(cas.len() > 1).then_some(if *id == new { "new" } else { "old" }), signs(id).then_some("signs")];
        rows.push([
            id.clone(),
            made_at.strftime("%F").to_string(),
            Vec::from_iter(roles.into_iter().flatten()).join(", "),
        ]);
    }
    let json = json!({
        "cas": Vec::from_iter(cas.iter().map(|(id, at)| json!({ "id": id, "madeAt": at, "signs": signs(id), "isNew": *id == new }))),
        "users": users, "nextStep": progress.next_step, "safe": progress.obstacles.is_empty(), "obstacles": progress.obstacles,
    });
    options.output.print(format!("{}\n\n{}\n\n{progress}", table(&rows), users_table(&users)), &json);
    ensure!(progress.obstacles.is_empty(), "the next step is not safe yet");
    let next = progress.next_step.to_string();
    ensure!(options.step.is_none_or(|step| step == next), "the next step is {next}, as far as the replicas have seen");
    Ok(())
}

/// One row for each part of the control plane, and one for each group of nodes that are alike.
fn users_table(users: &[User]) -> String {
    let row = |who: String, cas: &CaUse| {
        let list = |ids| if cas.is_unknown() { "unknown".to_owned() } else { Vec::from_iter(ids).join(", ") };
        [who, list(cas.trusts.clone()), list(cas.issuers.clone())]
    };
    let mut rows = vec![["WHO", "TRUSTS", "HAS CERTIFICATES FROM"].map(str::to_owned)];
    let mut groups: BTreeMap<_, usize> = BTreeMap::new();
    for user in users {
        match user.kind {
            Kind::ControlPlane => rows.push(row(user.name.clone(), &user.cas)),
            kind => *groups.entry((kind, row(String::new(), &user.cas))).or_default() += 1,
        }
    }
    rows.extend(groups.into_iter().map(|((kind, [_, trusts, issuers]), count)| {
        let who = match kind {
            Kind::ControlPlaneNode => counted(count, "control-plane node"),
            Kind::StoppedNode => counted(count, "node") + ", switched off",
            Kind::Node | Kind::ControlPlane => counted(count, "node"),
        };
        [who, trusts, issuers]
    }));
    table(&rows)
}
