//! Believes every caller. For trials, and for networks or mutual TLS that do the vouching.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Authorizer, Built, Evidence, FactSchema, Facts, HostName};
use crate::wire::{NodeName, Refusal};

pub(super) const VOCABULARY: FactSchema = FactSchema {
    family: "alwaysallow",
    keys: &[],
    required: &[],
    namings: &["requested"],
    has_cloud: false,
    self_named: true,
};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {}

struct AlwaysAllow;

pub(super) fn build(_: &Settings) -> Built {
    tracing::warn!(
        "INSECURE: the alwaysallow authorizer is on. It checks no identity: whoever can reach this port, and pass any \
         mutual TLS and sourceAddress that you set, can become a node under any free name"
    );
    Ok(Arc::new(AlwaysAllow))
}

#[async_trait]
impl Authorizer for AlwaysAllow {
    fn schema(&self) -> &'static FactSchema {
        &VOCABULARY
    }

    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let name = evidence.request.node_name.as_deref();
        let name = name.ok_or_else(|| Refusal::malformed("`nodeName` is required with alwaysallow."))?;
        let name: NodeName = name.parse().map_err(|why| Refusal::malformed(format!("`nodeName`: {why}.")))?;
        Ok(Facts {
            id: format!("alwaysallow:{name}"),
            names: [("requested", name.to_string())].into(),
            serving_names: vec![HostName::Address(evidence.caller)],
            ..Facts::default()
        })
    }
}
