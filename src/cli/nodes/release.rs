//! `nodes release`: lets machines back in after a re-imaging, a closed join window or a revocation.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::confirm::{Confirmation, FEW};
use super::identify::Identifier;
use super::picked::{IN_FLIGHT, Picked, required};
use super::report::{self, Row};
use super::session::{Session, check_not_control_plane};
use crate::cli::enforcement::{Coverage, Enforcement};
use crate::cli::output::warn;
use crate::cli::terminal::with_progress;
use crate::config::Config;
use crate::enforcement::probe::Subject;
use crate::enforcement::{Edit, admission_policy};
use crate::ledger::{Action, Change, Event, Exclusion, RecordChange, Release};
use crate::telemetry::replica_status::Layer;
use crate::text::duration;
use crate::wire::NodeName;

/// A heartbeat counts as recent for this long. It is the node controller's default for calling a node unreachable.
const RECENT_HEARTBEAT: SignedDuration = SignedDuration::from_secs(50);

#[derive(clap::Args)]
#[command(group = required(&[]))]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    /// How long the machine has to join
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    window: Duration,

    /// Only end a revocation: the node must still show its join secret
    #[arg(long, conflicts_with_all = ["window", "cut_off", "vacate", "selector"])]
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

    #[command(flatten)]
    confirmation: Confirmation,
}

/// A node that may be released.
struct Target {
    name: NodeName,
    listed_at: Result<Option<Timestamp>>,
    is_active: bool,
    is_retired: bool,
}

struct Released {
    change: Change,
    until: Timestamp,
    effects: String,
    is_cut_off: bool,
    warnings: Vec<String>,
}

impl Options {
    pub async fn run(&self, session: &Session) -> Result<()> {
        let names = match self.picked.resolve(session).await {
            // A standalone server keeps no decisions over a restart, so this is the only way to name a machine that has never joined.
            Err(error)
                if session.client.is_none() && session.config.get().is_some_and(Config::names_by_instance_id) =>
            {
                let names: Option<Vec<NodeName>> = self.picked.names.iter().map(Identifier::as_name).collect();
                names.filter(|names| !names.is_empty()).ok_or(error)?
            }
            resolved => resolved?,
        };
        let (targets, skipped) = self.picked.check_each(&names, async |name| self.check(session, name).await).await?;
        let mut rows: Vec<Row> =
            targets.iter().map(|it| Row::new(&it.name, Ok(("would release", self.flags())))).collect();
        let mut has_failed = targets.is_empty();
        if let Some(first) = targets.first().filter(|_| !self.confirmation.dry_run) {
            if self.picked.selector.is_some() || targets.len() > FEW {
                self.confirmation.ask(
                    session,
                    "release",
                    &rows,
                    targets.iter().filter(|it| !it.is_active).count(),
                    "",
                )?;
            }
            let change = Change { detail: self.flags(), ..session.change(Action::Release, &self.reason).await? };
            if self.picked.names.len() == 1 {
                return self.print_one(session, &first.name, self.release(session, first, &change).await?).await;
            }
            let done =
                with_progress("Releasing", IN_FLIGHT, targets.iter().map(|it| self.release(session, it, &change)))
                    .await;
            if let Some((target, _)) =
                targets.iter().zip(&done).find(|(_, it)| it.as_ref().is_ok_and(|it| it.is_cut_off))
            {
                cut_off_warning(session, &target.name).await.into_iter().for_each(warn);
            }
            has_failed = done.iter().any(Result::is_err);
            let detail = |it: Released| ("released", [vec![it.effects], it.warnings].concat().join(" Note: "));
            rows = targets.iter().zip(done).map(|(target, done)| Row::new(&target.name, done.map(detail))).collect();
        }
        rows.extend(skipped);
        report::print(session, &rows, "");
        ensure!(!has_failed, "not every node was released");
        Ok(())
    }

    async fn check(&self, session: &Session, name: &NodeName) -> Result<Target> {
        let node = session.ledger.node(name.as_str()).await?;
        let record = session.ledger.get(name.as_str()).await?;
        let listed_at = session.listed_at(name).await;
        let is_listed = listed_at.as_ref().is_ok_and(Option::is_some);
        let is_active = record.as_ref().is_some_and(|record| record.state().active_owner().is_some());
        let now = session.ledger.now();
        let is_retired = record.as_ref().map(|record| record.state()).is_some_and(|state| {
            state.latest_machine(now).is_none() && state.exclusions(now).any(Exclusion::is_retirement)
        });
        let is_revoked = is_listed || record.as_ref().is_some_and(|record| record.state().revocation().is_some());
        // On a cloud, a release also lets a successor that started long ago have the name.
        let has_cloud =
            record.as_ref().is_some_and(|it| it.state().details().is_some_and(|it| it.provider_id.is_some()));
        ensure!(
            !is_retired || is_revoked || has_cloud,
            "the machine of {name} is retired, and its name is free; `node-authorizer nodes retire {name} --undo` lets it back"
        );
        if self.picked.selector.is_some() {
            // Re-imaging a rack must not end the revocation of a stolen machine in it.
            ensure!(!is_revoked, "it is revoked; to end that, release it by name");
            ensure!(is_active, "no machine has joined under this name");
        }
        // A release could not help, since a Node with no record keeps its name from every machine.
        if node.as_ref().is_some_and(|node| node.has_had_kubelet) && !self.cut_off && !is_listed && record.is_none() {
            bail!(
                "{name} has a Node and no record, so there is nothing to release. If its machine is gone, run `kubectl \
                 delete node {name}`. If it is running, run `node-authorizer nodes adopt {name}`"
            );
        }
        if self.cut_off || self.vacate {
            check_not_control_plane(name, node.as_ref(), self.control_plane)?;
        }
        Ok(Target { name: name.clone(), listed_at, is_active, is_retired })
    }

    async fn release(
        &self,
        session: &Session,
        Target { name, listed_at, is_retired, .. }: &Target,
        change: &Change,
    ) -> Result<Released> {
        let mut warnings = Vec::new();
        let heartbeat = session.ledger.lease_renewed_at(name.as_str()).await?;
        if let Some(at) =
            heartbeat.filter(|at| !self.keep_secret && session.ledger.now().duration_since(*at) < RECENT_HEARTBEAT)
        {
            warnings.push(format!(
                "a kubelet renewed the Lease of {name} at {at:.0}, so its machine may not have lost anything"
            ));
        }
        let change = session.stamped(change);
        // A record keeps its times to the second.
        let window_end = change.at.checked_add(Duration::from_secs(self.window.as_secs()))?;
        let window_end = (!self.keep_secret).then_some(window_end);
        let release = Release { until: window_end, cut_off: self.cut_off, vacate: self.vacate, change: change.clone() };
        let RecordChange { before, after } = session.ledger.record(name.as_str(), &Event::Release(release)).await?;
        let is_listed = listed_at.as_ref().is_ok_and(Option::is_some);
        let was_revoked = is_listed || before.as_ref().is_some_and(|record| record.state().revocation().is_some());
        let is_cut_off = self.cut_off || (self.vacate && after.state().is_contested(change.at));
        if was_revoked && let Err(error) = unlist(session, name, listed_at).await {
            warnings.push(format!("the admission policy refuses it until a running server takes it out: {error:#}"));
        }
        if before.is_none() && !is_listed {
            warnings
                .push(format!("{name} had no record, so this only lifts the join window for a machine of that name"));
        }
        if was_revoked && !is_cut_off && !is_retired {
            warnings.push(
                "its certificates and join secret work again; if they were stolen, run this again with --cut-off"
                    .to_owned(),
            );
        }
        let until = window_end.unwrap_or(change.at);
        let effects = if *is_retired {
            "Its machine stays retired, and another may take the name.".to_owned()
        } else {
            self.effects(until)
        };
        Ok(Released { until, effects, change, is_cut_off, warnings })
    }

    async fn print_one(&self, session: &Session, name: &NodeName, released: Released) -> Result<()> {
        let Released { change, until, effects, is_cut_off, mut warnings } = released;
        if is_cut_off {
            warnings.extend(cut_off_warning(session, name).await.map(str::to_owned));
        }
        warnings.iter().for_each(warn);
        let json = json!({ "name": name, "change": change, "releasedUntil": until, "warnings": warnings });
        session.print(format!("Released {name}. {effects}"), &json);
        Ok(())
    }

    /// The flags that change what a release does, for the history.
    fn flags(&self) -> String {
        let all = [(self.keep_secret, "--keep-secret"), (self.cut_off, "--cut-off"), (self.vacate, "--vacate")];
        all.iter().filter(|(is_given, _)| *is_given).map(|(_, flag)| *flag).collect::<Vec<_>>().join(" ")
    }

    fn effects(&self, until: Timestamp) -> String {
        let voided = if self.cut_off { "Its certificates and join secret are void. " } else { "" };
        if self.keep_secret {
            "Its machine may join with the secret that it has.".to_owned()
        } else if self.vacate {
            format!(
                "{voided}Its machine is forgotten, with any approval, and its certificates are cut off. Any machine that the \
                 rules admit may take the name, and needs no join window until {until}."
            )
        } else {
            format!("{voided}Its machine may join, with a new secret if need be, until {until}.")
        }
    }
}

/// What certificates that were cut off can still do, unless every API server has the authorization webhook.
pub async fn cut_off_warning(session: &Session, name: &NodeName) -> Option<&'static str> {
    let found = Enforcement::find(session.cluster()?, &Subject::Any(name.to_string()), Duration::ZERO).await;
    (found.of(&[Layer::AuthorizationWebhook]) != Coverage::Everywhere).then_some(
        "without the authorization webhook, its earlier certificates can still read the Secrets of pods under this name; if \
         they were stolen, keep the name revoked instead",
    )
}

/// A running server would do this too, but none may be running.
async fn unlist(session: &Session, name: &NodeName, listed_at: &Result<Option<Timestamp>>) -> Result<()> {
    let listed_at = *listed_at.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    let Some((client, at)) = session.client.as_ref().zip(listed_at) else { return Ok(()) };
    admission_policy::update(client, &[(name.to_string(), Edit::Remove(at))].into()).await
}
