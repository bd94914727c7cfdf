//! `nodes release`: lets a machine back in after a lost secret, a closed join window or a revocation.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::identify::Identifier;
use super::session::{Session, check_not_control_plane};
use crate::cli::enforcement::{Coverage, Enforcement};
use crate::cli::output::warn;
use crate::config::Config;
use crate::enforcement::probe::Subject;
use crate::enforcement::{Edit, admission_policy};
use crate::ledger::{Action, Event, RecordChange, Release};
use crate::telemetry::replica_status::Layer;
use crate::text::duration;
use crate::wire::NodeName;

/// A heartbeat counts as recent for this long. It is the node controller's default for calling a node unreachable.
const RECENT_HEARTBEAT: SignedDuration = SignedDuration::from_secs(50);

#[derive(clap::Args)]
pub struct Options {
    /// The node's name, instance ID or provider ID
    name: Identifier,

    /// How long the machine has to join
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    window: Duration,

    /// Only end a revocation: the node must still show its join secret
    #[arg(long, conflicts_with_all = ["window", "cut_off", "vacate"])]
    keep_secret: bool,

    /// After a theft: void the node's certificates and join secret now
    #[arg(long)]
    cut_off: bool,

    /// Also forget the machine, so that another may take the name whatever the cloud says
    #[arg(long)]
    vacate: bool,

    /// Confirm that a control-plane node is meant
    #[arg(long)]
    control_plane: bool,

    /// A note of why, which is kept in the record
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
}

impl Options {
    pub async fn run(&self, session: &Session, config: Option<&Config>) -> Result<()> {
        let name = &match (self.name.resolve(session).await, self.name.as_name()) {
            // A standalone server keeps no decisions over a restart, so this is the only way to name a machine that has never joined.
            (Err(_), Some(name)) if session.client.is_none() && config.is_some_and(Config::names_by_instance_id) => {
                name
            }
            (resolved, _) => resolved?,
        };
        let node = session.ledger.node(name.as_str()).await?;
        let listed_at = session.listed_at(name).await;
        let is_listed = listed_at.as_ref().is_ok_and(Option::is_some);
        // A release could not help, since a Node with no record keeps its name from every machine.
        if node.as_ref().is_some_and(|node| node.has_had_kubelet)
            && !self.cut_off
            && !is_listed
            && session.ledger.get(name.as_str()).await?.is_none()
        {
            bail!(
                "{name} has a Node and no record, so there is nothing to release. If its machine is gone, run `kubectl \
                 delete node {name}`. If it is running, run `node-authorizer nodes adopt {name}`"
            );
        }
        let mut warnings = Vec::new();
        if self.cut_off || self.vacate {
            check_not_control_plane(name, node.as_ref(), self.control_plane)?;
        }
        let heartbeat = session.ledger.lease_renewed_at(name.as_str()).await?;
        if let Some(at) =
            heartbeat.filter(|at| !self.keep_secret && session.ledger.now().duration_since(*at) < RECENT_HEARTBEAT)
        {
            warnings.push(format!(
                "a kubelet renewed the Lease of {name} at {at:.0}, so its machine may not have lost anything"
            ));
        }
        let change = session.change(Action::Release, &self.reason).await;
        // A record keeps its times to the second.
        let window_end = change.at.checked_add(Duration::from_secs(self.window.as_secs()))?;
        let window_end = (!self.keep_secret).then_some(window_end);
        let until = window_end.unwrap_or(change.at);
        let release = Release { until: window_end, cut_off: self.cut_off, vacate: self.vacate, change: change.clone() };
        let RecordChange { before, after } = session.ledger.record(name.as_str(), &Event::Release(release)).await?;
        let was_revoked = is_listed || before.as_ref().is_some_and(|record| record.state().revocation().is_some());
        let is_cut_off = self.cut_off || (self.vacate && after.state().is_contested(change.at));
        if was_revoked && let Err(error) = unlist(session, name, listed_at).await {
            warnings.push(format!("the admission policy refuses it until a running server takes it out: {error:#}"));
        }
        if is_cut_off && let Some(cluster) = session.cluster() {
            let found = Enforcement::find(cluster, &Subject::Any(name.to_string()), Duration::ZERO).await;
            if found.of(&[Layer::AuthorizationWebhook]) != Coverage::Everywhere {
                warnings.push(
                    "without the authorization webhook, its earlier certificates can still read the Secrets of pods under \
                     this name; if they were stolen, keep the name revoked instead"
                        .to_owned(),
                );
            }
        }
        if before.is_none() && !is_listed {
            warnings
                .push(format!("{name} had no record, so this only lifts the join window for a machine of that name"));
        }
        if was_revoked && !is_cut_off {
            warnings.push(
                "its certificates and join secret work again; if they were stolen, run this again with --cut-off"
                    .to_owned(),
            );
        }
        warnings.iter().for_each(warn);
        let text = if self.keep_secret {
            format!("Released {name}. Its machine may join with the secret that it has.")
        } else {
            format!("Released {name}. Its machine may join, with a new secret if need be, until {until}.")
        };
        session.print(text, &json!({ "name": name, "change": change, "releasedUntil": until, "warnings": warnings }));
        Ok(())
    }
}

/// A running server would do this too, but none may be running.
async fn unlist(session: &Session, name: &NodeName, listed_at: Result<Option<Timestamp>>) -> Result<()> {
    let Some((client, at)) = session.client.as_ref().zip(listed_at?) else { return Ok(()) };
    admission_policy::update(client, &[(name.to_string(), Edit::Remove(at))].into()).await
}
