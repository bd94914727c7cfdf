//! `nodes adopt`: records for nodes that joined some other way, or whose records were lost.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::identify::Identifier;
use super::report::{self, Row};
use super::session::{Session, check_not_control_plane};
use crate::cli::rules::{IN_FLIGHT, judge_of};
use crate::cli::terminal::with_progress;
use crate::config::Config;
use crate::decision::{NameSource, Purpose, decide};
use crate::judge::{Applicant, Judge, Subject};
use crate::ledger::{Action, Change, Event, Nodes, RecordError, details_of, summarize};
use crate::machine::{Approval, Facts, IdentifiedMachine, Machine, Simulated};
use crate::policy::{Assessment, RequestFacts};
use crate::system::files;
use crate::text::quoted;
use crate::wire::{NodeName, ProviderId, Reason, Refusal};

#[derive(clap::Args)]
pub struct Options {
    /// The Nodes to adopt
    #[arg(value_name = "NAME", required_unless_present = "all", conflicts_with = "all")]
    names: Vec<Identifier>,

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
    pub(super) async fn run(&self, session: &Session, config: &Config) -> Result<()> {
        ensure!(self.provider_id.is_none() || self.names.len() == 1, "--provider-id is for one node");
        let nodes = session.ledger.nodes().context("adopt needs a cluster, and this config is standalone")?;
        let judge = &judge_of(config, session.client.as_ref()).await?;
        let proved = self.read_proofs(judge).await?;
        let change = session.change(Action::Adopt, "").await;
        let adopter = Adopter { options: self, session, nodes, judge, proved, change };

        let mut names = session.resolve_all(&self.names).await?;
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
        if let Some(owner) = record.as_ref().and_then(|record| record.state().live_owner()) {
            return Ok(("on record", owner.machine().to_owned()));
        }
        check_not_control_plane(name, Some(&summarize(&node)), self.options.control_plane)?;
        let (machine, assessment) = match &self.options.authorizer {
            Some(authorizer) => {
                let approval = Approval { name: name.to_string(), by: self.change.by.clone() };
                let identified = self.find_without_cloud(authorizer, name, &node).await?;
                // An adoption is the admin's approval, but is recorded as one only if a rule needs that.
                match self.decide(name, identified.simulated()).await {
                    Err(refusal) if refusal.reason == Reason::ApprovalPending => {
                        self.decide(name, identified.approved(Some(approval))).await?
                    }
                    assessed => assessed?,
                }
            }
            None => self.find_in_cloud(name, &node).await?,
        };
        let facts = machine.facts();
        if let Some(other) = ledger.record_of(&facts.id)?.filter(|other| other.name() != name.as_str()) {
            bail!("{} already has the name {}", facts.id, other.name());
        }
        let labels = assessment.kubelet().labels;
        let changes: Vec<String> = (labels.iter())
            .filter_map(|(key, new)| node.labels().get(key).filter(|old| *old != new).map(|old| (key, old, new)))
            .map(|(key, old, new)| format!("; its label {key} changes from {old:?} to {new:?}"))
            .collect();
        let summary = format!("{}{}", facts.id, changes.concat());
        ensure!(changes.is_empty() || self.options.relabel, "{summary}; if you mean that, add --relabel");
        if self.options.dry_run {
            return Ok(("would adopt", summary));
        }
        let details = details_of(&machine, &assessment, None);
        let event = Event::Adopt { machine: facts.id.clone(), details, change: self.change.clone() };
        let contested = match ledger.record(name.as_str(), &event).await {
            Err(RecordError::Rejected(_)) => bail!("another machine has just joined under this name"),
            recorded => recorded?.after.state().is_contested(self.change.at),
        };
        let advice =
            "; its certificate cannot be told from an earlier owner's, so release it and run `node-join --force`";
        Ok(("adopted", format!("{summary}{}", if contested { advice } else { "" })))
    }

    /// Finds the machine with the Node's provider ID that the rules admit. The ID need not name an account, so there can
    /// be several candidates.
    async fn find_in_cloud(&self, name: &NodeName, node: &Node) -> Result<(Machine<Simulated>, Assessment)> {
        let claimed = summarize(node).provider_id.and_then(|id| id.parse().ok());
        let provider_id = self.options.provider_id.clone().or(claimed);
        let provider_id = provider_id.context("the Node has no provider ID; if it has no cloud, give --authorizer")?;
        let mut refusals = Vec::new();
        for identified in self.judge.authorizers.locate(&provider_id, &|key| self.judge.policy.values_of(key)).await? {
            match self.decide(name, identified.simulated()).await {
                Ok((machine, _)) if self.options.provider_id.is_none() && !has_name(machine.facts(), name) => bail!(
                    "the cloud does not give this name to {}, and a kubelet writes its own provider ID; if it is right, give --provider-id",
                    machine.facts().id
                ),
                Ok(admitted) => return Ok(admitted),
                Err(refusal) => refusals.push(refusal.to_string()),
            }
        }
        ensure!(!refusals.is_empty(), "no authorizer that is on knows a machine {provider_id}");
        refusals.dedup();
        bail!("{}", refusals.join("; "))
    }

    async fn find_without_cloud(
        &self,
        authorizer: &str,
        name: &NodeName,
        node: &Node,
    ) -> Result<IdentifiedMachine<'_, Simulated>> {
        // Such a Node may be a cloud's machine, which would then own its name under an identity that it cannot prove.
        ensure!(
            !self.options.all || summarize(node).provider_id.is_none(),
            "the Node has a provider ID; if it has no cloud, adopt it by name"
        );
        // The whole name must match, since hosts in two domains can share their first label.
        let mut named =
            self.proved.iter().filter(|machine| machine.facts().names.values().any(|it| it == name.as_str()));
        match (self.proved.as_slice(), named.next()) {
            ([], _) => Ok(self.judge.authorizers.simulate_proof(authorizer, name.as_str()).await?),
            // With one Node and one proof, the admin has said which belongs to which.
            ([only], _) if self.options.names.len() == 1 => Ok(only.simulated()),
            (_, Some(first)) if named.all(|other| other.facts().id == first.facts().id) => Ok(first.simulated()),
            (_, found) => {
                let how_many = if found.is_some() { "more than one" } else { "none" };
                bail!("{how_many} of the proofs has this name; adopt it by itself, with its own --proof")
            }
        }
    }

    async fn decide(
        &self,
        name: &NodeName,
        identified: IdentifiedMachine<'_, Simulated>,
    ) -> Result<(Machine<Simulated>, Assessment), Refusal> {
        let applicant = Applicant {
            subject: Subject::IdentifiedMachine(identified),
            request: RequestFacts::default(),
            name: NameSource::Fixed(name.clone()),
            is_on_record: false,
            node: None,
        };
        let inputs = self.judge.gather(&self.session.ledger, applicant, Purpose::Adopt).await?;
        let assessment =
            decide(&self.judge.policy, &inputs, Purpose::Adopt, self.session.ledger.now()).into_assessment()?;
        Ok((inputs.machine?, assessment))
    }
}

/// Whether this is one of the names of the machine, under any domain.
fn has_name(facts: &Facts, name: &NodeName) -> bool {
    facts.names.values().any(|known| known.split('.').next() == name.as_str().split('.').next())
}
