//! `vouchedBy: karpenter`: a NodeClaim in this cluster must name the machine.

use anyhow::{Context, Result};
use async_trait::async_trait;
use serde::Deserialize;

use super::gate::{BuildContext, Gate, GateEntry};
use super::vouching::{Listing, Metadata, Resource, VouchingGate};
use crate::kube::Right;
use crate::machine::{Provisioner, Voucher};
use crate::settings::{AtKey, ensure_at};

const NEEDS_A_CLUSTER: &str = "karpenter needs a cluster, and this server is standalone";

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeClaim {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_class_ref: Reference,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
    node_name: Option<String>,
}

pub struct Entry;

#[async_trait]
impl GateEntry for Entry {
    async fn build(&self, context: &BuildContext<'_>) -> Result<Option<Box<dyn Gate>>> {
        let Some(&is_read) = context.provisioners.get(&Provisioner::Karpenter) else { return Ok(None) };
        let client = context.client.context(NEEDS_A_CLUSTER).at_key("vouchedBy")?.clone();
        let claims = Resource { name: "nodeclaims", paths: vec!["/apis/karpenter.sh/v1/nodeclaims".to_owned()] };
        Ok(Some(Box::new(VouchingGate::new(Provisioner::Karpenter, client, is_read).following(claims, read))))
    }

    fn check(&self, context: &BuildContext<'_>, is_standalone: bool) -> Result<()> {
        ensure_at!(!is_standalone || !is_on(context), "vouchedBy", "{NEEDS_A_CLUSTER}");
        Ok(())
    }

    fn rights(&self, context: &BuildContext<'_>) -> Vec<Right> {
        if is_on(context) { Right::each("list watch", "nodeclaims.karpenter.sh") } else { Vec::new() }
    }
}

fn is_on(context: &BuildContext<'_>) -> bool {
    context.provisioners.contains_key(&Provisioner::Karpenter)
}

fn read(NodeClaim { metadata, spec, status }: NodeClaim) -> Listing {
    Listing {
        provider_ids: status.provider_id.into_iter().collect(),
        voucher: Voucher {
            kind: "NodeClaim".to_owned(),
            name: metadata.name,
            labels: metadata.labels,
            node_class: spec.node_class_ref.name,
            is_deleting: metadata.deletion_timestamp.is_some(),
            node: status.node_name.filter(|name| !name.is_empty()),
        },
    }
}
