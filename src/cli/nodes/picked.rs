//! The nodes that a command is for: by their names, or by their labels.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::identify::Identifier;
use super::labels::LabelSelector;
use super::report::Row;
use super::session::Session;
use crate::cli::completion::node_names;
use crate::cli::terminal::with_progress;
use crate::wire::NodeName;

/// How many nodes a command reads or writes at once.
pub const IN_FLIGHT: usize = 16;

#[derive(clap::Args)]
pub struct Picked {
    /// Each node's name, instance ID or provider ID
    #[arg(value_name = "NAME", add = node_names())]
    pub names: Vec<Identifier>,

    /// The nodes with these labels, as in kubectl: rack=a1,pool!=db
    #[arg(long, short = 'l', value_name = "SELECTOR", conflicts_with = "names")]
    pub selector: Option<LabelSelector>,
}

/// Makes a command need names, a selector, or one of these other arguments.
pub fn required(others: &[&'static str]) -> clap::ArgGroup {
    clap::ArgGroup::new("which").required(true).args(["names", "selector"]).args(others)
}

impl Picked {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.selector.is_none()
    }

    /// Gives each name once. An ID that is unknown, or a selector that picks nothing, stops a command before it changes
    /// anything.
    pub async fn resolve(&self, session: &Session) -> Result<Vec<NodeName>> {
        let names = self.resolve_any(session).await?;
        ensure!(!names.is_empty() || self.selector.is_none(), "no node has those labels");
        Ok(names)
    }

    /// Checks each node before any is changed. One that fails stops the command if it was named, and is otherwise skipped.
    pub async fn check_each<T>(
        &self,
        names: &[NodeName],
        check: impl AsyncFn(&NodeName) -> Result<T>,
    ) -> Result<(Vec<T>, Vec<Row>)> {
        let checks = with_progress("Looking up", IN_FLIGHT, names.iter().map(|name| check(name))).await;
        let (mut targets, mut skipped) = (Vec::new(), Vec::new());
        for (name, check) in names.iter().zip(checks) {
            match check {
                Ok(target) => targets.push(target),
                Err(why) if self.selector.is_none() => return Err(why),
                Err(why) => skipped.push(Row::new(name, Err(why))),
            }
        }
        Ok((targets, skipped))
    }

    /// Like [`Self::resolve`], where a selector may pick nothing.
    pub async fn resolve_any(&self, session: &Session) -> Result<Vec<NodeName>> {
        if let Some(selector) = &self.selector {
            return Ok(selector.names(session).await?.iter().filter_map(|name| name.parse().ok()).collect());
        }
        let found = with_progress("Looking up", IN_FLIGHT, self.names.iter().map(|it| it.resolve(session))).await;
        let (mut names, mut seen) = (found.into_iter().collect::<Result<Vec<_>>>()?, HashSet::new());
        names.retain(|name| seen.insert(name.to_string()));
        Ok(names)
    }
}
