//! Gathers look-ups into few calls, since the whole account shares EC2's budget of 20 a second.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};

use super::ec2::Ec2;
use super::instance::Instance;
use crate::system::tasks::supervised;
use crate::wire::{Reason, Refusal};

/// The most values that an EC2 filter takes.
const LARGEST_BATCH: usize = 200;

/// Limits a replica to five calls a second, so that three replicas leave some of EC2's budget to other callers. The
/// pause comes after a call, so a lone join does not wait.
const PAUSE_AFTER_CALL: Duration = Duration::from_millis(200);

const CALLS_IN_FLIGHT: usize = 8;
const LONGEST_QUEUE: usize = 10_000;

type Answer = Result<Option<Instance>, Refusal>;
type Question = (String, oneshot::Sender<Answer>);

#[derive(Clone)]
pub struct Batcher(mpsc::Sender<Question>, Arc<Ec2>);

impl Batcher {
    pub fn start(ec2: Ec2) -> Self {
        let (sender, questions) = mpsc::channel(LONGEST_QUEUE);
        let ec2 = Arc::new(ec2);
        tokio::spawn(supervised("batches calls to EC2", dispatch(Arc::clone(&ec2), questions)));
        Self(sender, ec2)
    }

    pub fn ec2(&self) -> &Ec2 {
        &self.1
    }

    /// `None` means that EC2 answered, and does not know the instance.
    pub async fn describe(&self, id: &str) -> Answer {
        let (sender, answer) = oneshot::channel();
        self.0
            .try_send((id.to_owned(), sender))
            .map_err(|_| Refusal::new(Reason::RateLimited, "Too many instances are waiting for EC2. Try again."))?;
        answer.await.map_err(|_| Refusal::outage(Reason::CloudUnavailable, "the look-up was dropped"))?
    }
}

async fn dispatch(ec2: Arc<Ec2>, mut questions: mpsc::Receiver<Question>) {
    let slots = Arc::new(Semaphore::new(CALLS_IN_FLIGHT));
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        let mut batch: HashMap<String, Vec<oneshot::Sender<Answer>>> = HashMap::new();
        let Some((id, sender)) = questions.recv().await else { return };
        batch.entry(id).or_default().push(sender);
        while batch.len() < LARGEST_BATCH
            && let Ok((id, sender)) = questions.try_recv()
        {
            if !sender.is_closed() {
                batch.entry(id).or_default().push(sender);
            }
        }

        let ec2 = Arc::clone(&ec2);
        tokio::spawn(async move {
            let answers = ec2.describe(batch.keys().cloned().collect()).await;
            drop(slot);
            for (id, answer) in answers {
                let answer = answer.map_err(|cause| Refusal::outage(Reason::CloudUnavailable, cause));
                for sender in batch.remove(&id).into_iter().flatten() {
                    let _ = sender.send(answer.clone());
                }
            }
        });
        tokio::time::sleep(PAUSE_AFTER_CALL).await;
    }
}
