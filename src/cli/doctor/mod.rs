//! `doctor`: checks an installation, or a cluster before the install, and gives the fix for each finding.

mod before_install;
mod cluster;
mod enforcement;
mod findings;
mod ledger;
mod signer;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::findings::{Finding, Findings};
use super::config_source::Installation;
use super::enforcement::{Comparison, Enforcement};
use super::output::Output;
use crate::authorizers::ReloadCache;
use crate::config::{Config, Level, Mode};
use crate::enforcement::probe::Subject;
use crate::ledger::Ledger;
use crate::limits::BackEndLimits;
use crate::pki;
use crate::policy::Policy;
use crate::server::rights;
use crate::wire::CredentialKind;

#[derive(clap::Args)]
pub struct Options {
    /// The server's config: its file, the chart's values or its manifests [default: the live ConfigMap]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Check a cluster before the install. With --config, also say which Nodes would be adopted
    #[arg(long)]
    pre: bool,

    /// The account that the server runs as
    #[arg(long, value_name = "NAMESPACE:NAME", default_value = "kube-system:node-authorizer")]
    service_account: String,

    #[command(flatten)]
    installation: Installation,

    #[command(flatten)]
    output: Output,
}

pub async fn run(options: Options) -> Result<()> {
    let mut findings = Findings::default();
    let config = match &options.config {
        None if options.pre => None,
        None => {
            Some(options.installation.config(None).await.context("if the server is not installed yet, give --pre")?)
        }
        Some(path) => Some(options.installation.config(Some(path)).await?),
    };
    config.iter().try_for_each(|config| check_config(config, &mut findings))?;
    match config {
        Some(config) if !options.pre => check_installation(&options, &config, &mut findings).await?,
        config => before_install::check(&options.installation.cluster, config.as_ref(), &mut findings).await?,
    }

    let show = |it: &Finding| match it.level {
        Level::Ok if it.detail.is_empty() => format!("ok       {}", it.check),
        Level::Ok => format!("ok       {}: {}", it.check, it.detail),
        level => format!("{level:8} {}: {}\n         Fix: {}", it.check, it.detail, it.fix),
    };
    options.output.print(findings.0.iter().map(show).collect::<Vec<_>>().join("\n"), &json!(findings.0));
    let errors = findings.0.iter().filter(|finding| finding.level == Level::Error).count();
    ensure!(errors == 0, "{errors} of the checks failed");
    Ok(())
}

fn check_config(config: &Config, findings: &mut Findings) -> Result<()> {
    for (rule, warning) in config.policy(&config.own_names())?.warnings(config.tls.client_ca_file.is_some()) {
        findings.advise(&format!("rule {rule}"), Ok(Some(warning.message)), "See `node-authorizer config check`.");
    }
    for warning in config.protocol_warnings() {
        findings.advise("the protocols", Ok(Some(warning.message)), "See `node-authorizer config check`.");
    }
    if config.mode == Mode::Observe {
        let problem = "it is observe, so the rules do not hold for running nodes".to_owned();
        findings.advise(
            "the mode",
            Ok(Some(problem)),
            "Take `mode` out once `node-authorizer status` shows nothing wrong.",
        );
    }
    Ok(())
}

async fn check_installation(options: &Options, config: &Config, findings: &mut Findings) -> Result<()> {
    let policy = config.policy(&config.own_names())?;
    let mut admin = None;
    let mut provider_ids = Vec::new();
    if config.standalone.is_none() {
        let connection = options.installation.cluster.config().await?;
        provider_ids = check_cluster(&connection, config, &policy, &options.service_account, findings).await?;
        admin = Some(connection);
    }
    if config.folder.is_in_pod() {
        findings.advise(
            "the CA and the clouds",
            Ok(Some("not checked, since only the pod has the keys and the cloud credentials".to_owned())),
            "Run doctor in the pod, with the command that `helm get notes node-authorizer` shows.",
        );
    } else {
        signer::check(config, admin, findings).await;
        check_clouds(config, &policy, &provider_ids, findings).await?;
        check_upstreams(config, findings).await;
    }
    Ok(())
}

/// Returns the Nodes' provider IDs.
async fn check_cluster(
    connection: &kube::Config,
    config: &Config,
    policy: &Policy,
    account: &str,
    findings: &mut Findings,
) -> Result<Vec<String>> {
    let client = crate::kube::client(connection.clone())?;
    let ledger = Ledger::in_cluster(&client, false);
    // If the records cannot be listed, the check of the resource definitions reports the cause.
    let has_records = ledger.first_contact().await.is_ok();
    let ledger = if has_records { ledger.with_servers_clock().await? } else { ledger };
    let comparison = Comparison::of(&client, &ledger).await;
    let subject = Subject::pick(comparison.as_ref().ok().and_then(|it| it.latest.clone()), &ledger);
    let found = Enforcement::find((&client, connection), &subject, Duration::ZERO).await;

    let (needed, has_tokens) = (rights::needed(config, policy), policy.offers(CredentialKind::Token));
    let checks = cluster::Checks { client, needed, has_tokens, account };
    let provider_ids = checks.run(&found, findings).await?;
    enforcement::check_layers(&found, config.webhook.admission, findings);
    if has_records {
        enforcement::check_list(comparison, findings);
        ledger::check(&checks, &ledger, config.lifecycle, policy.needs_approvals(), findings).await;
    }
    Ok(provider_ids)
}

async fn check_clouds(
    config: &Config,
    policy: &Policy,
    provider_ids: &[String],
    findings: &mut Findings,
) -> Result<()> {
    let proof_formats: Vec<_> = config.protocols(&[])?.iter().filter_map(|protocol| protocol.proof_format()).collect();
    match config.authorizers.enabled().build(
        &config.folder,
        &[],
        &proof_formats,
        &ReloadCache::default(),
        BackEndLimits::NONE,
    ) {
        Ok(authorizers) => {
            for diagnosis in authorizers.diagnose(provider_ids, &|key| policy.values_of(key)).await {
                findings.require(&diagnosis.check, Ok(diagnosis.problem), &diagnosis.fix);
            }
        }
        Err(error) => findings.require("authorizers", Err(error), ""),
    }
    Ok(())
}

/// Checks the servers that protocols stand in front of.
async fn check_upstreams(config: &Config, findings: &mut Findings) {
    // A CA file that cannot be read has a finding of its own.
    let cas = pki::read_certificates(&config.cluster.ca_file.at(&config.folder)).unwrap_or_default();
    for protocol in config.protocols(&cas).unwrap_or_default() {
        let Some(port) = protocol.proxy_port() else { continue };
        let problem = protocol.check_upstream().await.map(|()| None);
        let fix = "Check that it runs on this host, and that its certificate has serverName.";
        findings.require(&format!("the upstream of {}", port.key), problem, fix);
    }
}
