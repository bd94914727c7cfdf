//! `doctor --pre`: checks a cluster before the install, and says what the server would find there. It changes nothing.

use std::collections::BTreeMap;

use anyhow::Result;
use kube::{Api, Client};

use super::cluster::Checks;
use super::findings::Findings;
use crate::cli::cluster::Cluster;
use crate::cli::init::{ClusterFacts, read_cluster};
use crate::cli::output::{counted, some_of};
use crate::cli::rules::judge_of;
use crate::cli::terminal::with_progress;
use crate::config::{Config, Level};
use crate::judge::{Obstacle, RunningMachine};
use crate::kube::{Clamped, Right, csr, list_in_pages};
use crate::ledger::Ledger;

/// It fills one batch of EC2 look-ups.
const IN_FLIGHT: usize = 200;

/// What `helm install` creates that most users may not.
const TO_INSTALL: [&str; 4] = [
    "customresourcedefinitions.apiextensions.k8s.io",
    "clusterrolebindings.rbac.authorization.k8s.io",
    "validatingadmissionpolicybindings.admissionregistration.k8s.io",
    "daemonsets.apps@kube-system",
];

pub async fn check(cluster: &Cluster, config: Option<&Config>, findings: &mut Findings) -> Result<()> {
    let client = cluster.connect().await?;
    let facts = read_cluster(cluster).await;
    if let Some(failure) = &facts.failure {
        anyhow::bail!("cannot read the cluster: {failure}");
    }
    check_version(&facts, findings);
    findings.require("the right to install", missing_rights(&client).await, "Install as a cluster admin.");
    let checks = Checks { client: client.clone(), needed: Vec::new(), has_tokens: false, account: "" };
    checks.check_api_server(findings).await;
    check_hosts(&facts, config, findings);
    check_serving(&client, &facts, findings).await;
    check_nodes(&client, config, findings).await
}

fn check_version(facts: &ClusterFacts, findings: &mut Findings) {
    let (level, problem) = match facts.minor_version {
        Some(32..) => (Level::Ok, None),
        Some(30..) => (Level::Warning, Some("before 1.32, the server approves no serving certificate and no renewal")),
        Some(_) => (Level::Error, Some("the chart needs 1.30")),
        None => (Level::Warning, Some("it cannot be read")),
    };
    findings.add("the version of Kubernetes", level, Ok(problem.map(str::to_owned)), "Use Kubernetes 1.32 or later.");
}

async fn missing_rights(client: &Client) -> Result<Option<String>> {
    let mut missing = Vec::new();
    for right in TO_INSTALL.map(|target| Right::new("create", target)) {
        if !right.is_ours(client).await? {
            missing.push(right.to_string());
        }
    }
    Ok(some_of(&missing).map(|missing| format!("you may not {missing}")))
}

fn check_hosts(facts: &ClusterFacts, config: Option<&Config>, findings: &mut Findings) {
    let problem = facts.control_plane.names.is_empty().then(|| "no Node is labelled as control plane".to_owned());
    let fix = "The server runs beside each API server, so it cannot run where a cloud manages the control plane.";
    findings.require("control-plane nodes", Ok(problem), fix);
    let ports = config.map_or([10443, 10444, 10446], |config| {
        [config.listen.0.port(), config.metrics_listen.0.port(), config.webhook.admission_port.get()]
    });
    let taken = ports.iter().filter_map(|port| Some(format!("the pod {} has {port}", facts.host_ports.get(port)?)));
    let fix = "Change listen, metricsListen or webhook.admissionPort in the config.";
    findings.require("no pod has the server's ports", Ok(some_of(&taken.collect::<Vec<_>>())), fix);
}

async fn check_serving(client: &Client, facts: &ClusterFacts, findings: &mut Findings) {
    let check = "kubelets ask for serving certificates";
    let is_pending = |request: csr::Request| {
        (request.spec.signer_name == csr::SERVING_SIGNER && csr::is_pending(&request)).then_some(())
    };
    let is_set = facts.kubelet.get("serverTLSBootstrap").is_some_and(|value| *value == true);
    match list_in_pages("list CSRs", &Api::all(client.clone()), is_pending).await {
        Ok(pending) if is_set || !pending.is_empty() => {
            findings.note(check, format!("{} pending now", counted(pending.len(), "request")));
        }
        outcome => {
            let problem = "no request is pending, and no kubeadm config sets serverTLSBootstrap".to_owned();
            let fix = "A kubelet asks only with `serverTLSBootstrap: true`. Set that after the install.";
            findings.advise(check, outcome.map(|_| Some(problem)).map_err(Into::into), fix);
        }
    }
    let other = facts.images.iter().find(|image| image.contains("csr-approver") || image.contains("cert-approver"));
    findings.advise(
        "no other approver",
        Ok(other.map(|image| format!("{image} runs, and whichever answers a request first decides it"))),
        "Remove it once `node-authorizer status` shows every Node on record.",
    );
}

/// Decides on every Node as the server would, with the admin's own credentials for the cloud.
async fn check_nodes(client: &Client, config: Option<&Config>, findings: &mut Findings) -> Result<()> {
    let check = "every Node would be on record";
    let read = |node: Clamped<_>| Some(RunningMachine::of(kube::ResourceExt::name_any(&node).parse().ok()?, &node.0));
    let mut nodes = list_in_pages("list Nodes", &Api::all(client.clone()), read).await?;
    let ledger = Ledger::in_cluster(client, false);
    // An earlier install may have left records.
    if ledger.first_contact().await.is_ok() {
        nodes.retain(|it| !ledger.standing(it.name.as_str()).is_ok_and(|it| it.is_some_and(|it| it.has_live_owner())));
    }
    let judge = match config {
        Some(config) => Some(judge_of(config, Some(client)).await?),
        None => None,
    };
    let Some(judge) = judge.filter(|judge| judge.policy.adopts()) else {
        let names: Vec<String> = nodes.iter().map(|node| node.name.to_string()).collect();
        let problem = some_of(&names).map(|some| format!("Nodes that have no record ({}): {some}", names.len()));
        let fix = "Give --config the values of `node-authorizer init --provisioner none`, whose rule adopts them.";
        findings.advise(check, Ok(problem), fix);
        return Ok(());
    };
    let decide = async |node: &RunningMachine| {
        judge.adopt_by_rule(&ledger, node).await.map(|adoption| adoption.assessment.rule().to_owned())
    };
    let outcomes = with_progress("Checking", IN_FLIGHT, nodes.iter().map(decide)).await;
    let mut adopted: BTreeMap<&String, usize> = BTreeMap::new();
    let mut left: BTreeMap<&String, (Vec<String>, &Obstacle)> = BTreeMap::new();
    for (node, outcome) in nodes.iter().zip(&outcomes) {
        match outcome {
            Ok(rule) => *adopted.entry(rule).or_default() += 1,
            Err(why) => left.entry(&why.summary).or_insert((Vec::new(), why)).0.push(node.name.to_string()),
        }
    }
    for (rule, count) in adopted {
        findings.note(&format!("the rule {rule}"), format!("it would adopt {}", counted(count, "Node")));
    }
    if left.is_empty() {
        findings.advise(check, Ok(None), "");
    }
    for (summary, (names, first)) in left {
        let some = some_of(&names).unwrap_or_default();
        let problem =
            format!("Nodes that would not be adopted, because {summary} ({}): {some}. For one: {first}", names.len());
        let fix = if first.is_outage() {
            "Run this with credentials that may read the cloud's machines."
        } else {
            "Correct the rule, or leave them out."
        };
        findings.advise(check, Ok(Some(problem)), fix);
    }
    Ok(())
}
