//! `config diff`: what a config would do to each node on record.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::cli::config_source::Installation;
use crate::cli::connection::Connection;
use crate::cli::differences::Difference;
use crate::cli::output::{Output, counted, warn};
use crate::cli::rules::{IN_FLIGHT, judge_of};
use crate::cli::table::table;
use crate::cli::terminal::with_progress;
use crate::config::Config;
use crate::decision::{Decision, Inputs, Purpose, decide};
use crate::judge::{Judge, terms_of};
use crate::ledger::Owner;
use crate::ledger::socket::CONFIG;
use crate::machine::Recalled;
use crate::net::MutualTls;
use crate::policy::{Assessment, Policy};
use crate::wire::{Outcome, Reason, Refusal};

const AFTER_A_MOVE: &str = ", once it is moved or joins again";

/// The parts of the config in use that the new one is compared with.
struct Present {
    policy: Policy,
    mutual_tls: Option<MutualTls>,
}

struct Comparison {
    judge: Judge,
    mutual_tls: Option<MutualTls>,
    present: Option<Present>,
}

/// What the new config does to one node.
enum Effect {
    Admitted(Changes),
    /// It would be refused for this reason, but the brake would let it go on renewing.
    Held(Refusal),
    Refused(Refusal),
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
    let judge = judge_of(config, connection.client.as_ref()).await?;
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
    let records = connection.ledger.select(|state| state.active_owner().is_some())?;
    let owners: Vec<(&str, &Owner)> = records.iter().filter_map(|it| Some((it.name(), it.state().owner()?))).collect();
    judge.brake.lock().start(HashSet::new());
    owners.iter().for_each(|(name, _)| judge.brake.lock().add(name));
    let comparison = Comparison { judge, mutual_tls, present };

    // Every node is counted before any is decided on, as the server's brake would have it in the end.
    let gather = async |&(name, owner): &(&str, &Owner)| {
        comparison.judge.gather_for_node(&connection.ledger, name, owner, purpose_for(owner)).await
    };
    let inputs = with_progress("Judging", IN_FLIGHT, owners.iter().map(gather)).await;
    let compare = |(&(name, owner), inputs)| comparison.compare(name, owner, inputs).unwrap_or_else(Effect::Refused);
    let outcomes: Vec<Effect> = owners.iter().zip(inputs).map(compare).collect();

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
    let refused = outcomes.iter().filter(|outcome| matches!(outcome, Effect::Refused(_))).count();
    let held = outcomes.iter().filter(|outcome| matches!(outcome, Effect::Held(_))).count();
    let changed = items.len() - refused - held;
    let all = records.len();
    let text = match (items.is_empty(), &comparison.present) {
        (true, Some(_)) => format!("All {all} nodes on record would still be admitted, and nothing changes for them."),
        (true, None) => format!("All {all} nodes on record would still be admitted, under the rules that they have."),
        (false, _) => {
            let counts =
                [(refused, "would be refused or could not be judged"), (held, "would renew only because of the brake")];
            let parts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}, "));
            let before = if refused + held > 0 { format!("{}and ", parts.collect::<String>()) } else { String::new() };
            format!("{}\n\nOf {}, {before}{changed} would change.", table(&rows), counted(all, "node"))
        }
    };
    output.print(text, &items.into());
    for tally in comparison.judge.brake.lock().tallies().filter(|tally| tally.is_held()) {
        let (count, limit) = (tally.nodes.len(), tally.limit);
        warn(match tally.objection.deny_rule() {
            Some(rule) => format!(
                "the rule {rule} denies {count} nodes, which is more than {limit}, so the brake would let them go on \
                 renewing; if you mean it, set its maxNodes"
            ),
            None => format!(
                "the config no longer admits {count} nodes, which is more than {limit}, so the brake would let them go \
                 on renewing; if you mean it, revoke them"
            ),
        });
    }
    ensure!(refused == 0, "{refused} of {all} nodes would be refused, or could not be judged");
    ensure!(held == 0, "{held} of {all} nodes would renew only because of the brake");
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

/// A node is judged as if it repeated its latest join. One that was adopted and has never joined can only renew.
fn purpose_for(owner: &Owner) -> Purpose {
    if owner.credential().is_some() { Purpose::Join } else { Purpose::Renew }
}

impl Comparison {
    fn compare(&self, name: &str, owner: &Owner, inputs: Result<Inputs<Recalled>, Refusal>) -> Result<Effect, Refusal> {
        let mut inputs = inputs?;
        let mut is_control_plane = false;
        if let Some(node) = &mut inputs.node {
            node.brake = self.judge.brake.lock().states(name);
            is_control_plane = node.is_control_plane;
        }
        let decide = |purpose: Purpose| decide(&self.judge.policy, &inputs, purpose, Timestamp::now());
        let Decision { verdict, objections, .. } = decide(Purpose::Renew);
        verdict?;
        if let Some((_, refusal)) = objections.into_iter().next().filter(|_| !is_control_plane) {
            return Ok(Effect::Held(refusal));
        }
        self.check_mutual_tls(owner)?;
        let Decision { verdict, assessment, .. } = decide(purpose_for(owner));
        // No config decides whether a provisioner is deleting a machine, or can be reached from here.
        let is_listed = |by| inputs.machine.as_ref().is_ok_and(|machine| machine.voucher(by).is_ok());
        let is_beside_the_point = |refusal: &Refusal| {
            let by = assessment.as_ref().and_then(Assessment::vouched_by);
            refusal.reason == Reason::NotVouched && (self.judge.gates.is_none() || by.is_some_and(is_listed))
        };
        verdict.or_else(|refusal| if is_beside_the_point(&refusal) { Ok(()) } else { Err(refusal) })?;
        Ok(Effect::Admitted(assessment.map(|assessment| self.changes(owner, &assessment)).unwrap_or_default()))
    }

    fn check_mutual_tls(&self, owner: &Owner) -> Result<(), Refusal> {
        let details = owner.details();
        let authorizer = self.judge.authorizers.get(&details.authorizer);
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

    fn changes(&self, owner: &Owner, assessment: &Assessment) -> Changes {
        let policy = &self.judge.policy;
        let details = owner.details();
        let credential = owner.credential().unwrap_or_default();
        let computed = assessment.computed_labels().unwrap_or(&details.labels);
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
        changes
    }
}

/// The result in a word, a line for each reason, and the changes as JSON.
fn describe(outcome: &Effect) -> (&'static str, Vec<String>, Value) {
    match outcome {
        Effect::Held(refusal) => ("held", vec![refusal.to_string()], Value::Null),
        Effect::Refused(refusal) if refusal.reason.outcome() == Outcome::Retry => {
            ("unknown", vec![refusal.to_string()], Value::Null)
        }
        Effect::Refused(refusal) => ("refused", vec![refusal.to_string()], Value::Null),
        Effect::Admitted(Changes { direct, after_a_move }) => {
            let later = after_a_move.iter().map(|it| format!("{it}{AFTER_A_MOVE}"));
            let reasons = direct.iter().map(ToString::to_string).chain(later).collect();
            ("changed", reasons, json!({ "direct": direct, "afterAMove": after_a_move }))
        }
    }
}
