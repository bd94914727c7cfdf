//! What `init` needs to know about `gce`.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::authorizers::setup::{
    Choices, CloudSetup, ControlPlane, ModuleCall, RuleDraft, Setup, bundled_files, hcl, label, last_part,
};
use crate::machine::FactSchema;

pub const SETUP: Setup = Setup { usual_for: Some("gce"), check, cloud: Some(&Google), ..Setup::PLAIN };

struct Google;

fn check(Choices { rule, .. }: &Choices<'_>) -> Result<()> {
    ensure!(
        !rule.first("project").is_some_and(|project| project.bytes().all(|byte| byte.is_ascii_digit())),
        "--match project: give the project's ID, since neither main.tf nor nodeup can use its number"
    );
    Ok(())
}

/// The project of each control-plane VM, with its zone and name.
fn vms(control_plane: &ControlPlane) -> impl Iterator<Item = (&str, &str)> {
    control_plane.provider_ids.iter().filter_map(|id| id.strip_prefix("gce://")?.split_once('/'))
}

fn names_nodes(rule: &RuleDraft) -> bool {
    rule.has("serviceAccount") || rule.has("instanceGroup")
}

impl CloudSetup for Google {
    fn identity_key(&self) -> &'static str {
        "serviceAccount"
    }

    fn new_identity(&self, rule: &RuleDraft, cluster_name: &str) -> String {
        // An old project's ID is DOMAIN:NAME, and its accounts are at NAME.DOMAIN.
        let domain = rule.first("project").unwrap_or_default().rsplit(':').collect::<Vec<_>>().join(".");
        format!("{}-nodes@{domain}.iam.gserviceaccount.com", label(cluster_name, 24))
    }

    fn is_narrow(&self, rule: &RuleDraft, _: &FactSchema) -> bool {
        names_nodes(rule)
    }

    fn suggested_value<'a>(&self, key: &str, control_plane: &'a ControlPlane) -> Option<&'a str> {
        vms(control_plane).next().filter(|_| key == "project").map(|(project, _)| project)
    }

    fn narrow_for_kops(&self, rule: &mut RuleDraft, _: &str) -> Result<()> {
        ensure!(
            names_nodes(rule),
            "give --match serviceAccount=EMAIL, with the account that kops has made for the nodes"
        );
        Ok(())
    }

    fn module_files(&self) -> &'static [(&'static str, &'static str)] {
        bundled_files!("deploy/terraform/gce")
    }

    fn call_module(&self, choices: &Choices<'_>, call: &mut ModuleCall) -> String {
        let rule = choices.rule;
        let instances: Vec<&str> = vms(choices.control_plane).map(|(_, zone_and_name)| zone_and_name).collect();
        call.set("project", json!(rule.first("project")));
        let description = "The control-plane VMs, such as [\"europe-west1-b/cp-1\"].";
        let instances = (!instances.is_empty()).then(|| json!(instances));
        call.set_or_ask("control_plane_instances", instances, "list(string)", description);
        let identity = self.identity(choices);
        call.set("service_account", json!(identity.name));
        call.set("create_service_account", json!(identity.is_new));
        call.set("pool_name", json!(rule.first("instanceGroup").map(last_part)));
        call.set("machine_type", json!(rule.first("machineType")));
        call.set("zone", json!(rule.first("zone")));
        call.set("network", json!(rule.first("network")));
        call.set("labels", rule.first_entries("labels").collect());
        if !choices.control_plane.worker_addresses.is_empty() {
            call.warnings.push("if the workers that exist have a service account of their own, put it in worker_service_accounts in main.tf");
        }
        if choices.has_pool && choices.has_cloud_controller && !rule.has("zone") {
            call.warnings.push("the pool spans three zones, so the cloud controller's config needs multizone = true");
        }
        format!("provider \"google\" {{\n  project = {}\n}}\n", hcl(&json!(rule.first("project"))))
    }
}
