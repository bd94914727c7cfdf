//! The trait that a gate implements, and what it is built from.

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::machine::{Machine, Proved};
use crate::wire::Refusal;

#[async_trait]
pub trait Gate: Send + Sync {
    /// Passes or refuses a machine that the rules admit. If the gate cannot ask, the refusal must be a retry.
    async fn check(&self, machine: &Machine<Proved<'_>>) -> Result<(), Refusal>;

    /// Logs anything that is wrong with the gate's own setup. It is called once for each config.
    async fn report(&self) {}
}

/// What a gate may need from the config. Each gate decides from this whether it is on.
pub struct BuildContext<'a> {
    /// Absent when standalone.
    pub client: Option<&'a kube::Client>,
    /// Absent if no rule gives tokens.
    pub tokens: Option<&'a TokenSettings>,
}

/// The `tokens` block of the config file.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TokenSettings {
    pub(super) accept_auto_approval: bool,
}
