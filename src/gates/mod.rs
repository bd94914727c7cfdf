//! Checks that ask someone else before a machine is admitted. They run after the rules, and before the ledger.

mod gate;
mod token_approval;

use self::gate::Gate;
pub use self::gate::{BuildContext, TokenSettings};
use crate::machine::{Machine, Proved};
use crate::wire::Refusal;

/// The gates of one config.
pub struct Gates(Vec<Box<dyn Gate>>);

/// Proof that every gate has passed a machine. Only [`Gates::check`] makes one.
pub struct GatesPassed(());

impl Gates {
    pub fn new(context: &BuildContext<'_>) -> Self {
        // The list of gates, in the order in which they are asked.
        let all = [token_approval::build(context)];
        Self(all.into_iter().flatten().collect())
    }

    pub async fn check(&self, machine: &Machine<Proved<'_>>) -> Result<GatesPassed, Refusal> {
        for gate in &self.0 {
            gate.check(machine).await?;
        }
        Ok(GatesPassed(()))
    }

    /// Logs what would make a gate refuse, so that the admin hears of it before a node does.
    pub async fn report(&self) {
        futures::future::join_all(self.0.iter().map(|gate| gate.report())).await;
    }
}
