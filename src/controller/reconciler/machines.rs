//! The step that asks the cloud about a record's machine. One answer serves both the review and the check of presence.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::absences::Answers;
use super::pace::Pace;
use super::review::Findings;
use crate::admission::Admission;
use crate::controller::work_queue::WorkQueue;
use crate::decision::Purpose;
use crate::judge::Judge;
use crate::ledger::{Ledger, NodeJoin, Owner, StoreError};
use crate::machine::Presence;
use crate::wire::{Reason, Refusal};

/// How many machines are checked at once. It is enough to fill one batch of EC2 look-ups.
pub const IN_FLIGHT: usize = 200;

/// How many of them may call the API server at once. It is low, to leave most of the calls for joins.
const CALLS_IN_FLIGHT: usize = 8;

/// A machine that was taken for gone because it was absent is looked for in every round for this long.
const RECENTLY_GONE: SignedDuration = SignedDuration::from_hours(24);

/// The checks that are due for a record. Each stays due until it has been made.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Checks {
    pub presence: bool,
    /// Whether to look for the machine even if it was taken for gone long ago.
    pub long_gone: bool,
    pub review: bool,
}

pub struct MachineStep {
    pub queue: WorkQueue,
    pub findings: Findings,
    due: Mutex<BTreeMap<Arc<str>, Checks>>,
    round: watch::Sender<Round>,
    pub pace: Pace,
    api_calls: Semaphore,
}

#[derive(Default)]
struct Round {
    /// The records that have not had their first attempt in this round.
    waiting: BTreeSet<Arc<str>>,
    answers: Answers,
}

/// What became of a review.
enum Review {
    /// The cloud lists the machine, and it has been judged.
    Listed,
    /// There was nothing to judge, or the config rules the machine out with no look-up.
    NotAsked,
    /// The cloud gives no facts to judge, for this reason.
    NotRunning(Refusal),
}

impl Checks {
    pub const REVIEW: Self = Self { presence: false, long_gone: false, review: true };
}

impl MachineStep {
    pub fn new() -> Self {
        Self {
            queue: record_queue(),
            findings: Findings::default(),
            due: Mutex::default(),
            round: watch::Sender::default(),
            pace: Pace::new(),
            api_calls: Semaphore::new(CALLS_IN_FLIGHT),
        }
    }

    pub fn request(&self, names: Vec<Arc<str>>, checks: Checks) {
        for name in names {
            self.keep_due(&name, checks);
            self.queue.add(name);
        }
    }

    /// Has every record tried once, and returns what the clouds said. Those that failed go on being retried.
    pub async fn run_round(&self, names: Vec<Arc<str>>, checks: Checks) -> Answers {
        self.pace.set_fleet(names.len());
        self.round.send_replace(Round { waiting: names.iter().cloned().collect(), answers: Answers::default() });
        self.request(names, checks);
        drop(self.round.subscribe().wait_for(|round| round.waiting.is_empty()).await);
        self.round.send_replace(Round::default()).answers
    }

    /// Keeps the brake's fleet and the findings in step with a record that may have changed.
    pub fn note_record(&self, judge: &Judge, name: &str, record: Option<&NodeJoin>) {
        let owner = record.and_then(|record| record.state().active_owner());
        match owner {
            Some(_) => judge.brake.lock().add(name),
            None => judge.brake.lock().remove(name),
        }
        if self.findings.withdraw_if_outdated(name, owner) && owner.is_some() {
            self.request(vec![name.into()], Checks::REVIEW);
        } else if record.is_none() && self.due.lock().contains_key(name) {
            // No round will list the name again, so its checks are ended now.
            self.queue.add(name.into());
        }
    }

    pub async fn reconcile(&self, admission: &Admission, name: &Arc<str>) -> Result<()> {
        let Some(mut checks) = self.due.lock().remove(name) else { return Ok(()) };
        let is_in_round = checks.presence;
        let outcome = self.check(admission, name, &mut checks).await;
        self.keep_due(name, checks);
        self.round.send_if_modified(|round| is_in_round && round.waiting.remove(name) && round.waiting.is_empty());
        outcome
    }

    /// Makes the checks, and clears each one that it has finished.
    async fn check(&self, admission: &Admission, name: &str, checks: &mut Checks) -> Result<()> {
        let Some(mut record) = readable_record(&admission.ledger, name)? else {
            admission.judge.brake.lock().remove(name);
            *checks = Checks::default();
            return Ok(());
        };
        let is_reviewed = checks.review && record.state().active_owner().is_some();
        let owner = record.state().owner();
        let is_looked_for = checks.presence && owner.is_some_and(|owner| may_exist(owner, checks.long_gone));
        if let Some(owner) = owner.filter(|_| is_reviewed || is_looked_for) {
            self.pace.wait_for(admission, owner).await;
        }

        let mut review = if checks.review { self.review(admission, &record).await } else { Ok(Review::NotAsked) };
        let is_not_running = matches!(review, Ok(Review::NotRunning(_)));
        // A machine that is not running is reviewed again in the next round.
        checks.review &= is_not_running || review.is_err();
        if is_looked_for || is_not_running {
            let presence = match (&review, record.state().owner()) {
                (Ok(Review::Listed), _) | (_, None) => Presence::Present,
                (_, Some(owner)) => (admission.judge.authorizers.presence(&owner.stored_machine()).await)
                    .context("cannot tell whether its machine still exists")?,
            };
            // A stopped machine has nothing to renew. Any other stays unjudged, since the cloud may be at fault.
            match review {
                Ok(Review::NotRunning(why)) if why.is_stopped || why.reason == Reason::MachineGone => {
                    admission.judge.brake.lock().count(name, &[]);
                    review = Ok(Review::NotAsked);
                }
                Ok(Review::NotRunning(why)) if presence == Presence::Present => review = Err(why.into()),
                _ => {}
            }
            let _slot = self.api_calls.acquire().await;
            let lifecycle = admission.lifecycle();
            record = lifecycle.check_kubelet(lifecycle.record_presence(record, presence).await?).await?;
            self.round.send_if_modified(|round| {
                round.answers.add(&lifecycle, &record, presence);
                false
            });
        }
        if checks.presence {
            let _slot = self.api_calls.acquire().await;
            collect(admission, &record).await.context("cannot remove its record")?;
        }
        *checks = Checks { review: checks.review, ..Checks::default() };
        review.map(drop).context("cannot review it")
    }

    async fn review(&self, admission: &Admission, record: &NodeJoin) -> Result<Review> {
        let Admission { judge, ledger, .. } = admission;
        let Some(owner) = record.state().active_owner() else {
            judge.brake.lock().remove(record.name());
            return Ok(Review::NotAsked);
        };
        let inputs = match judge.gather_for_node(ledger, record.name(), owner, Purpose::Review).await {
            Err(refusal) if matches!(refusal.reason, Reason::MachineNotReady | Reason::MachineGone) => {
                return Ok(Review::NotRunning(refusal));
            }
            inputs => inputs?,
        };
        if let Some(event) = self.findings.review(&judge.policy, record.name(), owner, &inputs) {
            let _slot = self.api_calls.acquire().await;
            ledger.record(record.name(), &event).await.context("cannot add a computed label")?;
        }
        Ok(if inputs.machine.is_ok() { Review::Listed } else { Review::NotAsked })
    }

    fn keep_due(&self, name: &Arc<str>, checks: Checks) {
        if checks != Checks::default() {
            let mut all = self.due.lock();
            let due = all.entry(Arc::clone(name)).or_default();
            due.presence |= checks.presence;
            due.long_gone |= checks.long_gone;
            due.review |= checks.review;
        }
    }
}

pub fn record_queue() -> WorkQueue {
    WorkQueue::new(|node, cause| tracing::warn!(node = &**node, cause, "cannot reconcile a record yet"))
}

/// The record as it was last seen. One that cannot be read counts as none, since it has an alert of its own.
pub fn readable_record(ledger: &Ledger, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
    match ledger.last_seen(name) {
        Err(StoreError::Unreadable { .. }) => Ok(None),
        record => record,
    }
}

/// An owner that counts as gone is looked for only if it was merely absent, since then it may turn up again.
fn may_exist(owner: &Owner, includes_long_gone: bool) -> bool {
    let may_turn_up = |gone_at: Timestamp| {
        owner.absent_since().is_some()
            && (includes_long_gone || Timestamp::now().duration_since(gone_at) < RECENTLY_GONE)
    };
    owner.has_cloud() && owner.gone_at().is_none_or(may_turn_up)
}

/// Deletes the record if nothing needs it any more.
async fn collect(admission: &Admission, record: &NodeJoin) -> Result<()> {
    admission.clocks.check()?;
    match admission.ledger.collect(record).await {
        Ok(true) => {
            let machine = record.state().machine().unwrap_or_default();
            tracing::info!(target: "audit", node = record.name(), machine, action = "collect", "lifecycle");
            Ok(())
        }
        Ok(false) | Err(StoreError::Conflict) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
