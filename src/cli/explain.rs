//! `explain`: what policy makes of one machine, rule by rule. It writes nothing.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde_json::json;

use super::config_source::Installation;
use super::connection::Connection;
use super::nodes::identify::Identifier;
use super::output::Output;
use super::rules::judge_of;
use super::simulation::{Description, Request, result};
use super::table::table;
use crate::config::{self, Config};
use crate::judge::Judge;
use crate::kube::api_servers::handshake;
use crate::ledger::Owner;
use crate::machine::{IdentifiedMachine, Machine, Provisioner, Simulated};
use crate::policy::Policy;
use crate::system::files;
use crate::wire::{CredentialKind, ProviderId};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subject").required(true).args(["machine", "proof", "facts"]))]
pub struct Options {
    /// A live machine: an EC2 instance's ID, any provider ID, or the name of a node
    machine: Option<String>,

    /// In place of MACHINE: a saved proof; for x509, the certificate; for tpm and approval, the fingerprint
    #[arg(long, value_name = "FILE", requires = "authorizer")]
    proof: Option<PathBuf>,

    /// In place of MACHINE: a file with `authorizer`, `machine` and `request`, as `-o json` prints under `facts`
    #[arg(long, value_name = "FILE")]
    facts: Option<PathBuf>,

    /// The authorizer that the proof is for
    #[arg(long, value_name = "NAME")]
    authorizer: Option<String>,

    /// The instance's region [default: each that a rule names, or $AWS_REGION]
    #[arg(long, value_name = "REGION")]
    region: Option<String>,

    /// Where the request comes from [default: the machine's own address]
    #[arg(long, value_name = "ADDRESS")]
    source: Option<IpAddr>,

    /// What the machine asks for. If no rule gives certificates, a token is assumed [default: certificate]
    #[arg(long, value_enum, value_name = "KIND")]
    credential: Option<CredentialKind>,

    /// The server's config: its file, the chart's values or its manifests [default: the live ConfigMap]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    installation: Installation,

    #[command(flatten)]
    output: Output,
}

pub async fn run(options: Options) -> Result<()> {
    let config = options.installation.config(options.config.as_deref()).await?;
    let policy = config.policy(&config.own_names())?;
    // The live config comes from a cluster, whose API server has names that the server reserves too.
    if options.config.is_none()
        && let Ok(found) = handshake(&options.installation.cluster.config().await?).await
    {
        policy.reserve_api_server_names(&found.names);
    }
    let (machine, mut request) = match &options.facts {
        Some(path) => described(&config, path).with_context(|| path.display().to_string())?,
        None => live(&options, &config, !policy.provisioners().is_empty()).await?,
    };
    request.source_address = options.source.or(request.source_address);
    request.credential = options.credential.or(request.credential);
    let request_facts = request.by(&machine, &policy);
    let now = request.time.unwrap_or_else(Timestamp::now);
    let rules = policy.explain(&machine, &request_facts, now);
    let result = result(&policy, machine.simulated(), request_facts);

    let mut lines = Vec::new();
    for rule in &rules {
        let verdict = if rule.matches { "matches" } else { "does not match" };
        let shadow = if rule.shadow { " (shadow)" } else { "" };
        let action = match (rule.denies, rule.only_adopts) {
            (true, _) => " (deny)",
            (_, true) => " (only adopts)",
            _ => "",
        };
        lines.push(format!("Rule {}{action}{shadow}: {verdict}", rule.rule));
        let row = |check: &crate::policy::Check| {
            [
                if check.holds { "  ok" } else { "  NO" }.to_owned(),
                check.fact.clone(),
                format!("expected {}", check.expected),
                format!("seen {}", check.seen),
            ]
        };
        lines.extend((!rule.checks.is_empty()).then(|| table(&rule.checks.iter().map(row).collect::<Vec<_>>())));
    }
    lines.push(format!("\nA first join would give:\n{}", serde_saphyr::to_string(&result)?.trim_end()));
    let request = json!({ "sourceAddress": request_facts.source, "credential": request_facts.credential });
    let mut facts = json!({ "authorizer": machine.authorizer(), "machine": machine.schema().view(machine.facts(), now), "request": request });
    let voucher = Provisioner::ALL.into_iter().find_map(|by| machine.voucher(by).ok());
    if let Some((fields, voucher)) = facts.as_object_mut().zip(voucher) {
        fields.insert("provisioner".to_owned(), json!(voucher));
    }
    options.output.print(lines.join("\n"), &json!({ "facts": facts, "rules": rules, "result": result }));
    Ok(())
}

fn described(config: &Config, path: &Path) -> Result<(Machine<Simulated>, Request)> {
    let described: Description = config::from_yaml(&files::read_text(path)?)?;
    Ok((described.simulate(&config.authorizers.enabled().catalog())?, described.request))
}

/// Looks the machine up in its cloud, with the admin's own credentials.
async fn live(options: &Options, config: &Config, needs_cluster: bool) -> Result<(Machine<Simulated>, Request)> {
    // If the cluster cannot be reached, `judge_of` warns of that.
    let client = if needs_cluster { options.installation.cluster.connect().await.ok() } else { None };
    let judge = judge_of(config, client.as_ref()).await?;
    let Judge { authorizers, policy, .. } = &judge;
    let mut request = Request::default();
    let mut candidates: Vec<IdentifiedMachine<'_, Simulated>> = Vec::new();
    if let Some((path, name)) = options.proof.as_ref().zip(options.authorizer.as_ref()) {
        candidates.push(authorizers.simulate_proof(name, &files::read_text(path)?).await?);
    } else {
        let machine = options.machine.as_deref().unwrap_or_default();
        let mut texts = Vec::new();
        if machine.contains("://") {
            texts.push(machine.to_owned());
        } else if machine.starts_with("i-") {
            texts = provider_ids_of_instance(machine, options, policy)?;
        } else {
            match find_node(machine, options, config).await? {
                Node::InCloud { provider_id } => texts.push(provider_id),
                Node::OnRecord(owner) => {
                    request.source_address = owner.details().source_address;
                    let (identified, distrust) = authorizers.recall(&owner.stored_machine())?;
                    candidates.push(distrust.map_or(Ok(identified.simulated()), Err)?);
                }
            }
        }
        for text in texts {
            let id: ProviderId = text.parse().map_err(anyhow::Error::msg)?;
            let found = authorizers.locate(&id, &|key| policy.values_of(key)).await?;
            candidates.extend(found.iter().map(IdentifiedMachine::simulated));
        }
    }
    let mut failures = Vec::new();
    for identified in candidates {
        match judge.look_up(identified, &policy.all_keys()).await {
            Ok(machine) => return Ok((machine, request)),
            Err(refusal) => failures.push(format!(
                "{} {}",
                refusal.detail,
                refusal.cause.map(|cause| format!("({cause})")).unwrap_or_default()
            )),
        }
    }
    failures.dedup();
    bail!("no rule was tried, since the cloud does not bear the machine out. {}", failures.join(" "))
}

/// An EC2 instance's ID does not say where it is, so there is one provider ID for each region that it may be in.
fn provider_ids_of_instance(id: &str, options: &Options, policy: &Policy) -> Result<Vec<String>> {
    let mut regions = options.region.clone().map_or_else(|| policy.values_of("region"), |region| vec![region]);
    regions.extend(std::env::var("AWS_REGION").ok().filter(|_| regions.is_empty()));
    anyhow::ensure!(!regions.is_empty(), "give --region, or a whole provider ID");
    Ok(regions.iter().map(|region| format!("aws:///{region}/{id}")).collect())
}

enum Node {
    InCloud {
        provider_id: String,
    },
    /// It has no cloud, so its record is all that there is to know about it.
    OnRecord(Box<Owner>),
}

async fn find_node(text: &str, options: &Options, config: &Config) -> Result<Node> {
    let connection = Connection::open(&options.installation.cluster, Some(config), false).await?;
    let ledger = &connection.ledger;
    let name = text.parse::<Identifier>().map_err(anyhow::Error::msg)?.resolve(&connection).await?;
    let record = ledger.get(name.as_str()).await?;
    let id = match record.as_ref().and_then(|record| record.state().owner()) {
        Some(owner) if !owner.has_cloud() => return Ok(Node::OnRecord(Box::new(owner.clone()))),
        Some(owner) => owner.details().provider_id.clone(),
        None => ledger.node(name.as_str()).await?.and_then(|node| node.provider_id),
    };
    id.map(|provider_id| Node::InCloud { provider_id }).with_context(|| {
        format!("no record or Node named {name} has a provider ID; give the instance's ID, or --proof")
    })
}
