//! Asks the admin before a command acts on many nodes.

use std::io::IsTerminal;

use anyhow::{Result, bail, ensure};

use super::report::{self, Row};
use super::session::Session;
use crate::cli::output::counted;
use crate::cli::terminal::ask;
use crate::text::report;

/// `--yes` alone acts on this many nodes whatever the size of the fleet.
pub const FEW: usize = 3;

#[derive(clap::Args)]
pub struct Confirmation {
    /// Say what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,

    /// With --yes: go on even if more than half of the nodes are picked
    #[arg(long, requires = "yes")]
    most_nodes: bool,
}

impl Confirmation {
    /// `verb` ends in an e, such as `revoke`. `inactive` is how many of the nodes are revoked or have not joined, and
    /// `risk` is shown below their table.
    pub fn ask(&self, session: &Session, verb: &str, preview: &[Row], inactive: usize, risk: &str) -> Result<()> {
        let count = preview.len();
        let active = session.ledger.snapshot()?.filter(|it| it.state().active_owner().is_some())?.iter().count();
        let fleet = count.max(active + inactive);
        let share = format!("{count} of {}", counted(fleet, "node"));
        if self.yes {
            let is_most = count > FEW && count > fleet / 2;
            ensure!(
                !is_most || self.most_nodes,
                "nothing was {verb}d: this picks {share}; if you mean that, add --most-nodes"
            );
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            bail!("nothing was {verb}d: this picks {share}; see them with --dry-run, and confirm with --yes");
        }
        report(report::to_table(preview));
        if !risk.is_empty() {
            report(format_args!("\n{risk}"));
        }
        // Typing the number makes the admin read it.
        let answer = ask(&format!("\nThis {verb}s {share}. To confirm, type how many"))?;
        ensure!(answer == Some(count.to_string()), "nothing was {verb}d");
        Ok(())
    }
}
