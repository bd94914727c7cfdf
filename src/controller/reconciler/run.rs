//! Says when each record is due: when it or its Node changes, when the config changes, and at each `checkInterval`.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::absences::AbsenceHistory;
use super::adoption::Adopter;
use super::history::{HistoryStep, find_unseen_edits};
use super::labels::{Labeller, Meta};
use super::machines::{self, Checks, MachineStep, readable_record, record_queue};
use super::revocations::PolicyWriter;
use super::tokens::TokenCleaner;
use super::webhooks::WebhookWriter;
use crate::admission::{Admission, LiveAdmission};
use crate::controller::renewals;
use crate::controller::work_queue::{Attempt, WorkQueue};
use crate::enforcement::webhook_config::Endpoint;
use crate::kube::watch::{self, Event};
use crate::policy::Policy;
use crate::telemetry::decision_log;
use crate::telemetry::metrics::METRICS;
use crate::telemetry::replica_status::Notice;

/// A review can cost more calls than a check of presence, so only one round in this many has one.
const REVIEW_EVERY: u64 = 6;

/// One round in this many also looks for the machines that were taken for gone more than a day ago.
const LONG_GONE_EVERY: u64 = 12;

/// How many records may call the API server at once. It is low, to leave most of the calls for joins.
const OBJECTS_IN_FLIGHT: usize = 16;

/// Stands for a record's name in work that concerns them all.
const FLEET: &str = "the fleet";
const HISTORY: &str = "the history";
const APPROVAL_LIST: &str = "the approval list";

/// How often the list is checked for what a command of an earlier release has put there.
const APPROVAL_LIST_INTERVAL: Duration = Duration::from_secs(30);

pub struct Reconciler {
    live: LiveAdmission,
    machines: MachineStep,
    objects: WorkQueue,
    history: HistoryStep,
    /// Its names are [`FLEET`], [`HISTORY`] and [`APPROVAL_LIST`].
    survey: WorkQueue,
    /// Absent when standalone.
    cluster: Option<Cluster>,
    /// Why the latest round could not weigh the absent machines.
    round_failure: Mutex<Option<String>>,
}

struct Cluster {
    client: Client,
    adopter: Adopter,
    labels: Labeller,
    tokens: TokenCleaner,
    policy: PolicyWriter,
    webhooks: WebhookWriter,
}

impl Reconciler {
    pub fn new(client: Option<&Client>, live: LiveAdmission) -> Self {
        let cluster = client.map(|client| Cluster {
            client: client.clone(),
            adopter: Adopter::default(),
            labels: Labeller::new(client),
            tokens: TokenCleaner::new(client),
            policy: PolicyWriter::new(client, Arc::clone(&live.borrow().listed)),
            webhooks: WebhookWriter::new(client),
        });
        let survey = WorkQueue::new(|_, cause| tracing::warn!(cause, "cannot finish a check of the fleet"));
        Self {
            live,
            machines: MachineStep::new(),
            objects: record_queue(),
            history: HistoryStep::default(),
            survey,
            cluster,
            round_failure: Mutex::default(),
        }
    }

    /// Runs until it is dropped. The queues and the schedule carry on through a reload.
    pub async fn run(&self) {
        // The policy is followed even while the records cannot be listed, since the webhooks then go by its names.
        let policy = async {
            if let Some(cluster) = &self.cluster {
                cluster.policy.run(|name| self.objects.add(name.into())).await;
            }
        };
        tokio::join!(policy, self.run_queues());
    }

    /// Has the API servers call the admission webhooks at this endpoint. Runs until it is dropped.
    pub async fn configure_webhooks(&self, endpoint: &Endpoint) {
        if let Some(cluster) = &self.cluster {
            cluster.webhooks.run(endpoint).await;
        }
    }

    /// The name whose revocation is the least likely to be in force yet.
    pub fn latest_revoked(&self) -> Option<String> {
        self.cluster.as_ref()?.policy.latest_revoked()
    }

    async fn run_queues(&self) {
        let mut live = self.live.clone();
        let first = Arc::clone(&live.borrow_and_update());
        let changes = first.ledger.changes().map(|name| self.objects.add(name)).collect::<()>();
        let (recorder, removals) = (Arc::clone(&first.history), first.ledger.removals());
        self.survey.add(APPROVAL_LIST.into());
        self.start_count(&first).await;
        tokio::join!(
            changes,
            self.history
                .run(self.cluster.as_ref().map(|it| &it.client), recorder, removals, || self.admission_once_ready()),
            self.follow_config(live, first),
            self.run_rounds(),
            self.run_adoptions(),
            self.survey.run(2, |name| self.survey(name)),
            self.objects.run(OBJECTS_IN_FLIGHT, |name| self.reconcile_objects(name)),
            self.machines.queue.run(machines::IN_FLIGHT, |name| self.reconcile_machine(name)),
        );
    }

    /// What the rules say of the nodes on record.
    pub fn notices(&self) -> Vec<Notice> {
        let mut notices = self.machines.findings.notices(&self.live.borrow().judge.brake.lock());
        notices.extend(self.cluster.iter().flat_map(|cluster| cluster.adopter.notices()));
        notices
    }

    /// What keeps failing: each record's name, or [`FLEET`], with the cause.
    pub fn failures(&self) -> Vec<(String, String)> {
        let of_writers = self.cluster.iter().flat_map(|it| [it.policy.batch.failure(), it.webhooks.batch.failure()]);
        let of_fleet = of_writers
            .chain([self.round_failure.lock().clone(), self.history.failure()])
            .flatten()
            .map(|cause| (FLEET.to_owned(), cause));
        let of_adoption = self.cluster.iter().flat_map(|cluster| cluster.adopter.failures());
        let of_queues = [&self.objects, &self.machines.queue, &self.survey].into_iter().flat_map(WorkQueue::failures);
        of_fleet.chain(of_adoption).chain(of_queues.map(|(name, cause)| (name.to_string(), cause))).collect()
    }

    async fn reconcile_machine(&self, name: Arc<str>) -> Attempt {
        self.machines.reconcile(&*self.admission_once_ready().await, &name).await.map(|()| None)
    }

    /// Each part is tried even if another fails.
    async fn reconcile_objects(&self, name: Arc<str>) -> Attempt {
        let admission = self.admission_once_ready().await;
        let Admission { ledger, judge, .. } = &*admission;
        let repair = ledger.remove_if_duplicate(&name).await;
        let record = readable_record(ledger, &name)?;
        self.machines.note_record(judge, &name, record.as_deref());
        let mut tidied = Ok(());
        if let Some(record) = record.as_deref().filter(|_| !ledger.is_duplicate(&name)) {
            admission.history.note_record(record);
            tidied = ledger.reconcile_decisions(record).await.context("cannot update its approval or exclusions");
        }
        let Some(cluster) = &self.cluster else { return tidied.map(|()| None) };
        if judge.policy.adopts() {
            cluster.adopter.note_record(&name, record.as_deref());
        }
        cluster.webhooks.note_record(&name, record.as_deref());
        let listing = cluster.policy.reconcile(ledger, &name, record.as_deref()).await;
        let labels = cluster.labels.reconcile(&admission, record.as_deref()).await;
        let pause =
            cluster.tokens.reconcile(ledger, &name, record.as_deref()).await.context("cannot clean up a token")?;
        repair.context("cannot remove a duplicate record")?;
        listing.and(labels).and(tidied).map(|()| pause)
    }

    /// Follows the Nodes under each config in turn, and reviews the fleet when the config changes.
    async fn follow_config(&self, mut live: LiveAdmission, mut admission: Arc<Admission>) {
        // The first round reviews the fleet under the first config.
        let mut is_new = false;
        loop {
            let review = async {
                if is_new {
                    self.machines.request(self.start_count(&admission).await, Checks::REVIEW);
                }
            };
            let nodes = async {
                if let Some(cluster) = &self.cluster {
                    self.follow_nodes(cluster, &admission.judge.policy).await;
                }
            };
            let work = async { tokio::join!(review, nodes, std::future::pending::<()>()) };
            tokio::select! {
                _ = work => {}
                Ok(()) = live.changed() => {}
            }
            admission = Arc::clone(&live.borrow_and_update());
            is_new = true;
        }
    }

    /// Follows the Nodes, for their labels and their adoption. If no rule needs that, it stops after one list, which finds
    /// the labels that an earlier config gave.
    async fn follow_nodes(&self, Cluster { client, adopter, labels, .. }: &Cluster, policy: &Policy) {
        let keys = policy.gives_labels().then(|| policy.label_keys());
        let note = |meta: &Meta, is_listed: bool| {
            if policy.adopts() {
                adopter.note_node(meta.name_any(), meta.uid(), meta.creation_timestamp().map(|time| time.0));
            }
            if labels.note(meta, keys.as_ref(), is_listed) {
                self.objects.add(meta.name_any().into());
            }
        };
        adopter.clear();
        let mut events = std::pin::pin!(watch::follow::<Meta>(client, None, METRICS.watch_broken("nodes")));
        let mut listed = HashSet::new();
        let mut last_failure = String::new();
        while let Some(event) = events.next().await {
            match event {
                Event::ListStarted => listed.clear(),
                Event::Listed(Ok(meta)) => {
                    note(&meta, true);
                    listed.insert(meta.name_any());
                }
                Event::ListFinished => {
                    let listed = std::mem::take(&mut listed);
                    labels.note_list(&listed);
                    adopter.note_list(&listed);
                    if keys.is_none() && !policy.adopts() {
                        return;
                    }
                }
                Event::Changed(Ok(meta)) => note(&meta, false),
                Event::Deleted(Ok(meta)) => {
                    labels.forget(&meta.name_any());
                    if policy.adopts() {
                        adopter.note_node(meta.name_any(), None, None);
                    }
                }
                Event::Broken(failure) if failure.cause != last_failure => {
                    tracing::warn!(cause = failure.cause, "cannot watch Nodes, so none is labelled or adopted");
                    last_failure = failure.cause;
                }
                Event::Listed(_) | Event::Changed(_) | Event::Deleted(_) | Event::Broken(_) => {}
            }
        }
    }

    async fn run_adoptions(&self) {
        let Some(cluster) = &self.cluster else { return };
        loop {
            if !cluster.adopter.run_round(&*self.admission_once_ready().await, &self.machines.pace).await {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Tells a config's brake which nodes it has to count, and returns their names.
    async fn start_count(&self, admission: &Admission) -> Vec<Arc<str>> {
        let mut active = Vec::new();
        for name in self.names().await {
            // A record that cannot be read now is counted, and its own review finds out.
            let record = admission.ledger.last_seen(&name);
            if record.map_or(true, |record| record.is_some_and(|record| record.state().active_owner().is_some())) {
                active.push(name);
            }
            tokio::task::coop::consume_budget().await;
        }
        self.machines.findings.clear();
        admission.judge.brake.lock().start(active.iter().map(ToString::to_string).collect());
        active
    }

    /// Makes every record due at each `checkInterval`. They are due together, so that their look-ups can be batched,
    /// and so that each absence can be weighed against all the others.
    async fn run_rounds(&self) {
        let mut live = self.live.clone();
        let mut history = AbsenceHistory::default();
        for number in 0_u64.. {
            let names = self.names().await;
            let started = Instant::now();
            names.iter().for_each(|name| self.objects.add(name.clone()));
            let checks =
                Checks { presence: true, long_gone: number % LONG_GONE_EVERY == 0, review: number % REVIEW_EVERY == 0 };
            self.survey.add(FLEET.into());
            if checks.review {
                self.survey.add(HISTORY.into());
            }
            let answers = self.machines.run_round(names, checks).await;
            let outcome = history.settle(&*self.admission_once_ready().await, answers).await;
            let failure = outcome.context("cannot record that machines are gone").err();
            let failure = failure.map(|error| format!("{error:#}"));
            failure.iter().for_each(|cause| tracing::warn!(cause, "cannot finish a check of the fleet"));
            *self.round_failure.lock() = failure;

            // A reload can change the interval, and does not start a round by itself.
            let ended = Instant::now();
            loop {
                let interval = live.borrow_and_update().lifecycle.check_interval.0;
                tokio::select! {
                    () = tokio::time::sleep_until((started + interval).max(ended + interval / 5)) => break,
                    Ok(()) = live.changed() => {}
                }
            }
        }
    }

    async fn survey(&self, name: Arc<str>) -> Attempt {
        match &*name {
            HISTORY => self.survey_history().await,
            APPROVAL_LIST => self.carry_over_approvals().await,
            _ => self.survey_fleet().await,
        }
    }

    async fn survey_history(&self) -> Attempt {
        let admission = self.admission_once_ready().await;
        admission.history.prune(admission.retention).await?;
        if let Some(Cluster { client, .. }) = &self.cluster {
            let edits = find_unseen_edits(client, &admission.ledger).await?;
            edits.into_iter().for_each(|edit| admission.history.note_if_new(edit));
            decision_log::remove_old(client).await?;
        }
        Ok(None)
    }

    async fn carry_over_approvals(&self) -> Attempt {
        let admission = self.admission_once_ready().await;
        if admission.judge.policy.needs_approvals() {
            let list = admission.ledger.approvals().await?;
            let decided: Vec<_> = list.approved().keys().chain(list.rejected().keys()).collect();
            admission.ledger.carry_over(&list, &decided).await?;
        }
        Ok(Some(APPROVAL_LIST_INTERVAL))
    }

    async fn survey_fleet(&self) -> Attempt {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        let ledger = Arc::clone(&self.admission_once_ready().await.ledger);
        renewals::measure(&cluster.client, &ledger).await.context("cannot tell whether every Node will be renewed")?;
        cluster.webhooks.check_nodes().await.context("cannot tell which cut-off names still have Nodes")?;
        Ok(None)
    }

    async fn names(&self) -> Vec<Arc<str>> {
        loop {
            match self.admission_once_ready().await.ledger.names() {
                Ok(names) => return names,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Waits while the ledger is unavailable or our clock is wrong. Each has its own alert, and is no record's fault.
    async fn admission_once_ready(&self) -> Arc<Admission> {
        loop {
            let admission = Arc::clone(&self.live.borrow());
            let _ = admission.ledger.first_contact().await;
            if admission.ledger.readiness().is_ok() && admission.clocks.check().is_ok() {
                return admission;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
