//! `vouchedBy: clusterApi`: a Machine or MachinePool of this cluster must name the machine. Those objects can be in a
//! management cluster.

use anyhow::{Context, Result};
use async_trait::async_trait;
use serde::Deserialize;

use super::gate::{BuildContext, ClusterApiSettings, Gate, GateEntry};
use super::vouching::{Listing, Metadata, Resource, VouchingGate};
use crate::kube::{Right, connect_with};
use crate::machine::{Provisioner, Voucher};
use crate::settings::{AtKey, ensure_at};
use crate::text::quoted;
use crate::wire::NodeName;

/// The fields that are read here are the same in both.
const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];

/// Machines come first, since a pool's own Machine says more about one machine than the pool does.
const KINDS: [(&str, &str); 2] = [("Machine", "machines"), ("MachinePool", "machinepools")];

const NEEDS_A_KUBECONFIG: &str = "a standalone server needs it, to find the Machines";

/// A Machine or a MachinePool.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    cluster_name: String,
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
    #[serde(rename = "providerIDList")]
    provider_id_list: Vec<String>,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    node_ref: Option<Metadata>,
}

pub struct Entry;

#[async_trait]
impl GateEntry for Entry {
    async fn build(&self, context: &BuildContext<'_>) -> Result<Option<Box<dyn Gate>>> {
        let Some(&is_read) = context.provisioners.get(&Provisioner::ClusterApi) else { return Ok(None) };
        let settings = settings(context)?;
        let client = match &settings.kubeconfig {
            Some(file) => connect_with(&file.at(context.folder)).await.context("clusterApi.kubeconfig")?,
            None => context.client.context(NEEDS_A_KUBECONFIG).at_key("clusterApi.kubeconfig")?.clone(),
        };
        let mut gate = VouchingGate::new(Provisioner::ClusterApi, client, is_read);
        for (kind, name) in KINDS {
            let path =
                |version: &str| format!("/apis/cluster.x-k8s.io/{version}/namespaces/{}/{name}", settings.namespace);
            let cluster = settings.cluster_name.as_deref().unwrap_or(context.cluster_name).to_owned();
            let resource = Resource { name, paths: VERSIONS.map(path).into() };
            gate = gate.following(resource, move |object| read(kind, &cluster, object));
        }
        Ok(Some(Box::new(gate)))
    }

    fn check(&self, context: &BuildContext<'_>, is_standalone: bool) -> Result<()> {
        if !context.provisioners.contains_key(&Provisioner::ClusterApi) {
            return Ok(());
        }
        let ClusterApiSettings { namespace, kubeconfig, .. } = settings(context)?;
        ensure_at!(
            namespace.parse::<NodeName>().is_ok() && !namespace.contains('.'),
            "clusterApi.namespace",
            "{} is not the name of a namespace",
            quoted(namespace)
        );
        ensure_at!(!is_standalone || kubeconfig.is_some(), "clusterApi.kubeconfig", "{NEEDS_A_KUBECONFIG}");
        Ok(())
    }

    fn rights(&self, context: &BuildContext<'_>) -> Vec<Right> {
        let is_on = context.provisioners.contains_key(&Provisioner::ClusterApi);
        let Some(settings) = context.cluster_api.filter(|settings| is_on && settings.kubeconfig.is_none()) else {
            return Vec::new();
        };
        let targets = KINDS.map(|(_, name)| format!("{name}.cluster.x-k8s.io@{}", settings.namespace));
        targets.iter().flat_map(|target| Right::each("list watch", target)).collect()
    }
}

fn settings<'a>(context: &BuildContext<'a>) -> Result<&'a ClusterApiSettings> {
    context
        .cluster_api
        .context("clusterApi needs `clusterApi.namespace`, which is that of the Cluster")
        .at_key("vouchedBy")
}

fn read(kind: &str, cluster: &str, Object { metadata, spec, status }: Object) -> Listing {
    let provider_ids = spec.provider_id.into_iter().chain(spec.provider_id_list);
    let mut labels = spec.template.metadata.labels;
    labels.extend(metadata.labels);
    Listing {
        provider_ids: provider_ids.filter(|_| spec.cluster_name == cluster).collect(),
        voucher: Voucher {
            kind: kind.to_owned(),
            name: metadata.name,
            labels,
            is_deleting: metadata.deletion_timestamp.is_some(),
            node: status.node_ref.map(|node| node.name),
            ..Voucher::default()
        },
    }
}
