//! What `init` prints: the files that it wrote, and the commands to run, in order.

use super::folder::{CLUSTER_API_FILE, File, KARPENTER_FILE};
use super::options::Provisioner;
use super::plan::Plan;
use super::yaml::indent;
use super::{provisioners, rule};
use crate::authorizers::setup::Additions;
use crate::cli::output::counted;
use crate::cli::table::table;
use crate::text::shell_word;

pub const NO_IMAGE: &str =
    "No image is published. Build and push one as docs/tasks/install.md shows, and set IMAGE to its repository.";

pub fn render(plan: &Plan, files: &[File]) -> String {
    let described = files.iter().filter(|file| !file.description.is_empty());
    let rows: Vec<[String; 2]> = described.map(|file| [file.name.clone(), file.description.clone()]).collect();
    let mut sections = vec![
        format!("Wrote these to {}, beside copies of what they use:", plan.out.display()),
        indent(&table(&rows), 2),
        "These machines may join:".to_owned(),
        indent(&who_may_join(plan), 2),
    ];
    if plan.image.is_none() {
        sections.push(NO_IMAGE.to_owned());
    }
    if plan.kops.is_some() && !plan.cluster.is_running {
        sections.push(
            "These steps are for a cluster that kops has yet to start. For one that runs, follow docs/start/kops.md from \
             its step 2."
                .to_owned(),
        );
    }
    sections.push("Next, run:".to_owned());
    sections.push(indent(&commands(plan).join("\n"), 2));
    sections.push(afterwards(plan));
    sections.join("\n\n")
}

fn who_may_join(plan: &Plan) -> String {
    let mut lines = vec![format!("authorizer: {}", plan.authorizer)];
    lines.extend(rule::to_yaml(&plan.rule, &plan.schema));
    lines.join("\n")
}

fn commands(plan: &Plan) -> Vec<String> {
    let path = |name: &str| shell_word(&plan.out.join(name).to_string_lossy());
    let mut helm = format!(
        "helm {} node-authorizer {} --namespace kube-system --values {}",
        if plan.kops.is_some() { "template" } else { "install" },
        path("chart"),
        path("values.yaml")
    );
    if plan.image.is_none() {
        helm.push_str(" --set image.repository=\"${IMAGE:?}\"");
    }
    if let Some(kops) = &plan.kops {
        return kops.commands(&helm, plan.cluster.is_running, path);
    }
    let Additions { mut commands, helm_flags, .. } = plan.additions();
    if plan.has_module() {
        let folder = shell_word(&plan.out.to_string_lossy());
        commands.push(format!("tofu -chdir={folder} init && tofu -chdir={folder} apply"));
    }
    commands.push([vec![helm], helm_flags].concat().join(" "));
    match plan.provisioner {
        Provisioner::Karpenter => commands.push(format!("kubectl apply --filename {}", path(KARPENTER_FILE))),
        Provisioner::ClusterApi => {
            commands.push(format!("kubectl apply --filename {}   # in the management cluster", path(CLUSTER_API_FILE)));
        }
        _ => {}
    }
    commands
}

/// The notes on what the user must do by hand.
fn afterwards(plan: &Plan) -> String {
    if plan.kops.is_some() && !plan.cluster.is_running {
        return "The server starts in shadow mode, in which it refuses no new machine.".to_owned();
    } else if plan.kops.is_some() {
        return "The server starts in shadow mode, in which it refuses no new machine. Add a node, and check that \
                `node-authorizer why` lists no refusal. Then enforce the rule, as docs/start/kops.md shows."
            .to_owned();
    }
    let mut notes = Vec::new();
    if !plan.has_module() {
        notes.push(format!("Make sure that nodes reach the control plane at {}.", plan.server_url()));
    }
    notes.extend(plan.additions().note);
    match plan.provisioner {
        Provisioner::ClusterApi => {
            notes.push(format!(
                "Name {} in a MachineDeployment's bootstrap.configRef.",
                provisioners::object_name(plan)
            ));
            if let Some(identity) = plan.identity() {
                notes.push(format!(
                    "Its machines need the identity {identity}, and the other settings of docs/tasks/provisioners.md."
                ));
            }
        }
        Provisioner::Karpenter => {
            let unnamed = [("the subnets", plan.rule.all("subnet").is_empty()), ("the AMI", plan.node_image.is_none())];
            for (what, _) in unnamed.into_iter().filter(|(_, is_unnamed)| *is_unnamed) {
                notes.push(format!("Tag {what} for new nodes with karpenter.sh/discovery={}.", plan.cluster_name));
            }
            if plan.node_image.is_none() {
                notes.push(format!("If the AMI's root device is not {}, give --root-device.", plan.root_device));
            }
            notes.push("Karpenter's clusterName must be the cluster_tag that `tofu apply` prints.".to_owned());
        }
        Provisioner::Kops => {
            notes.push("The machines that kops manages still join through kops-controller.".to_owned());
        }
        Provisioner::Kubeadm | Provisioner::Plain | Provisioner::None => {}
    }
    let how = if plan.uses_kubeadm() { "by `kubeadm join`" } else { "with the kubelet alone" };
    if plan.schema.needs_approval(|key| plan.rule.has(key)) {
        notes.push(format!(
            "Each machine that boots with this user data shows its fingerprint on its console. It joins, {how}, once you \
             run `node-authorizer nodes approve FINGERPRINT --name NAME`."
        ));
    } else {
        notes.push(format!("Each machine that boots with this user data then joins, {how}."));
    }
    let existing = plan.cluster.node_names.as_ref().map_or(0, Vec::len);
    if existing > 0 {
        notes.push(format!(
            "The cluster has {} already, which this rule does not put on record. docs/start/existing.md shows a rule \
             that adopts them, and gives them serving certificates.",
            counted(existing, "Node")
        ));
    }
    notes.join("\n")
}
