//! `init`: writes the Helm values, user data and Terraform with which machines join a cluster. It changes nothing there.

mod bundled;
mod checks;
mod cluster;
mod flag_values;
mod folder;
mod kops;
mod next_steps;
mod options;
mod plan;
mod plugin;
mod provisioners;
mod questions;
mod rule;
mod terraform;
mod user_data;
mod values;
mod webhook;
mod yaml;

use anyhow::{Result, bail};

use self::folder::File;
pub use self::options::Options;
use self::options::Provisioner;
use self::plan::Plan;
use self::questions::Questions;
use super::output::{say, warn};
use crate::config;

pub async fn run(options: Options) -> Result<()> {
    let facts = cluster::read(&options.cluster).await;
    let mut questions = Questions::new();
    let plan = Plan::new(options, facts, &mut questions)?;
    checks::refuse_conflicts(&plan)?;
    checks::print_warnings(&plan);

    let values = values::render(&plan);
    for finding in config::findings(&values) {
        if finding.level == config::Level::Error {
            bail!("these settings would not work: {}", finding.message);
        }
        warn(finding.message);
    }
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
