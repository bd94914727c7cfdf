//! `nodes`: the admin's view of the ledger, and changes to it.

mod adopt;
mod confirm_gone;
mod transfer;
mod view;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::Node;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::{Value, json};

pub use self::view::state;
use super::config_source::Installation;
use super::output::{Cluster, Output};
use crate::config::Config;
use crate::duration;
use crate::ledger::{Change, Ledger, Record, is_control_plane, whole_second};
use crate::text::{printable, report};
use crate::wire::NodeName;

/// The node controller's default for calling a node unreachable.
const LIVE_LEASE: SignedDuration = SignedDuration::from_secs(50);

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    installation: Installation,

    /// The server's config: for adopt [default: the live ConfigMap], or for a standalone ledger, whose server must be
    /// stopped
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,

    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List every record, with its node's last heartbeat
    List,
    /// Show one record in full
    Show { name: NodeName },
    /// Deny a node's requests and joins, until it is released
    Revoke {
        name: NodeName,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", default_value = "")]
        reason: String,
        /// Confirm that a control-plane node is meant
        #[arg(long)]
        control_plane: bool,
    },
    /// Let a machine back in after a lost secret, a closed join window or a revocation
    Release(Release),
    /// Bring running nodes onto the record, verified with the cloud and keeping their names
    Adopt(adopt::Options),
    /// Cut off machines that the cloud does not list, and that the server has held back
    ConfirmGone(confirm_gone::Options),
    /// Print every record, as JSON for import
    Export,
    /// Merge exported records into the ledger, losing no fingerprint and no revocation
    Import {
        file: PathBuf,
        /// Say what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Also merge records that have nothing in common with a name's live owner, which can cut it off
        #[arg(long)]
        live_owners: bool,
    },
}

#[derive(clap::Args)]
struct Release {
    name: NodeName,

    /// How long the machine has to join
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    window: Duration,

    /// After a theft: void the node's certificates and join secret now
    #[arg(long)]
    cut_off: bool,

    /// Also forget the machine, so that another may take the name whatever the cloud says
    #[arg(long)]
    vacate: bool,

    /// Confirm that a control-plane node is meant
    #[arg(long)]
    control_plane: bool,

    /// Why, for the record
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
}

struct Session {
    ledger: Ledger,
    client: Option<Client>,
    output: Output,
}

pub async fn run(options: Options) -> Result<()> {
    let config = match &options.config {
        Some(path) => Some(options.installation.config(Some(path)).await?),
        None => None,
    };
    let may_create = matches!(options.command, Command::Import { dry_run: false, .. });
    let (ledger, client) = open_ledger(&options.installation.cluster, config.as_ref(), may_create).await?;
    let session = Session { ledger, client, output: options.output };
    match options.command {
        Command::List => view::list(&session).await,
        Command::Show { name } => view::show(&session, &name).await,
        Command::Revoke { name, reason, control_plane } => revoke(&session, &name, &reason, control_plane).await,
        Command::Release(release) => release.run(&session).await,
        Command::Adopt(adopt) => match config {
            Some(config) => adopt.run(&session, &config).await,
            None => adopt.run(&session, &options.installation.config(None).await?).await,
        },
        Command::Export => transfer::export(&session).await,
        Command::Import { file, dry_run, live_owners } => transfer::import(&session, &file, dry_run, live_owners).await,
        Command::ConfirmGone(confirm) => confirm.run(&session).await,
    }
}

/// The config's standalone ledger, or else the cluster's.
pub async fn open_ledger(
    cluster: &Cluster,
    config: Option<&Config>,
    may_create: bool,
) -> Result<(Ledger, Option<Client>)> {
    if let Some(path) =
        config.and_then(|config| Some(config.standalone.as_ref()?.ledger_file.unwatched(&config.folder)))
    {
        ensure!(may_create || path.exists(), "there is no ledger at {}", path.display());
        return Ok((
            Ledger::in_file(&path).context("a standalone ledger can be used only while its server is stopped")?,
            None,
        ));
    }
    let client = cluster.connect().await?;
    let ledger = Ledger::in_cluster(&client, false);
    ledger.first_contact().await?;
    Ok((ledger, Some(client)))
}

impl Session {
    /// An entry for a record's history, in the name that the API server knows the admin by.
    async fn change(&self, action: &str, note: &str) -> Change {
        let mut by = std::env::var("USER").ok();
        if let Some(client) = &self.client {
            let (reviews, params, review) =
                (Api::all(client.clone()), PostParams::default(), SelfSubjectReview::default());
            let review = crate::kube::call("learn who this is", reviews.create(&params, &review)).await;
            by = review.ok().and_then(|review| review.status?.user_info?.username).or(by);
        }
        let (action, note) = (action.to_owned(), printable(note));
        Change { at: whole_second(Timestamp::now()), action, by: by.unwrap_or_default(), note, ..Change::default() }
    }

    async fn node(&self, name: &NodeName) -> Result<Option<Node>> {
        match self.ledger.nodes() {
            Some(nodes) => Ok(nodes.get(name.as_str()).await?),
            None => Ok(None),
        }
    }

    /// A list that left a record out must not pass for a whole one.
    fn check_all_readable(&self) -> Result<()> {
        let names = self.ledger.unreadable();
        ensure!(
            names.is_empty(),
            "these records cannot be read, and are left out: {}; `nodes show NAME` says why",
            names.join(", ")
        );
        Ok(())
    }

    fn print(&self, text: impl std::fmt::Display, json: &Value) {
        self.output.print(text, json);
    }
}

/// `is_meant` is the flag `--control-plane`.
fn check_not_control_plane(name: &NodeName, node: Option<&Node>, is_meant: bool) -> Result<()> {
    ensure!(
        is_meant || !node.is_some_and(is_control_plane),
        "{name} is a control-plane node; if you mean that, add --control-plane"
    );
    Ok(())
}

async fn revoke(session: &Session, name: &NodeName, reason: &str, control_plane: bool) -> Result<()> {
    let node = session.node(name).await?;
    // A mistyped name must not look like success.
    ensure!(
        node.is_some() || session.ledger.get(name.as_str()).await?.is_some(),
        "there is no record and no Node named {name}"
    );
    check_not_control_plane(name, node.as_ref(), control_plane)?;
    let change = session.change("revoke", reason).await;
    let provider_id = node.and_then(|node| node.spec?.provider_id).filter(|id| !id.is_empty());
    let revoke = |record: &mut Record, _: bool| {
        let provider_id = provider_id.clone().filter(|_| !record.has_live_owner());
        record.revoke(Change { provider_id, ..change.clone() });
    };
    session.ledger.edit(name, revoke).await?;
    let text = format!(
        "Revoked {name}. It cannot join or renew, and where the API server has the webhook, its requests are denied."
    );
    session.print(text, &json!({ "name": name, "change": change }));
    Ok(())
}

impl Release {
    async fn run(&self, session: &Session) -> Result<()> {
        let (name, mut warnings) = (&self.name, Vec::new());
        if self.cut_off || self.vacate {
            check_not_control_plane(name, session.node(name).await?.as_ref(), self.control_plane)?;
        }
        let heartbeat = view::heartbeat(session, name).await?;
        if let Some(at) = heartbeat.filter(|at| Timestamp::now().duration_since(*at) < LIVE_LEASE) {
            warnings.push(format!(
                "a kubelet renewed the Lease of {name} at {at:.0}, so its machine may not have lost anything"
            ));
        }
        let change = session.change("release", &self.reason).await;
        let until = change.at.checked_add(self.window)?;
        let release = |record: &mut Record, existed: bool| {
            let was_revoked = record.revoked.is_some();
            if self.cut_off {
                record.void(change.at);
            }
            if self.vacate {
                record.vacate(change.at);
            }
            record.release(until, change.clone());
            (existed, was_revoked && !self.cut_off && !(self.vacate && record.is_contested(change.at)))
        };
        let (existed, is_restored) = session.ledger.edit(name, release).await?;
        if !existed {
            warnings
                .push(format!("{name} had no record, so this only lifts the join window for a machine of that name"));
        }
        if is_restored {
            warnings.push(
                "its certificates and join secret work again; if they were stolen, run this again with --cut-off"
                    .to_owned(),
            );
        }
        for warning in &warnings {
            report(format_args!("node-authorizer: warning: {warning}"));
        }
        let text = format!("Released {name}. Its machine may join, with a new secret if need be, until {until}.");
        session.print(text, &json!({ "name": name, "change": change, "releasedUntil": until, "warnings": warnings }));
        Ok(())
    }
}
