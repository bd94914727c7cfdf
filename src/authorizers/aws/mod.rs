//! EC2 instances, identified by the document that AWS signs for each (`aws`), or by a signed STS call (`aws-sts`).

mod batch;
mod budget;
pub mod certificates;
mod cms;
mod document;
mod ec2;
#[cfg(fuzzing)]
pub mod fuzzing;
mod instance;
pub mod own;
mod sts;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::ensure;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use self::certificates::{Form, RegionKeys};
use self::instance::{InstanceId, Inventory};
use self::sts::Sts;
use super::{Authorizer, BuildContext, Built, Diagnosis, Evidence, FactSchema, Facts, Key, Named, Presence};
use crate::settings::ConfigPath;
use crate::wire::{ProviderId, Refusal};

/// The role that AWS gives to every instance. No customer can make or assume a role of this name.
const IDENTITY_ROLE: &str = "aws:ec2-instance";

pub(super) const VOCABULARY: FactSchema = FactSchema {
    family: "aws",
    keys: &[
        Key { is_broad: true, ..Key::new("account", is_account, "\"111122223333\"") },
        Key { is_broad: true, ..Key::new("region", is_region, "eu-west-1") },
        Key {
            is_broad: true,
            ..Key::new("zone", |value| region_of(value).is_some_and(|region| region != value), "eu-west-1a")
        },
        Key::new("instanceType", |value| value.contains('.'), "m7g.large"),
        Key::new("vpc", |value| is_resource("vpc-", value), "vpc-0abc"),
        Key::new("subnet", |value| is_resource("subnet-", value), "subnet-0abc"),
        Key::new("image", |value| is_resource("ami-", value), "ami-0abc"),
        Key {
            arrives_late: true,
            spell: spell_profile,
            ..Key::new("instanceProfile", is_instance_profile, "nodes.prod, or an instance profile's ARN")
        },
        Key { arrives_late: true, ..Key::new("autoScalingGroup", |value| !value.is_empty(), "nodes.prod") },
        Key { arrives_late: true, is_map: true, ..Key::new("tags", |_| true, "{KubernetesCluster: prod}") },
        // Whoever may assume an ordinary role picks the session's name, and can make it an instance's ID.
        Key {
            default: Some(IDENTITY_ROLE),
            ..Key::new("role", is_role, "nodes.prod: a role's name, without its path")
        },
    ],
    // AWS signs a document for every instance of every customer.
    required: &[&["account"]],
    namings: &["privateDnsName", "instanceId"],
    has_cloud: true,
    self_named: false,
};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The folder that holds `rsa2048/<region>.pem`.
    certificates: ConfigPath,
    #[serde(default)]
    accounts: Accounts,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StsSettings {
    #[serde(default)]
    accounts: Accounts,
}

/// How to ask EC2 in accounts other than the server's own.
type Accounts = BTreeMap<String, Access>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Access {
    role_arn: String,
    external_id: Option<String>,
}

enum Proof {
    /// The keys for rsa2048, and with the kops route those for pkcs7.
    Document(RegionKeys, Option<Box<RegionKeys>>),
    Sts(Arc<Sts>),
}

struct Aws {
    proof: Proof,
    inventory: Arc<Inventory>,
}

pub(super) fn accounts(document: Option<&Settings>, sts: Option<&StsSettings>) -> anyhow::Result<Accounts> {
    let mut accounts = Accounts::new();
    let listed = document.map(|settings| &settings.accounts).into_iter().chain(sts.map(|settings| &settings.accounts));
    for (account, access) in listed.flatten() {
        ensure!(
            is_account(account)
                && access.role_arn.starts_with("arn:")
                && access.role_arn.contains(&format!(":iam::{account}:role/")),
            "authorizers: accounts: {account:?} must be twelve digits, and its roleArn a role in that account"
        );
        let earlier = accounts.insert(account.clone(), access.clone());
        ensure!(
            earlier.is_none_or(|earlier| earlier == *access),
            "authorizers: aws and aws-sts differ on the account {account}"
        );
    }
    Ok(accounts)
}

/// Both authorizers, which share one inventory and so one budget of calls.
pub(super) fn build(
    document: Option<&Settings>,
    sts: Option<&StsSettings>,
    around: &BuildContext<'_>,
) -> anyhow::Result<[(&'static str, Option<Built>); 2]> {
    let accounts = accounts(document, sts)?;
    let inventory = around.kept.get_or_build(&accounts, || Ok(Inventory::new(accounts.clone())))?;
    let with = |proof: anyhow::Result<Proof>| -> Built {
        Ok(Arc::new(Aws { proof: proof?, inventory: Arc::clone(&inventory) }))
    };
    Ok([
        ("aws", document.map(|settings| with(pinned_keys(settings, around)))),
        ("aws-sts", sts.map(|_| with(around.kept.get_or_build(&(), Sts::from_environment).map(Proof::Sts)))),
    ])
}

fn pinned_keys(settings: &Settings, around: &BuildContext<'_>) -> anyhow::Result<Proof> {
    let folder = settings.certificates.at(around.folder);
    let add_one = |form: Form| format!("add one with `{}`", form.command("REGION", folder.display()));
    // In place of the kops server, this stays up, so that it can name everything that is missing.
    ensure!(
        folder.is_dir() || around.serves_kops,
        "certificates: {} is not a folder; {}",
        folder.display(),
        add_one(Form::Rsa2048)
    );
    let mut rsa = RegionKeys::open(Form::Rsa2048, &folder)?;
    let mut dsa = around.serves_kops.then(|| RegionKeys::open(Form::Dsa, &folder)).transpose()?;
    let needed = dsa.as_mut().unwrap_or(&mut rsa);
    if needed.is_empty() {
        tracing::warn!("there is no AWS certificate yet, so no instance can join; {}", add_one(needed.form));
    }
    Ok(Proof::Document(rsa, dsa.map(Box::new)))
}

#[async_trait]
impl Authorizer for Aws {
    fn schema(&self) -> &'static FactSchema {
        &VOCABULARY
    }

    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        match &self.proof {
            Proof::Document(_, Some(keys)) if evidence.is_from_kops => document::verify(evidence.proof()?, keys).await,
            Proof::Document(keys, _) => document::verify(evidence.proof()?, keys).await,
            Proof::Sts(sts) => sts.verify(evidence.proof()?, evidence.binding.expose(), evidence.caller).await,
        }
    }

    fn penalize_source(&self, caller: IpAddr) {
        if let Proof::Sts(sts) = &self.proof {
            sts.penalize_source(caller);
        }
    }

    async fn look_up(&self, proven: Facts, _: &[&str]) -> Result<Facts, Refusal> {
        self.inventory.look_up(proven).await
    }

    async fn presence(&self, proven: &Facts) -> Result<Presence, Refusal> {
        self.inventory.presence(proven).await
    }

    async fn diagnose(&self, provider_ids: &[String], named: Named<'_>) -> Vec<Diagnosis> {
        let zones = provider_ids.iter().filter_map(|id| id.strip_prefix("aws:///")?.split('/').next());
        let mut regions: BTreeSet<String> =
            zones.filter_map(region_of).map(str::to_owned).chain(named("region")).collect();
        regions.extend(std::env::var("AWS_REGION").ok().filter(|region| regions.is_empty() && is_region(region)));
        let mut found = Vec::new();
        if regions.is_empty() {
            let (problem, fix) =
                (Some("no Node and no rule says which region to check".to_owned()), "Set AWS_REGION.".to_owned());
            found.push(Diagnosis { check: "AWS".to_owned(), problem, fix });
        }
        for region in &regions {
            if let Proof::Document(rsa, dsa) = &self.proof {
                for (keys, kind) in [(rsa, "")].into_iter().chain(dsa.as_deref().map(|dsa| (dsa, "DSA "))) {
                    let problem = keys.get(region).await.err().map(|refusal| refusal.to_string());
                    let (check, fix) =
                        (format!("the AWS {kind}certificate of {region}"), keys.form.command(region, "DIR"));
                    found.push(Diagnosis { check, problem, fix });
                }
            }
            for (account, id) in named("account")
                .iter()
                .filter_map(|account| Some((account, InstanceId::new(account, region, "i-00000000000000000")?)))
            {
                let problem = self.inventory.presence(&id.facts()).await.err().map(|refusal| refusal.to_string());
                let fix =
                    "Allow ec2:DescribeInstances, and for another account add it under `accounts`. See docs/aws.md."
                        .to_owned();
                found.push(Diagnosis { check: format!("EC2 in {account}, {region}"), problem, fix });
            }
        }
        found
    }

    fn batches_look_ups(&self) -> bool {
        true
    }

    fn binding_in(&self, _: &str) -> Result<String, Refusal> {
        match self.proof {
            Proof::Document(..) => Ok(String::new()),
            Proof::Sts(_) => Err(Refusal::malformed(
                "An aws-sts proof cannot be checked without its request. Give the instance's ID.",
            )),
        }
    }

    async fn locate(&self, provider_id: &ProviderId, named: Named<'_>) -> Result<Vec<Facts>, Refusal> {
        let Some((zone, instance)) = provider_id.as_str().strip_prefix("aws:///").and_then(|rest| rest.split_once('/'))
        else {
            return Ok(Vec::new());
        };
        let region = region_of(zone);
        let ids = named("account").into_iter().filter_map(|account| InstanceId::new(&account, region?, instance));
        let facts = |id: InstanceId| {
            let mut facts = id.facts();
            // A rule's role is about who may sign a proof, and here there is none.
            facts.set("role", named("role"));
            facts
        };
        Ok(ids.map(facts).collect())
    }
}

fn is_account(text: &str) -> bool {
    text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Goes by shape alone, so that a new region needs no release. The name becomes part of a path and of a host name,
/// where `s3-us-west-2` would turn `sts.REGION.amazonaws.com` into somebody's bucket.
pub fn is_region(text: &str) -> bool {
    let parts: Vec<&str> = text.split('-').collect();
    let [area, places @ .., number] = parts.as_slice() else { return false };
    let is_word = |part: &str| (1..=16).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_lowercase());
    (*area == "eusc" || (area.len() == 2 && is_word(area)))
        && (1..=2).contains(&places.len())
        && places.iter().all(|place| is_word(place))
        && (1..=2).contains(&number.len())
        && number.bytes().all(|byte| byte.is_ascii_digit())
}

/// A zone's name starts with its region's: eu-west-1a, us-west-2-lax-1a.
pub fn region_of(zone: &str) -> Option<&str> {
    (1..=zone.len()).rev().filter_map(|length| zone.get(..length)).find(|start| is_region(start))
}

fn is_role(text: &str) -> bool {
    text == IDENTITY_ROLE || (!text.is_empty() && !text.contains([':', '/']))
}

fn is_resource(prefix: &str, text: &str) -> bool {
    text.len() <= 64 && text.strip_prefix(prefix).is_some_and(is_lower_alphanumeric)
}

/// The ARN, and then the name.
fn spell_profile(text: &str, facts: &Facts) -> Vec<String> {
    let account = facts.values.get("account").and_then(|values| values.first()).map_or("", String::as_str);
    match text.rsplit_once('/') {
        Some((_, name)) => vec![text.to_owned(), name.to_owned()],
        None => vec![format!("arn:aws:iam::{account}:instance-profile/{text}"), text.to_owned()],
    }
}

fn is_instance_profile(text: &str) -> bool {
    if text.starts_with("arn:") { text.contains(":instance-profile/") } else { !text.is_empty() && !text.contains('/') }
}

fn is_lower_alphanumeric(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}
