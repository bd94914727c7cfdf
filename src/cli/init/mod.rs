//! `init`: writes the Helm values, user data and Terraform with which machines join a cluster. It changes nothing there.

mod bundled;
mod checks;
mod cluster;
mod components;
mod existing;
mod flag_values;
mod folder;
mod host;
mod kops;
mod next_steps;
mod options;
mod plan;
mod plugin;
mod provisioners;
mod questions;
mod reader;
mod rule;
mod terraform;
mod upgrade;
mod user_data;
mod values;
mod webhook;
mod yaml;

use std::path::Path;

use anyhow::{Result, ensure};

pub use self::cluster::{ClusterFacts, read as read_cluster};
use self::folder::File;
pub use self::options::Options;
use self::options::Provisioner;
use self::plan::Plan;
use self::questions::Questions;
use super::output::say;
use crate::config::{self, Config};
use crate::pki;

pub async fn run(options: Options) -> Result<()> {
    if let Some(folder) = options.out.as_ref().filter(|_| options.upgrade) {
        return upgrade::run(folder);
    }
    let facts = cluster::read(&options.cluster).await;
    let mut questions = Questions::new();
    if options.provisioner == Some(Provisioner::None) {
        return existing::run(options, &facts, &mut questions).await;
    }
    ensure!(options.serving_addresses.is_empty(), "--serving-addresses is for --provisioner none");
    let plan = Plan::new(options, facts, &mut questions)?;
    checks::refuse_conflicts(&plan)?;
    checks::print_warnings(&plan);

    let values = values::render(&plan);
    let mut findings = config::findings(&values);
    if let Ok(config) = Config::from_any_form(&values, Path::new("")) {
        findings.extend(config::findings_in_files(&config, Some(pki::certificates(&plan.ca_pem)?)).await);
    }
    checks::report(findings)?;
    let mut files = vec![File::new("values.yaml", "The chart's values, with the rule for who may join", values)];
    if let Some(kops) = &plan.kops {
        files.push(kops.spec());
        files.extend((!plan.is_before_1_32()).then(|| kops.webhook()));
    } else {
        files.push(match plan.provisioner {
            Provisioner::ClusterApi => provisioners::cluster_api(&plan)?,
            Provisioner::Karpenter => provisioners::karpenter(&plan),
            _ => File::new("user-data.yaml", "What each new machine boots with", user_data::cloud_config(&plan)),
        });
        files.extend(terraform::files(&plan));
        files.extend(webhook::files(&plan)?);
    }
    files.extend(bundled::chart());

    folder::write(&plan.out, &files, plan.force, &mut questions)?;
    say(next_steps::render(&plan, &files));
    Ok(())
}
