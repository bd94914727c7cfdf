//! What `init` needs to know about `aws`, and about the cloud that `aws-sts` shares with it.

use anyhow::{Result, ensure};
use serde_json::json;

use super::schema::region_of;
use crate::authorizers::setup::{
    Additions, Choices, CloudSetup, ControlPlane, ModuleCall, RuleDraft, Setup, bundled_files, hcl, label,
};
use crate::machine::FactSchema;
use crate::text::shell_word;

const LONGEST_ROLE: usize = 64;

pub const SETUP: Setup = Setup {
    check: |choices| {
        ensure!(!choices.is_kops_proxy, "nodeup signs a call to STS, so give --authorizer aws-sts");
        check_rule(choices)
    },
    additions,
    cloud: Some(&Aws),
    ..Setup::PLAIN
};

pub struct Aws;

pub fn check_rule(Choices { rule, .. }: &Choices<'_>) -> Result<()> {
    for (tag, _) in rule.entries("tags") {
        ensure!(!tag.starts_with("aws:"), "--match tags.{tag}: only AWS sets such a tag; see --match autoScalingGroup");
        ensure!(
            tag != "karpenter.sh/nodeclaim",
            "--match tags.{tag}: an instance gets this tag only after it has joined"
        );
    }
    ensure!(
        !rule.all("instanceProfile").iter().any(|profile| profile.contains('*')),
        "--match instanceProfile: a rule has no wildcards; repeat the flag for each profile"
    );
    Ok(())
}

/// The identity document is checked with a certificate that AWS publishes for each region.
fn additions(choices: &Choices<'_>) -> Additions {
    let mut regions: Vec<&str> = choices.rule.all("region").iter().map(String::as_str).collect();
    regions.extend(regions.is_empty().then(|| region(choices).unwrap_or("\"${AWS_REGION:?}\"")));
    let folder = shell_word(&choices.out.join("aws-certificates").to_string_lossy());
    let flag = |region| format!("--set-file awsCertificates.rsa2048.{region}={folder}/rsa2048/{region}.pem");
    Additions {
        commands: vec![format!("node-authorizer trust aws --region {} --into {folder}", regions.join(","))],
        helm_flags: regions.iter().map(flag).collect(),
        ..Additions::default()
    }
}

/// The region that the rule names, or else the control plane's.
fn region<'a>(Choices { rule, control_plane, .. }: &Choices<'a>) -> Option<&'a str> {
    let zones = control_plane.provider_ids.iter().filter_map(|id| id.strip_prefix("aws:///"));
    rule.first("region").or(rule.first("zone")).into_iter().chain(zones).find_map(region_of)
}

impl CloudSetup for Aws {
    fn identity_key(&self) -> &'static str {
        "instanceProfile"
    }

    fn new_identity(&self, _: &RuleDraft, cluster_name: &str) -> String {
        format!("{}-nodes", label(cluster_name, 58))
    }

    fn is_narrow(&self, rule: &RuleDraft, schema: &FactSchema) -> bool {
        schema.keys.iter().any(|key| !key.is_broad && rule.has(&key.name))
    }

    fn rule_warning(&self, rule: &RuleDraft) -> Option<&'static str> {
        (!rule.has("instanceProfile") && !rule.has("role")).then_some(
            "whoever may launch an instance like these may add a node; --match instanceProfile=NAME is safer",
        )
    }

    fn narrow_for_kops(&self, rule: &mut RuleDraft, cluster_name: &str) -> Result<()> {
        if !rule.has("role") {
            let name = format!("nodes.{cluster_name}");
            // kops shortens a name that IAM would refuse, with a hash that we do not reproduce.
            ensure!(
                name.len() <= LONGEST_ROLE && !rule.has("instanceProfile"),
                "give --match role=NAME, with the IAM role of the nodes, since nodeup signs with it"
            );
            rule.add("role", Some(name.clone()));
            rule.add("instanceProfile", Some(name));
        }
        Ok(())
    }

    /// kops names nodes by their instance IDs, unless the cluster has `useIPBasedNodeNames`.
    fn kops_naming(&self, control_plane: &ControlPlane) -> Option<&'static str> {
        Some(if control_plane.names.iter().any(|name| name.contains('.')) { "privateDnsName" } else { "instanceId" })
    }

    /// The cloud controller, Karpenter and Cluster API all find an instance by its Node's provider ID.
    fn unique_naming(&self) -> Option<&'static str> {
        Some("instanceId")
    }

    fn has_karpenter(&self) -> bool {
        true
    }

    fn module_files(&self) -> &'static [(&'static str, &'static str)] {
        bundled_files!("deploy/terraform/aws")
    }

    fn call_module(&self, choices: &Choices<'_>, call: &mut ModuleCall) -> String {
        let rule = choices.rule;
        let addresses = Some(&choices.control_plane.addresses).filter(|addresses| !addresses.is_empty());
        let description = "The control-plane instances' private IPv4 addresses, such as [\"10.0.1.10\"].";
        call.set_or_ask("control_plane_addresses", addresses.map(|it| json!(it)), "list(string)", description);
        // With a cloud controller, the module finds the workers by their tag, which does not go stale as addresses do.
        if !choices.has_cloud_controller {
            call.set("worker_addresses", json!(choices.control_plane.worker_addresses));
        }
        call.outputs = vec!["cluster_tag", "worker_security_group_ids"];
        call.set("vpc_id", json!(rule.first("vpc")));
        call.set("subnet_ids", json!(rule.all("subnet")));
        let identity = self.identity(choices);
        call.set("instance_profile", json!(identity.name));
        call.set("create_instance_profile", json!(identity.is_new));
        call.set("pool_name", json!(rule.first("autoScalingGroup")));
        call.set("instance_type", json!(rule.first("instanceType")));
        call.set("tags", rule.first_entries("tags").collect());
        if choices.has_pool && rule.has("zone") && !rule.has("subnet") {
            call.warnings.push("the rule admits some zones only; set subnet_ids in main.tf to subnets in those");
        }
        if rule.has("role") && identity.is_new {
            call.warnings.push(
                "the rule names a role; add --match instanceProfile=NAME, so that new nodes get the profile that has it",
            );
        }
        // Name the allowed accounts, so that credentials for another account create nothing.
        let region = region(choices).map(|region| format!("  region              = {}\n", hcl(&json!(region))));
        let accounts = hcl(&json!(rule.all("account")));
        format!("provider \"aws\" {{\n{}  allowed_account_ids = {accounts}\n}}\n", region.unwrap_or_default())
    }
}
