//! `nodes`: the admin's view of the ledger, and changes to it.

mod adopt;
mod confirm_gone;
pub mod identify;
mod release;
mod revoke;
mod session;
mod transfer;
mod view;

use std::path::PathBuf;

use anyhow::Result;

use self::identify::Identifier;
use self::session::Session;
pub use self::session::open_ledger;
use super::config_source::Installation;
use super::output::Output;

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
    Show {
        /// Its name, instance ID or provider ID
        name: Identifier,
    },
    /// Deny a node's requests and joins, until it is released
    Revoke {
        /// Its name, instance ID or provider ID
        name: Identifier,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", default_value = "")]
        reason: String,
        /// Confirm that a control-plane node is meant
        #[arg(long)]
        control_plane: bool,
    },
    /// Let a machine back in after a lost secret, a closed join window or a revocation
    Release(release::Options),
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
        Command::Show { name } => view::show(&session, &session.resolve(&name).await?).await,
        Command::Revoke { name, reason, control_plane } => {
            revoke::run(&session, &session.resolve(&name).await?, &reason, control_plane).await
        }
        Command::Release(release) => release.run(&session, config.as_ref()).await,
        Command::Adopt(adopt) => match config {
            Some(config) => adopt.run(&session, &config).await,
            None => adopt.run(&session, &options.installation.config(None).await?).await,
        },
        Command::Export => transfer::export(&session).await,
        Command::Import { file, dry_run, live_owners } => transfer::import(&session, &file, dry_run, live_owners).await,
        Command::ConfirmGone(confirm) => confirm.run(&session).await,
    }
}
