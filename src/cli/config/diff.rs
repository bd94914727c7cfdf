//! `config diff`: what a config would do to each node on record.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use serde_json::{Value, json};

use crate::cli::config_source::Installation;
use crate::cli::connection::Connection;
use crate::cli::differences::Difference;
use crate::cli::output::{Output, counted, warn};
use crate::cli::rules::{IN_FLIGHT, Rules};
use crate::cli::table::table;
use crate::cli::terminal::progress;
use crate::config::Config;
use crate::deny_brake::DenyBrake;
use crate::ledger::socket::CONFIG;
use crate::ledger::{Ledger, NodeJoin, Owner};
use crate::lifecycle::{latest_request, terms_of};
use crate::net::MutualTls;
use crate::policy::{Assessment, Policy};
use crate::wire::{Outcome, Reason, Refusal};

const AFTER_A_MOVE: &str = ", once it is moved or joins again";

/// The parts of the config in use that the new one is compared with.
struct Present {
    policy: Policy,
    mutual_tls: Option<MutualTls>,
}

struct Comparison<'a> {
    rules: Rules,
    mutual_tls: Option<MutualTls>,
    present: Option<Present>,
    ledger: &'a Ledger,
    brake: DenyBrake,
}

/// What changes for a node that is still admitted.
#[derive(Default)]
struct Changes {
    /// These come with the config, under the rule that the node has.
    direct: Vec<Difference>,
    after_a_move: Vec<Difference>,
}

pub async fn run(
    config: &Config,
    from: Option<&Path>,
    strict: bool,
    installation: &Installation,
    output: Output,
) -> Result<()> {
    let connection = Connection::open(&installation.cluster, Some(config), false).await?;
    let rules = Rules::new(config, connection.client.as_ref()).await?;
    let mutual_tls = MutualTls::new(&config.tls, &config.folder).unwrap_or_else(|error| {
        warn(format_args!("mutual TLS is not judged: {error:#}"));
        None
    });
    let present = match present(from, config, installation, &connection).await {
        Err(error) if from.is_none() => {
            warn(format_args!(
                "labels, taints and settings are not compared with the present ones ({error:#}); give --from"
            ));
            None
        }
        present => Some(present?),
    };
    let records = connection.ledger.select(|state| state.active_owner().is_some()).await?;
    let brake = DenyBrake::new(rules.policy.deny_rules());
    brake.set_fleet(&records.iter().map(|record| record.name().to_owned()).collect());
    let comparison = Comparison { rules, mutual_tls, present, ledger: &connection.ledger, brake };

    let bar = progress("Judging", records.len());
    let outcomes = futures::stream::iter(&records).map(|record| comparison.compare(record)).buffered(IN_FLIGHT);
    let outcomes: Vec<_> = outcomes.inspect(move |_| bar.inc(1)).collect().await;

    let mut rows = vec![["NAME", "RESULT", "RULE NOW", "WHY"].map(str::to_owned)];
    let mut items = Vec::new();
    for (record, outcome) in records.iter().zip(&outcomes) {
        let (result, reasons, changes) = describe(outcome);
        let rule = record.state().details().map_or("", |details| &details.rule);
        rows.extend(reasons.iter().map(|why| [record.name(), result, rule, why].map(str::to_owned)));
        if !reasons.is_empty() {
            let why = reasons.join("; ");
            items
                .push(json!({ "name": record.name(), "result": result, "rule": rule, "why": why, "changes": changes }));
        }
    }
    let refused = outcomes.iter().filter(|outcome| outcome.is_err()).count();
    let changed = items.len() - refused;
    let all = records.len();
    let text = match (items.is_empty(), &comparison.present) {
        (true, Some(_)) => format!("All {all} nodes on record would still be admitted, and nothing changes for them."),
        (true, None) => format!("All {all} nodes on record would still be admitted, under the rules that they have."),
        (false, _) if refused == 0 => {
            format!("{}\n\nOf {}, {changed} would change.", table(&rows), counted(all, "node"))
        }
        (false, _) => format!(
            "{}\n\nOf {}, {refused} would be refused or could not be judged, and {changed} would change.",
            table(&rows),
            counted(all, "node")
        ),
    };
    output.print(text, &items.into());
    for reach in comparison.brake.reaches().iter().filter(|reach| reach.is_suspended()) {
        warn(format_args!(
            "the rule {} denies {} nodes, which is more than {}, so the brake would let them go on renewing; if you mean \
             it, set its maxNodes",
            reach.rule,
            reach.nodes.len(),
            reach.limit
        ));
    }
    ensure!(refused == 0, "{refused} of {all} nodes would be refused, or could not be judged");
    ensure!(changed == 0 || !strict, "{changed} of {all} nodes would change");
    Ok(())
}

/// Reads the config in use: from `--from`, from a standalone server, or from the chart's ConfigMap.
async fn present(
    from: Option<&Path>,
    new: &Config,
    installation: &Installation,
    connection: &Connection,
) -> Result<Present> {
    let config = if from.is_none() && connection.client.is_none() {
        let socket = connection.socket.as_ref().context("the server is not running")?;
        let text: String = socket.call(CONFIG, &()).await?;
        // The new config names the same ledger, so its relative paths are taken to start at the same folder.
        Config::parse(&text)?.in_folder_of(new)
    } else {
        installation.config(from).await?
    };
    // If its CAs cannot be read, a node whose record has no client certificate is reported as refused.
    Ok(Present { policy: config.policy(&[])?, mutual_tls: MutualTls::new(&config.tls, &config.folder).ok().flatten() })
}

impl Comparison<'_> {
    /// Judges a node that is live and not revoked, as if it repeated its latest join.
    async fn compare(&self, record: &NodeJoin) -> Result<Changes, Refusal> {
        let Some(owner) = record.state().owner() else { return Ok(Changes::default()) };
        let judgement = self.rules.lifecycle(self.ledger).rejudge(owner).await?;
        self.brake.count(record.name(), &judgement.denied_by);
        let assessment = judgement.verdict()?;
        self.check_mutual_tls(owner)?;
        assessment.check_request(&latest_request(owner))?;
        record.name().parse().map_or(Ok(()), |name| assessment.check_name(&name))?;
        if self.rules.asks_provisioners {
            assessment.check_vouched()?;
        }
        self.changes(owner, &assessment)
    }

    fn check_mutual_tls(&self, owner: &Owner) -> Result<(), Refusal> {
        let details = owner.details();
        let authorizer = self.rules.authorizers.get(&details.authorizer);
        let is_own_proof = authorizer.is_some_and(|authorizer| authorizer.verifier.reads_client_certificate());
        let Some(new) = self.mutual_tls.as_ref().filter(|_| !is_own_proof) else { return Ok(()) };
        let old = self.present.as_ref().and_then(|present| present.mutual_tls.as_ref());
        let objection = match &details.mutual_tls {
            Some(client) => new.objection(client),
            None if old.is_some_and(|old| new.covers(old)) => None,
            None => Some("it needs a client certificate to join again, and its record shows none".to_owned()),
        };
        objection.map_or(Ok(()), |why| Err(Refusal::new(Reason::UntrustedClient, why)))
    }

    fn changes(&self, owner: &Owner, assessment: &Assessment) -> Result<Changes, Refusal> {
        let policy = &self.rules.policy;
        let details = owner.details();
        let credential = owner.credential().unwrap_or_default();
        let computed = assessment.computed_labels()?;
        // The server adds a label that the node's own rule has gained, and changes no value by itself.
        let mut kept = if assessment.rule() == details.rule { computed.clone() } else { Default::default() };
        kept.extend(details.labels.clone());

        let now = self.present.as_ref().and_then(|present| terms_of(&present.policy, owner));
        let unmoved = policy.terms_of(&details.rule, &kept, credential);
        let moved = policy.terms_of(assessment.rule(), computed, credential);
        let between = |before: Option<_>, after: Option<_>| {
            before.zip(after).map(|(before, after)| Difference::between(before, after)).unwrap_or_default()
        };
        let mut changes = Changes {
            direct: between(now.as_ref(), unmoved.as_ref()),
            after_a_move: between(unmoved.as_ref().or(now.as_ref()), moved.as_ref()),
        };
        // A node whose rule is gone syncs the settings of the rule that matches it, and keeps only its labels.
        if unmoved.is_none() {
            changes.direct.extend(changes.after_a_move.extract_if(.., |it| it.what.starts_with("setting ")));
        }
        changes.after_a_move.splice(..0, Difference::of_rule(&details.rule, assessment.rule()));
        Ok(changes)
    }
}

/// The result in a word, a line for each reason, and the changes as JSON.
fn describe(outcome: &Result<Changes, Refusal>) -> (&'static str, Vec<String>, Value) {
    match outcome {
        Err(refusal) if refusal.reason.outcome() == Outcome::Retry => {
            ("unknown", vec![refusal.to_string()], Value::Null)
        }
        Err(refusal) => ("refused", vec![refusal.to_string()], Value::Null),
        Ok(Changes { direct, after_a_move }) => {
            let later = after_a_move.iter().map(|it| format!("{it}{AFTER_A_MOVE}"));
            let reasons = direct.iter().map(ToString::to_string).chain(later).collect();
            ("changed", reasons, json!({ "direct": direct, "afterAMove": after_a_move }))
        }
    }
}
