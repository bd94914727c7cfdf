//! The manifests of the provisioners that launch machines themselves: Cluster API and Karpenter.

use anyhow::Result;

use super::folder::{CLUSTER_API_FILE, File, KARPENTER_FILE};
use super::plan::Plan;
use super::reader::field;
use super::user_data;
use super::yaml::{indent, yaml_text};
use crate::authorizers::setup::label;
use crate::client::files::STATE;
use crate::client::kubeadm;

/// Where Cluster API's bootstrap provider writes the JoinConfiguration, before it runs our commands.
const JOIN_CONFIG: &str = "/run/kubeadm/kubeadm-join-config.yaml";

/// The name of the objects that are written.
pub fn object_name(plan: &Plan) -> String {
    format!("{}-workers", label(&plan.cluster_name, 55))
}

/// Writes a KubeadmConfigTemplate. It names a discovery file, so the bootstrap provider makes no token of its own, but
/// still runs `kubeadm join` itself.
pub fn cluster_api(plan: &Plan) -> Result<File> {
    let provider_id = if plan.schema.has_cloud { "NODE_JOIN_PROVIDER_ID" } else { "" };
    let join =
        serde_saphyr::to_string(&kubeadm::join_settings("node-join-name", provider_id, plan.kubelet.arguments()))?;
    let fill_in = format!(
        ". /{STATE}/node.env &&\n  \
         sed -i \"s|node-join-name|$NODE_NAME|; s|NODE_JOIN_PROVIDER_ID|$PROVIDER_ID|\" {JOIN_CONFIG}"
    );
    // Read node.env only after a successful join. cloud-init runs all commands in one shell, which would exit if `.`
    // named a missing file.
    let before = [format!("{} --timeout 15m &&\n{fill_in}", user_data::node_join(plan, "join"))];
    // Install our units only if kubeadm has run, or they would join the machine without the template's settings.
    let after = format!("test -f /var/lib/kubelet/kubeadm-flags.env &&\n{}", user_data::node_join(plan, "install"));
    let text = format!(
        "# Name this in a MachineDeployment's or MachinePool's bootstrap.configRef, and apply it in their namespace.
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: {name}
spec:
  template:
    spec:
      files:
      - path: {ca_file}
        content: |
{ca}
      # The server picks the node's name, so the last command puts it in the joinConfiguration.
      preKubeadmCommands:
{before}
      joinConfiguration:
{join}
      postKubeadmCommands:
{after}
",
        name = object_name(plan),
        ca_file = user_data::CA_FILE,
        ca = indent(&plan.ca_pem, 10),
        before = indent(&user_data::yaml_commands(user_data::download(plan).into_iter().chain(before)), 6),
        join = indent(&join, 8),
        after = indent(&user_data::yaml_commands([after]), 6),
    );
    Ok(File::new(CLUSTER_API_FILE, "How Cluster API bootstraps a worker, with no token of its own", text))
}

/// Writes an EC2NodeClass and a NodePool. The AMI family is `Custom`, so that Karpenter leaves the user data unchanged.
pub fn karpenter(plan: &Plan) -> File {
    let discovery = format!("- tags: {{karpenter.sh/discovery: {}}}", yaml_text(&plan.cluster_name));
    let by_id_or_tag = |ids: &[String]| match ids {
        [] => format!("  {discovery}"),
        ids => ids.iter().map(|id| format!("  - id: {}", yaml_text(id))).collect::<Vec<_>>().join("\n"),
    };
    let tags = plan
        .rule
        .first_entries("tags")
        .filter(|(key, _)| !is_karpenters_own(key))
        .map(|(key, value)| format!("{}: {}", yaml_text(key), yaml_text(value)));
    let mut requirements = vec![requirement("karpenter.sh/capacity-type", &["on-demand".to_owned()])];
    requirements.push(match plan.rule.all("instanceType") {
        // Pin the architecture, because an AMI runs on only one.
        [] => requirement("kubernetes.io/arch", &["amd64".to_owned()]),
        types => requirement("node.kubernetes.io/instance-type", types),
    });
    let zones = Some(plan.rule.all("zone")).filter(|zones| !zones.is_empty());
    requirements.extend(zones.map(|zones| requirement("topology.kubernetes.io/zone", zones)));
    let text = format!(
        "apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: {name}
spec:
  amiFamily: Custom
  amiSelectorTerms:
{images}
  subnetSelectorTerms:
{subnets}
  # main.tf gives the nodes' security group this tag.
  securityGroupSelectorTerms:
  {discovery}
  # Not `role`, for which Karpenter makes a profile with a random name that no rule could match.
  instanceProfile: {profile}
  tags: {{{tags}}}
  # Karpenter schedules by these two. deviceName must be the AMI's root device, or this adds a second disk.
  blockDeviceMappings:
  - deviceName: {root_device}
    rootVolume: true
    ebs: {{volumeSize: 50Gi, volumeType: gp3, encrypted: true, deleteOnTermination: true}}
  # This does not reach the kubelet. If you change it, set maxPods in the rule's kubelet.config too.
  kubelet: {{maxPods: {max_pods}}}
  # With one hop, pods that are not on the host's network cannot read the instance's identity.
  metadataOptions: {{httpEndpoint: enabled, httpTokens: required, httpPutResponseHopLimit: 1}}
  userData: |
{user_data}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: {name}
spec:
  limits: {{cpu: \"100\"}}
  template:
    spec:
      nodeClassRef: {{group: karpenter.k8s.aws, kind: EC2NodeClass, name: {name}}}
      requirements:
{requirements}
",
        name = object_name(plan),
        images = by_id_or_tag(plan.node_image.as_slice()),
        subnets = by_id_or_tag(plan.rule.all("subnet")),
        profile = yaml_text(&plan.identity().unwrap_or_default()),
        root_device = yaml_text(&plan.root_device),
        max_pods = max_pods(plan),
        tags = tags.collect::<Vec<_>>().join(", "),
        user_data = indent(&user_data::cloud_config(plan), 4),
        requirements = indent(&requirements.join("\n"), 6),
    );
    File::new(KARPENTER_FILE, "An EC2NodeClass with the user data, and a NodePool", text)
}

/// How many pods the kubelet will take. A flag overrides the cluster's kubelet config, which only kubeadm applies.
fn max_pods(plan: &Plan) -> u32 {
    const KUBELETS_DEFAULT: u32 = 110;
    let flag = plan.kubelet.kubelet_args.iter().rfind(|flag| flag.name == "max-pods");
    let configured = field(&plan.cluster.kubelet, "/maxPods").filter(|count| *count > 0 && plan.uses_kubeadm());
    flag.and_then(|flag| flag.value.parse().ok()).or(configured).unwrap_or(KUBELETS_DEFAULT)
}

/// Karpenter sets these tags itself, and refuses them in an EC2NodeClass.
fn is_karpenters_own(tag: &str) -> bool {
    ["karpenter.sh/nodepool", "karpenter.k8s.aws/ec2nodeclass", "eks:eks-cluster-name"].contains(&tag)
        || tag.starts_with("kubernetes.io/cluster")
}

fn requirement(key: &str, values: &[String]) -> String {
    format!("- {{key: {key}, operator: In, values: {}}}", serde_json::json!(values))
}
