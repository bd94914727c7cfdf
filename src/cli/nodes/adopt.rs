//! `nodes adopt`: records for nodes that joined some other way, or whose records were lost.

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::identify::Identifier;
use super::session::{Session, check_not_control_plane};
use crate::authorizers::Authorizers;
use crate::cli::output::table;
use crate::config::Config;
use crate::ledger::{Action, Change, Event, Nodes, RecordError, details_of, summarize};
use crate::machine::{Facts, Machine, Recalled};
use crate::policy::{Assessment, Policy, RequestFacts};
use crate::wire::{NodeName, ProviderId};

/// How many nodes are adopted at once. It is enough for their look-ups in the cloud to be batched.
const IN_FLIGHT: usize = 50;

#[derive(clap::Args)]
pub struct Options {
    /// The Nodes to adopt
    #[arg(value_name = "NAME", required_unless_present = "all", conflicts_with = "all")]
    names: Vec<Identifier>,

    /// Every Node that has no record. Those that cannot be adopted are listed, and are no error
    #[arg(long)]
    all: bool,

    /// Vouch for the machine of one Node, whose name the cloud does not bear out
    #[arg(long, value_name = "ID", conflicts_with = "all")]
    provider_id: Option<ProviderId>,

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
    authorizers: Authorizers,
    policy: Policy,
    change: Change,
}

impl Options {
    pub(super) async fn run(&self, session: &Session, config: &Config) -> Result<()> {
        ensure!(self.provider_id.is_none() || self.names.len() == 1, "--provider-id is for one node");
        let nodes = session.ledger.nodes().context("adopt needs a cluster, and this config is standalone")?;
        let authorizers = config.authorizers.given().build_for_admin(&config.folder)?;
        let policy = config.policy(&config.own_names())?;
        let adopter = Adopter {
            options: self,
            session,
            nodes,
            authorizers,
            policy,
            change: session.change(Action::Adopt, "").await,
        };

        let mut names = session.resolve_all(&self.names).await?;
        if self.all {
            names = nodes.names().await?.iter().filter_map(|name| name.parse().ok()).collect();
        }
        let outcomes: Vec<_> =
            futures::stream::iter(&names).map(|name| adopter.adopt(name)).buffered(IN_FLIGHT).collect().await;
        let mut rows = vec![["NAME", "RESULT", "DETAIL"].map(str::to_owned)];
        let mut items = Vec::new();
        for (name, outcome) in names.iter().zip(&outcomes) {
            let (result, detail) = match outcome {
                Ok((result, machine)) => (*result, machine.clone()),
                Err(error) => ("skipped", format!("{error:#}")),
            };
            items.push(json!({ "name": name, "result": result, "detail": detail }));
            rows.push([name.to_string(), result.to_owned(), detail]);
        }
        session.print(table(&rows), &items.into());
        ensure!(self.all || outcomes.iter().all(Result::is_ok), "not every node was adopted");
        Ok(())
    }
}

impl Adopter<'_> {
    /// Returns what was done, and a description of the machine.
    async fn adopt(&self, name: &NodeName) -> Result<(&'static str, String)> {
        let ledger = &self.session.ledger;
        let node = self.nodes.get(name.as_str()).await?.context("there is no such Node")?;
        let claimed = node.spec.as_ref().and_then(|spec| spec.provider_id.as_ref()?.parse().ok());
        let provider_id = self.options.provider_id.clone().or(claimed);
        let record = ledger.get(name.as_str()).await?;
        if let Some(owner) = record.as_ref().and_then(|record| record.state().live_owner()) {
            return Ok(("on record", owner.machine().to_owned()));
        }
        check_not_control_plane(name, Some(&summarize(&node)), self.options.control_plane)?;
        let (machine, assessment) = self.find_admitted(&provider_id.context("the Node has no provider ID")?).await?;
        let facts = machine.facts();
        assessment.check_name(name)?;
        ensure!(
            self.options.provider_id.is_some() || has_name(facts, name),
            "the cloud does not give this name to {}, and a kubelet writes its own provider ID; if it is right, give --provider-id",
            facts.id
        );
        if let Some(other) = ledger.name_of(&facts.id).await?.filter(|other| other != name.as_str()) {
            bail!("{} already has the name {other}", facts.id);
        }
        let changes: Vec<String> = (assessment.kubelet().labels.iter())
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

    /// Finds the machine with this provider ID that the rules admit. The ID need not name an account, so there can be
    /// several candidates.
    async fn find_admitted(&self, provider_id: &ProviderId) -> Result<(Machine<Recalled>, Assessment)> {
        let mut refusals = Vec::new();
        for identified in self.authorizers.locate(provider_id, &|key| self.policy.values_of(key)).await? {
            let assess = async {
                let keys = self.policy.screen(&identified)?;
                let machine = identified.look_up(&keys).await?;
                self.policy
                    .assess(&machine, &RequestFacts::default(), Timestamp::now())
                    .map(|assessment| (machine, assessment))
            };
            match assess.await {
                Ok(admitted) => return Ok(admitted),
                Err(refusal) => refusals.push(refusal.to_string()),
            }
        }
        ensure!(!refusals.is_empty(), "no authorizer that is on knows a machine {provider_id}");
        refusals.dedup();
        bail!("{}", refusals.join("; "))
    }
}

/// Whether the cloud has this name for the machine, under any domain.
fn has_name(facts: &Facts, name: &NodeName) -> bool {
    facts.names.values().any(|known| known.split('.').next() == name.as_str().split('.').next())
}
