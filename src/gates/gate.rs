//! The traits that a gate implements, and what it is built from.

use std::collections::BTreeMap;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::decision::Candidate;
use crate::kube::Right;
use crate::machine::{Provisioner, Vouchers};
use crate::settings::{ConfigPath, Folder};
use crate::wire::{ProviderId, Refusal};

/// A gate's line in the list of gates.
#[async_trait]
pub trait GateEntry: Sync {
    /// Returns `None` if the config does not need the gate.
    async fn build(&self, context: &BuildContext<'_>) -> anyhow::Result<Option<Box<dyn Gate>>>;

    /// Finds the errors that can be seen without reading a file.
    fn check(&self, _: &BuildContext<'_>, _is_standalone: bool) -> anyhow::Result<()> {
        Ok(())
    }

    /// What the server's account must be allowed to do in its own cluster.
    fn rights(&self, _: &BuildContext<'_>) -> Vec<Right> {
        Vec::new()
    }
}

#[async_trait]
pub trait Gate: Send + Sync {
    /// Passes or refuses a machine that the rules admit. If the gate cannot ask, the refusal must be a retry.
    async fn check(&self, _: &Candidate<'_>) -> Result<(), Refusal> {
        Ok(())
    }

    /// What its provisioner says of a machine.
    async fn vouchers(&self, _: &ProviderId) -> Vouchers {
        Vouchers::new()
    }

    /// Logs anything that is wrong with the gate's own setup. It is called once for each config.
    async fn report(&self) {}

    /// Why the gate cannot ask at present.
    fn problem(&self) -> Option<String> {
        None
    }
}

/// What a gate may need from the config. Each gate decides from this whether it is on.
pub struct BuildContext<'a> {
    /// Absent when standalone.
    pub client: Option<&'a kube::Client>,
    /// Absent if no rule gives tokens.
    pub tokens: Option<&'a TokenSettings>,
    /// The provisioners that the rules name, each with whether a rule reads its objects.
    pub provisioners: BTreeMap<Provisioner, bool>,
    pub cluster_api: Option<&'a ClusterApiSettings>,
    pub cluster_name: &'a str,
    pub folder: &'a Folder,
}

/// The `tokens` block of the config file.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TokenSettings {
    pub(super) accept_auto_approval: bool,
}

/// Where Cluster API keeps this cluster's Machines and MachinePools.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClusterApiSettings {
    // There is no default, and no search of all namespaces, since whoever may write to one could vouch for a machine.
    pub(super) namespace: String,
    /// The name of the Cluster object, if it is not `cluster.name`.
    pub(super) cluster_name: Option<String>,
    /// The management cluster, if it is not this one.
    pub(super) kubeconfig: Option<ConfigPath>,
}
