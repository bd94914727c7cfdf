//! A config's rules, with what they need to judge live machines using the admin's own credentials.

use anyhow::Result;
use kube::Client;

use super::output::warn;
use crate::authorizers::Authorizers;
use crate::config::Config;
use crate::gates::Gates;
use crate::ledger::Ledger;
use crate::lifecycle::{self, Lifecycle};
use crate::policy::Policy;

/// How many machines a command judges at once. It is enough for their look-ups in the cloud to be batched.
pub const IN_FLIGHT: usize = 50;

pub struct Rules {
    pub authorizers: Authorizers,
    pub policy: Policy,
    pub gates: Gates,
    /// False if the provisioners cannot be reached from here.
    pub asks_provisioners: bool,
    settings: lifecycle::Settings,
}

impl Rules {
    pub async fn new(config: &Config, client: Option<&Client>) -> Result<Self> {
        let policy = config.policy(&config.own_names())?;
        let mut context = config.gates(&policy, client);
        context.provisioners.values_mut().for_each(|is_read| *is_read = true);
        let gates = Gates::new(&context).await.inspect_err(|error| {
            warn(format_args!("no provisioner is asked ({error:#}); to ask, run this where the server runs"));
        });
        Ok(Self {
            authorizers: config.authorizers.enabled().build_for_admin(&config.folder)?,
            asks_provisioners: gates.is_ok(),
            gates: gates.unwrap_or_default(),
            settings: config.lifecycle,
            policy,
        })
    }

    pub fn lifecycle<'a>(&'a self, ledger: &'a Ledger) -> Lifecycle<'a> {
        let Self { authorizers, policy, gates, settings, .. } = self;
        Lifecycle { authorizers, policy, gates, ledger, settings: *settings }
    }
}
