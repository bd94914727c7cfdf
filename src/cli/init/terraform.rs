//! `main.tf`: one call of the cloud's module, with a node pool that fits the rule.

use serde_json::{Value, json};

use super::folder::File;
use super::options::Provisioner;
use super::plan::Plan;
use super::{bundled, values};
use crate::cli::output::warn;

/// The nodes' instance profile or service account.
pub struct Identity {
    pub name: String,
    pub is_new: bool,
}

/// The arguments of the module's call. One that is not known becomes a variable, for which `tofu apply` asks.
#[derive(Default)]
struct Call {
    arguments: Vec<(&'static str, String)>,
    variables: Vec<String>,
}

/// Returns `main.tf` and its module, or no files if the authorizer has no cloud.
pub fn files(plan: &Plan) -> Vec<File> {
    let cloud = plan.schema.family;
    let mut call = Call::default();
    call.set("cluster_name", json!(plan.cluster_name));
    call.set("server_name", json!(plan.server_name.0.to_string()));
    call.set("api_server_port", json!(values::local_port(plan)));
    let provider = match cloud {
        "aws" => aws(plan, &mut call),
        "gce" => gce(plan, &mut call),
        _ => return Vec::new(),
    };
    if has_pool(plan) {
        call.arguments.push(("user_data", "file(\"${path.module}/user-data.yaml\")".to_owned()));
        let description = "The image of new nodes, with cloud-init, containerd, the kubelet and kubeadm.";
        call.set_or_ask("node_image", plan.node_image.as_ref().map(|image| json!(image)), "string", description);
    }
    let width = call.arguments.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
    let arguments: String = call.arguments.iter().map(|(name, value)| format!("  {name:width$} = {value}\n")).collect();
    let text = format!(
        "# modules/{cloud}/variables.tf describes these settings, and the others.
{provider}
{variables}module \"node_authorizer\" {{
  source = \"./modules/{cloud}\"

{arguments}}}

output \"server_url\" {{
  value = module.node_authorizer.server_url
}}

output \"rule\" {{
  value = module.node_authorizer.rule
}}
",
        variables = call.variables.concat(),
    );
    let pool = if has_pool(plan) { "a node pool" } else { "the nodes' identity" };
    let description = format!("The server's permissions, firewall, balancer and name, and {pool}");
    let ignored = File::new(".gitignore", "", ".terraform/\n*.tfstate\n*.tfstate.*\n".to_owned());
    [File::new("main.tf", &description, text), ignored].into_iter().chain(bundled::terraform_module(cloud)).collect()
}

/// The nodes' identity. If the rule names none, the pool still gets a new one of its own.
pub fn identity(plan: &Plan) -> Identity {
    let new = plan.rule.new_identity(&plan.cluster_name);
    match plan.rule.first("instanceProfile").or(plan.rule.first("serviceAccount")) {
        // The generated name counts as new even if the user gave it. Otherwise a second run of `init` would have tofu
        // destroy what the first made.
        Some(given) => Identity { name: last_part(given).to_owned(), is_new: last_part(given) == new },
        None => Identity { name: new, is_new: true },
    }
}

/// For each entry of a map in the rule, a value that satisfies it.
pub fn first_entries<'a>(plan: &'a Plan, map: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    plan.rule.entries(map).filter_map(|(key, values)| Some((key, values.first()?.as_str())))
}

/// Whether `main.tf` makes a node pool. Cluster API and Karpenter launch the machines themselves.
pub fn has_pool(plan: &Plan) -> bool {
    !matches!(plan.provisioner, Provisioner::ClusterApi | Provisioner::Karpenter)
}

/// Adds the cloud's own arguments, and returns its provider's block.
fn aws(plan: &Plan, call: &mut Call) -> String {
    let rule = &plan.rule;
    let addresses = Some(&plan.cluster.control_plane_addresses).filter(|addresses| !addresses.is_empty());
    let description = "The control-plane instances' private IPv4 addresses, such as [\"10.0.1.10\"].";
    call.set_or_ask("control_plane_addresses", addresses.map(|it| json!(it)), "list(string)", description);
    call.set("vpc_id", json!(rule.first("vpc")));
    call.set("subnet_ids", json!(rule.all("subnet")));
    let identity = identity(plan);
    call.set("instance_profile", json!(identity.name));
    call.set("create_instance_profile", json!(identity.is_new));
    call.set("pool_name", json!(rule.first("autoScalingGroup")));
    call.set("instance_type", json!(rule.first("instanceType")));
    call.set("tags", first_entries(plan, "tags").collect());
    if has_pool(plan) && rule.first("zone").is_some() && rule.all("subnet").is_empty() {
        warn("the rule admits some zones only; set subnet_ids in main.tf to subnets in those");
    }
    if rule.first("role").is_some() && identity.is_new {
        warn("the rule names a role; add --match instanceProfile=NAME, so that new nodes get the profile that has it");
    }
    // Name the allowed accounts, so that credentials for another account create nothing.
    let region = plan.aws_region().map(|region| format!("  region              = {}\n", hcl(&json!(region))));
    let accounts = hcl(&json!(rule.all("account")));
    format!("provider \"aws\" {{\n{}  allowed_account_ids = {accounts}\n}}\n", region.unwrap_or_default())
}

fn gce(plan: &Plan, call: &mut Call) -> String {
    let rule = &plan.rule;
    let ids = plan.cluster.control_plane_provider_ids.iter();
    let instances: Vec<&str> = ids.filter_map(|id| Some(id.strip_prefix("gce://")?.split_once('/')?.1)).collect();
    call.set("project", json!(rule.first("project")));
    let description = "The control-plane VMs, such as [\"europe-west1-b/cp-1\"].";
    let instances = (!instances.is_empty()).then(|| json!(instances));
    call.set_or_ask("control_plane_instances", instances, "list(string)", description);
    let identity = identity(plan);
    call.set("service_account", json!(identity.name));
    call.set("create_service_account", json!(identity.is_new));
    call.set("pool_name", json!(rule.first("instanceGroup").map(last_part)));
    call.set("machine_type", json!(rule.first("machineType")));
    call.set("zone", json!(rule.first("zone")));
    call.set("network", json!(rule.first("network")));
    call.set("labels", first_entries(plan, "labels").collect());
    format!("provider \"google\" {{\n  project = {}\n}}\n", hcl(&json!(rule.first("project"))))
}

impl Call {
    /// Leaves an empty value out, so that the module's default holds.
    fn set(&mut self, name: &'static str, value: Value) {
        if ![Value::Null, json!([]), json!({})].contains(&value) {
            self.arguments.push((name, hcl(&value)));
        }
    }

    fn set_or_ask(&mut self, name: &'static str, value: Option<Value>, kind: &str, description: &str) {
        self.arguments.push((name, value.as_ref().map_or_else(|| format!("var.{name}"), hcl)));
        if value.is_none() {
            let description = hcl(&json!(description));
            self.variables
                .push(format!("variable \"{name}\" {{\n  description = {description}\n  type        = {kind}\n}}\n\n"));
        }
    }
}

/// Formats a value in Terraform's syntax. `${` and `%{` are escaped, since they start a template even within quotes.
fn hcl(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(hcl).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, field)| format!("{} = {}", hcl(&json!(key)), hcl(field)));
            format!("{{ {} }}", fields.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string().replace("${", "$${").replace("%{", "%%{"),
    }
}

/// The name at the end of an ARN or a path.
fn last_part(text: &str) -> &str {
    text.rsplit('/').next().unwrap_or(text)
}
