//! `nodes adopt`: records for nodes that joined some other way, or whose records were lost.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::picked::{Picked, required};
use super::report::{self, Row};
use super::session::{Session, check_not_control_plane};
use crate::cli::rules::{IN_FLIGHT, judge_of};
use crate::cli::terminal::with_progress;
use crate::judge::{Adoption, Judge, RunningMachine};
use crate::ledger::{Action, Change, Event, Nodes, Owner, RecordError};
use crate::machine::{Approval, IdentifiedMachine, Simulated};
use crate::system::files;
use crate::text::quoted;
use crate::wire::{NodeName, ProviderId, Reason};

#[derive(clap::Args)]
#[command(group = required(&["all"]))]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    /// Adopt every Node that has no record. Those that cannot be adopted are listed, and are no error
    #[arg(long)]
    all: bool,

    /// For one Node whose name differs from the cloud's name for its machine: that machine's provider ID
    #[arg(long, value_name = "ID", conflicts_with = "all")]
    provider_id: Option<ProviderId>,

    /// For machines that have no cloud: the authorizer that they will join by, such as x509 or alwaysallow
    #[arg(long, value_name = "NAME", conflicts_with = "provider_id")]
    authorizer: Option<String>,

    /// Those machines' certificates, or for tpm and approval their fingerprints. Each goes to the Node of its name
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "authorizer")]
    proof: Vec<PathBuf>,

    /// Include control-plane nodes
    #[arg(long)]
    control_plane: bool,

    /// Include nodes that have a label to which their rule would give another value
    #[arg(long)]
    relabel: bool,

    /// Say what would be adopted, and change nothing
    #[arg(long)]
    dry_run: bool,
}

struct Adopter<'a> {
    options: &'a Options,
    session: &'a Session,
    nodes: &'a Nodes,
    judge: &'a Judge,
    /// The machines of `--proof`.
    proved: Vec<IdentifiedMachine<'a, Simulated>>,
    change: Change,
}

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        ensure!(self.provider_id.is_none() || self.picked.names.len() == 1, "--provider-id is for one node");
        let nodes = session.ledger.nodes().context("adopt needs a cluster, and this config is standalone")?;
        let judge = &judge_of(session.config().await?, session.client.as_ref()).await?;
        let proved = self.read_proofs(judge).await?;
        let change = session.change(Action::Adopt, "").await?;
        let adopter = Adopter { options: self, session, nodes, judge, proved, change };

        let mut names = self.picked.resolve(session).await?;
        if self.all {
            names = nodes.names().await?.iter().filter_map(|name| name.parse().ok()).collect();
        }
        let adopt = async |name: &NodeName| Row::new(name, adopter.adopt(name).await);
        let rows = with_progress("Adopting", IN_FLIGHT, names.iter().map(adopt)).await;
        report::print(session, &rows, "The cluster has no Nodes.");
        ensure!(self.all || !rows.iter().any(Row::is_skipped), "not every node was adopted");
        Ok(())
    }

    /// Verifies every proof first, so that one bad file stops the command before it changes anything.
    async fn read_proofs<'a>(&self, judge: &'a Judge) -> Result<Vec<IdentifiedMachine<'a, Simulated>>> {
        let Some(name) = &self.authorizer else { return Ok(Vec::new()) };
        let on = || {
            format!(
                "--authorizer: {} is not on; those that are: {}",
                quoted(name),
                judge.authorizers.names().join(", ")
            )
        };
        let schema = &judge.authorizers.get(name).with_context(on)?.schema;
        ensure!(
            !schema.has_cloud,
            "--authorizer: {name} has a cloud, which finds each machine by its Node's provider ID"
        );
        ensure!(!schema.self_named || self.proof.is_empty(), "--proof: with {name}, a machine is only its name");
        ensure!(
            schema.self_named || !self.proof.is_empty(),
            "--authorizer {name} needs --proof, with each machine's certificate or fingerprint"
        );
        let mut proved = Vec::new();
        for path in &self.proof {
            let verified = judge.authorizers.simulate_proof(name, &files::read_text(path)?).await;
            proved.push(verified.with_context(|| path.display().to_string())?);
        }
        Ok(proved)
    }
}

impl Adopter<'_> {
    /// Returns what was done, and a description of the machine.
    async fn adopt(&self, name: &NodeName) -> Result<(&'static str, String)> {
        let ledger = &self.session.ledger;
        let node = self.nodes.get(name.as_str()).await?.context("there is no such Node")?;
        let record = ledger.get(name.as_str()).await?;
        // A node that a rule has adopted by its name alone can be given the identity that it will join by.
        let gets_identity =
            |owner: &Owner| owner.is_unmanaged() && !owner.has_cloud() && !self.options.proof.is_empty();
        if let Some(owner) = record.as_ref().and_then(|it| it.state().live_owner()).filter(|it| !gets_identity(it)) {
            return Ok(("on record", owner.machine().to_owned()));
        }
        let running = &RunningMachine::of(name.clone(), &node);
        check_not_control_plane(name, Some(&running.node), self.options.control_plane)?;
        let adoption = match &self.options.authorizer {
            Some(authorizer) => {
                let approval = Approval { name: name.to_string(), by: self.change.by.clone() };
                let identified = self.find_without_cloud(authorizer, running).await?;
                // An adoption is the admin's approval, but is recorded as one only if a rule needs that.
                match self.judge.decide_adoption(ledger, running, identified.simulated()).await {
                    Err(refusal) if refusal.reason == Reason::ApprovalPending => {
                        self.judge.decide_adoption(ledger, running, identified.approved(Some(approval))).await?
                    }
                    decided => decided?,
                }
            }
            None => self.find_in_cloud(running).await?,
        };
        adoption.check_ledger(ledger, name)?;
        let changes = adoption.label_changes(running);
        let machine = adoption.machine_id().to_owned();
        let summary = [std::slice::from_ref(&machine), &changes].concat().join("; ");
        ensure!(changes.is_empty() || self.options.relabel, "{summary}; if you mean that, add --relabel");
        if self.options.dry_run {
            return Ok(("would adopt", summary));
        }
        let event =
            Event::Adopt { machine, details: adoption.details(), change: Some(self.session.stamped(&self.change)) };
        let contested = match ledger.record(name.as_str(), &event).await {
            Err(RecordError::Rejected(_)) => bail!("another machine has just joined under this name"),
            recorded => recorded?.after.state().is_contested(self.change.at),
        };
        adoption.pin_addresses(&self.judge.policy, ledger, running).await?;
        let advice =
            "; its certificate cannot be told from an earlier owner's, so release it and run `node-join --force`";
        Ok(("adopted", format!("{summary}{}", if contested { advice } else { "" })))
    }

    async fn find_in_cloud(&self, running: &RunningMachine) -> Result<Adoption> {
        let given = &self.options.provider_id;
        let id = given.clone().or_else(|| running.provider_id());
        let id = id.context("the Node has no provider ID; if it has no cloud, give --authorizer")?;
        let found = self.judge.adopt_in_cloud(&self.session.ledger, running, &id, given.is_some()).await?;
        found.with_context(|| format!("no authorizer that is on knows a machine {id}"))
    }

    async fn find_without_cloud(
        &self,
        authorizer: &str,
        RunningMachine { name, node, .. }: &RunningMachine,
    ) -> Result<IdentifiedMachine<'_, Simulated>> {
        // Such a Node may be a cloud's machine, which would then own its name under an identity that it cannot prove.
        ensure!(
            !self.options.picked.names.is_empty() || node.provider_id.is_none(),
            "the Node has a provider ID; if it has no cloud, adopt it by name"
        );
        // The whole name must match, since hosts in two domains can share their first label.
        let mut named =
            self.proved.iter().filter(|machine| machine.facts().names.values().any(|it| it == name.as_str()));
        match (self.proved.as_slice(), named.next()) {
            ([], _) => Ok(self.judge.authorizers.simulate_proof(authorizer, name.as_str()).await?),
            // With one Node and one proof, the admin has said which belongs to which.
            ([only], _) if self.options.picked.names.len() == 1 => Ok(only.simulated()),
            (_, Some(first)) if named.all(|other| other.facts().id == first.facts().id) => Ok(first.simulated()),
            (_, found) => {
                let how_many = if found.is_some() { "more than one" } else { "none" };
                bail!("{how_many} of the proofs has this name; adopt it by itself, with its own --proof")
            }
        }
    }
}
