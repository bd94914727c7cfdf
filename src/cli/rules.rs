//! A config's rules, with what they need to judge live machines using the admin's own credentials.

use std::sync::Arc;

use anyhow::Result;
use kube::Client;

use super::output::warn;
use crate::config::Config;
use crate::gates::Gates;
use crate::judge::Judge;

/// How many machines a command judges at once. It is enough for their look-ups in the cloud to be batched.
pub const IN_FLIGHT: usize = 50;

pub async fn judge_of(config: &Config, client: Option<&Client>) -> Result<Judge> {
    let policy = config.policy(&config.own_names())?;
    let mut context = config.gates(&policy, client);
    context.provisioners.values_mut().for_each(|is_read| *is_read = true);
    let gates = Gates::new(&context).await.inspect_err(|error| {
        warn(format_args!("no provisioner is asked ({error:#}); to ask, run this where the server runs"));
    });
    Ok(Judge::new(config.authorizers.enabled().build_for_admin(&config.folder)?, policy, gates.ok().map(Arc::new)))
}
