//! An authorizer's entry in `init`, and the choices that it gets to see.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;

use super::rule_draft::{RuleDraft, last_part};
use super::terraform::ModuleCall;
use crate::machine::FactSchema;

pub struct Setup {
    /// `init` suggests this authorizer if the control plane's provider IDs have this scheme.
    pub usual_for: Option<&'static str>,
    /// Whether it takes `--device-ca`, as its setting `caFile`.
    pub device_ca: DeviceCaFlag,
    /// Whether its settings and facts come from `--plugin`.
    pub takes_plugin: bool,
    /// Refuses choices with which no machine would join.
    pub check: fn(&Choices<'_>) -> Result<()>,
    pub additions: fn(&Choices<'_>) -> Additions,
    pub cloud: Option<&'static dyn CloudSetup>,
}

impl Setup {
    /// For an authorizer that needs nothing but a rule.
    pub const PLAIN: Self = Self {
        usual_for: None,
        device_ca: DeviceCaFlag::Unused,
        takes_plugin: false,
        check: |_| Ok(()),
        additions: |_| Additions::default(),
        cloud: None,
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceCaFlag {
    Unused,
    Optional,
    Required,
}

/// What the admin has chosen, and what the cluster says.
#[cfg_attr(not(feature = "aws"), expect(dead_code, reason = "only AWS reads some of these"))]
pub struct Choices<'a> {
    pub rule: &'a RuleDraft,
    pub cluster_name: &'a str,
    pub control_plane: &'a ControlPlane,
    /// The folder that `init` writes to.
    pub out: &'a Path,
    pub has_device_ca: bool,
    /// Whether the server stands in front of kops-controller.
    pub is_kops_proxy: bool,
    /// Whether `main.tf` makes a node pool.
    pub has_pool: bool,
    pub has_cloud_controller: bool,
}

#[derive(Default)]
pub struct ControlPlane {
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub provider_ids: Vec<String>,
    /// Those of some of the workers that the cluster has already.
    pub worker_addresses: Vec<IpAddr>,
}

/// What an authorizer adds to the user data, and to the steps that `init` prints.
#[derive(Default)]
pub struct Additions {
    pub node_join_flags: Option<String>,
    /// The commands to run before Terraform and Helm.
    pub commands: Vec<String>,
    pub helm_flags: Vec<String>,
    pub note: Option<String>,
}

/// The instance profile or service account that only nodes have.
pub struct NodeIdentity {
    pub name: String,
    pub is_new: bool,
}

/// A cloud that has a Terraform module here, and on which kops runs.
pub trait CloudSetup: Sync {
    /// The `match` key of the nodes' [`NodeIdentity`].
    fn identity_key(&self) -> &'static str;

    /// The name that a new identity gets.
    fn new_identity(&self, rule: &RuleDraft, cluster_name: &str) -> String;

    /// Whether the rule tells nodes from the other machines of their account or project.
    fn is_narrow(&self, rule: &RuleDraft, schema: &FactSchema) -> bool;

    /// A warning about a rule that is narrow, but not in the safest way.
    fn rule_warning(&self, _: &RuleDraft) -> Option<&'static str> {
        None
    }

    /// The answer to suggest for a key that a rule must have.
    fn suggested_value<'a>(&self, _key: &str, _: &'a ControlPlane) -> Option<&'a str> {
        None
    }

    /// Narrows the rule to the identity that kops has given its nodes.
    fn narrow_for_kops(&self, rule: &mut RuleDraft, cluster_name: &str) -> Result<()>;

    /// The rule's `nodeName` that gives the names which kops gives, if the default may not.
    fn kops_naming(&self, _: &ControlPlane) -> Option<&'static str> {
        None
    }

    /// The `nodeName` that gives names which are never reused, if the cloud's controller accepts such names.
    fn unique_naming(&self) -> Option<&'static str> {
        None
    }

    /// Whether Karpenter's EC2NodeClass can launch its machines.
    fn has_karpenter(&self) -> bool {
        false
    }

    /// The name and the text of each file of its Terraform module.
    fn module_files(&self) -> &'static [(&'static str, &'static str)];

    /// Adds the cloud's own arguments to the call of that module, and returns its provider's block.
    fn call_module(&self, choices: &Choices<'_>, call: &mut ModuleCall) -> String;

    /// The nodes' identity. If the rule names none, the pool still gets a new one of its own.
    fn identity(&self, choices: &Choices<'_>) -> NodeIdentity {
        let new = self.new_identity(choices.rule, choices.cluster_name);
        let name = choices.rule.first(self.identity_key()).map_or(new.as_str(), last_part).to_owned();
        // The generated name counts as new even if the user gave it. Otherwise a second run of `init` would have tofu
        // destroy what the first made.
        NodeIdentity { is_new: name == new, name }
    }
}
