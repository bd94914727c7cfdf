//! `main.tf`: one call of the cloud's module, with a node pool that fits the rule.

use serde_json::json;

use super::folder::File;
use super::options::Provisioner;
use super::plan::Plan;
use super::{bundled, host};
use crate::authorizers::setup::ModuleCall;
use crate::cli::output::warn;

/// Returns `main.tf` and its module, or no files if the authorizer has no cloud with a module.
pub fn files(plan: &Plan) -> Vec<File> {
    let Some(setup) = plan.setup.cloud else { return Vec::new() };
    let cloud = plan.schema.family;
    let mut call = ModuleCall::default();
    call.set("cluster_name", json!(plan.cluster_name));
    call.set("server_name", json!(plan.server_name.to_string()));
    call.set("api_server_port", json!(host::local_port(&plan.cluster, plan.provisioner)));
    let provider = setup.call_module(&plan.choices(), &mut call);
    call.warnings.iter().for_each(warn);
    if plan.has_pool() {
        call.arguments.push(("user_data", "file(\"${path.module}/user-data.yaml\")".to_owned()));
        let description = "The image of new nodes, with cloud-init, containerd, the kubelet and kubeadm.";
        call.set_or_ask("node_image", plan.node_image.as_ref().map(|image| json!(image)), "string", description);
    }
    if let (Provisioner::Karpenter, Some(image)) = (plan.provisioner, &plan.node_image) {
        call.set("node_image", json!(image));
        call.set("node_root_device", json!(plan.root_device));
    }
    let output = |name: &&str| format!("\noutput \"{name}\" {{\n  value = module.node_authorizer.{name}\n}}\n");
    let outputs: String = ["server_url", "rule"].iter().chain(&call.outputs).map(output).collect();
    let width = call.arguments.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
    let arguments: String = call.arguments.iter().map(|(name, value)| format!("  {name:width$} = {value}\n")).collect();
    let text = format!(
        "# modules/{cloud}/variables.tf describes these settings, and the others.
{provider}
{variables}module \"node_authorizer\" {{
  source = \"./modules/{cloud}\"

{arguments}}}
{outputs}",
        variables = call.variables.concat(),
    );
    let pool = if plan.has_pool() { "a node pool" } else { "the nodes' identity" };
    let description = format!("The server's permissions, firewall, balancer and name, and {pool}");
    let ignored = File::new(".gitignore", "", ".terraform/\n*.tfstate\n*.tfstate.*\n".to_owned());
    let module = bundled::under(&format!("modules/{cloud}"), setup.module_files());
    [File::new("main.tf", &description, text), ignored].into_iter().chain(module).collect()
}
