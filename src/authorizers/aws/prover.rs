//! Fetches the instance identity document.

use super::imds::{Imds, is_on_ec2};
use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::wire::Secret;

pub const PROVER: ProverEntry = ProverEntry { fits: is_on_ec2, flags: Vec::new, build };

struct Document(Imds);

fn build(_: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    Ok(Box::new(Document(Imds::from_environment()?)))
}

impl Prover for Document {
    fn family(&self) -> &'static str {
        "aws"
    }

    fn machine_ids(&self, deadline: &Deadline) -> Option<Vec<String>> {
        self.0.instance_id(deadline).map(|id| vec![id])
    }

    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        let session = self.0.session(attempt.deadline)?;
        let document = session.get("dynamic/instance-identity/rsa2048")?;
        session.check_in_service()?;
        Ok(Some(document.into()))
    }
}
