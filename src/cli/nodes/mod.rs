//! `nodes`: the admin's view of the ledger, and changes to it.

mod address;
mod adopt;
mod approve;
mod confirm;
mod confirm_gone;
mod contain;
mod enroll;
mod exposure;
mod history;
pub mod identify;
mod inventory;
mod labels;
mod list;
mod move_rule;
mod pending;
mod picked;
mod release;
mod report;
mod retire;
mod revoke;
mod revoke_report;
mod select;
mod session;
mod transfer;
mod view;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tokio::sync::OnceCell;

use self::picked::{Picked, required};
use self::session::Session;
use super::config_source::Installation;
use super::connection::Connection;
use super::output::{Format, Output};

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    installation: Installation,

    /// The server's config, for a standalone ledger or for the rules [default: the live ConfigMap]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,

    /// The format of the output
    #[arg(long, short, value_enum, value_name = "FORMAT", global = true, default_value_t)]
    output: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the records, with each node's last heartbeat and expiry
    #[command(visible_alias = "get")]
    List(list::Options),
    /// Show records in full
    #[command(visible_alias = "describe", group = required(&[]))]
    Show(Picked),
    /// List the joins and the admins' actions, also of nodes that are gone
    History(history::Options),
    /// List the machines that wait for approval
    Pending,
    /// Let the machine with this fingerprint join, under a name. It need not be waiting yet
    Approve(approve::Options),
    /// Turn a waiting machine away, or withdraw an approval that has not been used
    Reject(approve::Rejection),
    /// Approve the machines of a CSV file, each with its name, labels, taints and addresses
    Enroll(enroll::Options),
    /// Cut machines off for good, delete their Nodes, and free their names
    Retire(retire::Options),
    /// Refuse the credentials and joins of one node, or of many, until you release them
    Revoke(revoke::Options),
    /// List what a node could reach, and exit 0 only if it is safe to rotate those Secrets
    #[command(group = required(&[]))]
    Exposure(Picked),
    /// Put nodes under the rule that matches them now, with its labels
    Move(move_rule::Options),
    /// Let a machine back in after a lost secret, a closed join window or a revocation
    Release(release::Options),
    /// Put nodes that joined in another way on record, under the names that they have
    Adopt(adopt::Options),
    /// Show which node has an address of servingAddresses, or move or free it
    Address(address::Options),
    /// Confirm that machines which the cloud no longer lists are really gone, and cut them off
    ConfirmGone(confirm_gone::Options),
    /// Print every record and the history, as JSON for import
    Export,
    /// Merge an export into the ledger. The certificates and revocations of both are kept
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

pub async fn run(Options { command, installation, config, output }: Options) -> Result<()> {
    ensure!(
        matches!(command, Command::List(_)) || !matches!(output, Format::Wide | Format::Name),
        "--output: wide and name are for `nodes list`"
    );
    ensure!(
        matches!(command, Command::List(_) | Command::Pending | Command::History(_)) || output != Format::Csv,
        "--output: csv is for `nodes list`, `nodes pending` and `nodes history`"
    );
    let config = match &config {
        Some(path) => Some(installation.config(Some(path)).await?),
        None => None,
    };
    let may_create =
        matches!(command, Command::Import { dry_run: false, .. } | Command::Approve(_) | Command::Enroll(_));
    let connection = Connection::open(&installation.cluster, config.as_ref(), may_create).await?;
    let session = &Session { connection, output: Output { output }, installation, config: OnceCell::new_with(config) };
    match command {
        Command::List(list) => list.run(session, output).await,
        Command::Show(picked) => view::show(session, &picked).await,
        Command::History(history) => history.run(session).await,
        Command::Pending => pending::run(session).await,
        Command::Approve(approve) => approve.run(session).await,
        Command::Reject(reject) => reject.run(session).await,
        Command::Enroll(enroll) => enroll.run(session).await,
        Command::Retire(retire) => retire.run(session).await,
        Command::Revoke(revoke) => revoke.run(session).await,
        Command::Exposure(picked) => exposure::run(session, &picked).await,
        Command::Move(options) => options.run(session).await,
        Command::Release(release) => release.run(session).await,
        Command::Adopt(adopt) => adopt.run(session).await,
        Command::Address(address) => address.run(session).await,
        Command::Export => transfer::export(session).await,
        Command::Import { file, dry_run, live_owners } => transfer::import(session, &file, dry_run, live_owners).await,
        Command::ConfirmGone(confirm) => confirm.run(session).await,
    }
}
