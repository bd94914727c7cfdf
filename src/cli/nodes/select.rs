//! Picks the nodes on record by their rule, or by their machines' facts.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::report::Row;
use super::session::Session;
use crate::cli::rules::{IN_FLIGHT, judge_of};
use crate::cli::terminal::with_progress;
use crate::decision::Purpose;
use crate::judge::Judge;
use crate::ledger::{NameState, Owner};
use crate::policy::{Condition, Selector};
use crate::text::{quoted, suggest};
use crate::wire::{NodeName, Reason, Refusal};

#[derive(clap::Args)]
pub struct Selection {
    /// The nodes under this rule; or for a deny rule, the nodes that it matches
    #[arg(long, value_name = "NAME", conflicts_with_all = ["names", "selector"])]
    rule: Option<String>,

    /// The nodes with this fact, as in a rule's `match`: image=ami-0bad, or tags.team=web. Can be repeated
    #[arg(long = "match", value_name = "KEY=VALUE", conflicts_with_all = ["names", "selector"])]
    conditions: Vec<Condition>,
}

/// A node to act on.
pub struct Target {
    pub name: NodeName,
    /// The machine that had the name when it was picked, if any did.
    pub machine: Option<String>,
    pub is_revoked: bool,
}

pub struct Matches {
    pub targets: Vec<Target>,
    /// The nodes whose facts could not be looked up.
    pub undecided: Vec<Row>,
}

/// The part of a selection that needs the config, and may need the cloud.
struct FactFilter<'a> {
    judge: Judge,
    deny_rule: Option<&'a String>,
    selector: Option<Selector>,
}

impl Selection {
    /// It also picks nodes that are revoked already, so that an interrupted command can be run again.
    pub async fn find(&self, session: &Session) -> Result<Matches> {
        let mut recorded = BTreeSet::new();
        let is_live = |state: &NameState| {
            recorded.extend(state.details().map(|details| details.rule.clone()));
            state.live_owner().is_some()
        };
        let records = session.ledger.select(is_live)?;
        session.check_all_readable()?;
        let (own_rule, other_rule) = match &self.rule {
            Some(rule) if recorded.contains(rule) => (Some(rule), None),
            rule => (None, rule.as_ref()),
        };
        let mut filter = None;
        if other_rule.is_some() || !self.conditions.is_empty() {
            let unknown =
                |rule: &String| format!("no record has the rule {}{}", quoted(rule), suggest(rule, &recorded));
            let config = session.config().await.with_context(|| other_rule.map_or("--match".to_owned(), unknown))?;
            let judge = judge_of(config, session.client.as_ref()).await?;
            if let Some(rule) = other_rule {
                ensure!(judge.policy.deny_rules().any(|(name, _)| name == rule), unknown(rule));
            }
            let catalog = config.authorizers.enabled().catalog();
            let selector = (!self.conditions.is_empty()).then(|| Selector::new(&self.conditions, &catalog));
            filter =
                Some(FactFilter { judge, deny_rule: other_rule, selector: selector.transpose().context("--match")? });
        }

        let live =
            records.iter().filter_map(|it| Some((it.name().parse().ok()?, it.state(), it.state().live_owner()?)));
        let is_under_rule = |owner: &Owner| own_rule.is_none_or(|rule| owner.details().rule == *rule);
        let candidates: Vec<(NodeName, &NameState, &Owner)> = live.filter(|(.., owner)| is_under_rule(owner)).collect();
        let mut matches = Matches { targets: Vec::new(), undecided: Vec::new() };
        let judge = async |(name, state, owner): (NodeName, &NameState, &Owner)| {
            let is_picked = match &filter {
                Some(filter) => filter.picks(session, &name, owner).await,
                None => Ok(true),
            };
            (
                Target { name, machine: Some(owner.machine().to_owned()), is_revoked: state.revocation().is_some() },
                is_picked,
            )
        };
        for (target, is_picked) in with_progress("Looking up", IN_FLIGHT, candidates.into_iter().map(judge)).await {
            match is_picked {
                Ok(is_picked) => matches.targets.extend(is_picked.then_some(target)),
                // The server cuts off a machine that is gone by itself.
                Err(refusal) if refusal.reason == Reason::MachineGone => {}
                Err(refusal) => {
                    let why = anyhow::Error::from(refusal).context("cannot tell whether it matches");
                    matches.undecided.push(Row::new(target.name, Err(why)));
                }
            }
        }
        Ok(matches)
    }
}

impl FactFilter<'_> {
    async fn picks(&self, session: &Session, name: &NodeName, owner: &Owner) -> Result<bool, Refusal> {
        if let Some(selector) = &self.selector {
            let (identified, _) = self.judge.authorizers.recall(&owner.stored_machine())?;
            let authorizer = identified.authorizer().name;
            let is_picked = match selector.picks(authorizer, identified.facts()) {
                None => selector.picks(authorizer, identified.look_up(&selector.keys()).await?.facts()),
                known => known,
            };
            if is_picked != Some(true) {
                return Ok(false);
            }
        }
        let Some(rule) = self.deny_rule else { return Ok(true) };
        let decision = self.judge.decide_for_node(&session.ledger, name.as_str(), owner, Purpose::Renew).await?;
        match decision.undecided {
            _ if decision.objections.iter().any(|(objection, _)| objection.deny_rule() == Some(rule)) => Ok(true),
            // The rule that could not be evaluated may be this one.
            Some(refusal) if refusal.reason == Reason::PolicyError => Err(refusal),
            _ => Ok(false),
        }
    }
}
