//! The one rule that `init` writes, which says which machines may join.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::questions::Questions;
use super::yaml::{yaml_text, yaml_values};
use crate::cli::output::warn;
use crate::machine::{FactSchema, Key};
use crate::policy::Condition;
use crate::text::{quoted, suggest};

const SOURCE_ADDRESS: &str = "sourceAddress";
const LONGEST_ROLE: usize = 64;

#[derive(Default)]
pub struct Rule {
    /// The allowed values of each key. A machine needs to match only one of them.
    values: BTreeMap<String, Vec<String>>,
}

impl Rule {
    /// Checks the conditions, and asks for those without which other people's machines would match.
    pub fn new(
        conditions: Vec<Condition>,
        schema: &FactSchema,
        default_project: Option<&str>,
        questions: &mut Questions,
    ) -> Result<Self> {
        let mut rule = Self::default();
        for Condition { key, value } in conditions {
            check_key(&key, schema)?;
            rule.values.entry(key).or_default().push(value);
        }
        let is_required = |key: &&Key| schema.required.iter().any(|group| *group == [key.name.as_str()]);
        for key in schema.keys.iter().filter(is_required) {
            if !rule.values.contains_key(&key.name) {
                let flag = format!("--match {}=VALUE", key.name);
                let question = format!("The {} whose machines may join", key.name);
                let default = default_project.filter(|_| key.name == "project");
                rule.set(&key.name, questions.require(&flag, &question, default, |text| accept(key, text))?);
            }
        }
        if (schema.self_named || rule.needs_approval(schema)) && !rule.values.contains_key(SOURCE_ADDRESS) {
            let (flag, question) = if schema.self_named {
                (
                    "--match sourceAddress=CIDR (alwaysallow checks nothing else)",
                    "alwaysallow checks no identity. The network whose machines may join, as a CIDR",
                )
            } else {
                ("--match sourceAddress=CIDR", "The network whose machines may ask for approval, as a CIDR")
            };
            let network = questions.require(flag, question, None, str::parse::<ipnet::IpNet>)?;
            rule.set(SOURCE_ADDRESS, network.map(|network| network.to_string()));
        }
        Ok(rule)
    }

    /// A rule that names only an account or a project would admit every machine in it. Such a rule is narrowed to an
    /// identity of the nodes' own.
    pub fn narrow(&mut self, schema: &FactSchema, cluster_name: &str, questions: &Questions) -> Result<()> {
        let key = |name: &str| schema.keys.iter().find(|key| key.name == name);
        let (identity, is_narrow) = match (key("instanceProfile"), key("serviceAccount")) {
            (Some(profile), _) => (profile, schema.keys.iter().any(|key| !key.is_broad && self.has(&key.name))),
            (_, Some(account)) => (account, self.has("serviceAccount") || self.has("instanceGroup")),
            _ => return Ok(()),
        };
        if is_narrow {
            if identity.name == "instanceProfile" && !["instanceProfile", "role"].iter().any(|key| self.has(key)) {
                warn("whoever may launch an instance like these may add a node; --match instanceProfile=NAME is safer");
            }
            return Ok(());
        }
        let question = format!("The {} that only nodes have (empty for a new one)", identity.name);
        let existing = questions.offer(&question, |text| accept(identity, text))?;
        let name = existing.unwrap_or_else(|| self.new_identity(cluster_name));
        self.set(&identity.name, Some(name));
        Ok(())
    }

    /// Narrows the rule to the identity that kops has given its nodes.
    pub fn narrow_for_kops(&mut self, schema: &FactSchema, cluster_name: &str) -> Result<()> {
        if schema.family == "gce" {
            ensure!(
                self.has("serviceAccount") || self.has("instanceGroup"),
                "give --match serviceAccount=EMAIL, with the account that kops has made for the nodes"
            );
        } else if !self.has("role") {
            let name = format!("nodes.{cluster_name}");
            // kops shortens a name that IAM would refuse, with a hash that we do not reproduce.
            ensure!(
                name.len() <= LONGEST_ROLE && !self.has("instanceProfile"),
                "give --match role=NAME, with the IAM role of the nodes, since nodeup signs with it"
            );
            self.set("role", Some(name.clone()));
            self.set("instanceProfile", Some(name));
        }
        Ok(())
    }

    /// The name of a new instance profile, or on GCE the email of a new service account.
    pub fn new_identity(&self, cluster_name: &str) -> String {
        let Some(project) = self.first("project") else { return format!("{}-nodes", label(cluster_name, 58)) };
        // An old project's ID is DOMAIN:NAME, and its accounts are at NAME.DOMAIN.
        let domain = project.rsplit(':').collect::<Vec<_>>().join(".");
        format!("{}-nodes@{domain}.iam.gserviceaccount.com", label(cluster_name, 24))
    }

    pub fn needs_approval(&self, schema: &FactSchema) -> bool {
        schema.needs_approval(|key| self.has(key))
    }

    pub fn all(&self, key: &str) -> &[String] {
        self.values.get(key).map(Vec::as_slice).unwrap_or_default()
    }

    pub fn first(&self, key: &str) -> Option<&str> {
        self.all(key).first().map(String::as_str)
    }

    /// The entries of a map such as `tags`, with the values that each may have.
    pub fn entries(&self, map: &str) -> impl Iterator<Item = (&str, &[String])> {
        let prefix = format!("{map}.");
        self.values.iter().filter_map(move |(key, values)| Some((key.strip_prefix(&prefix)?, values.as_slice())))
    }

    /// The rule's `match` and `sourceAddress`, as lines of YAML.
    pub fn to_yaml(&self, schema: &FactSchema) -> Vec<String> {
        let mut lines = Vec::new();
        for key in schema.keys.iter().filter(|key| self.has(&key.name)) {
            if key.is_map {
                lines.push(format!("  {}:", key.name));
                let entry = |(name, values)| format!("    {}: {}", yaml_text(name), yaml_values(values));
                lines.extend(self.entries(&key.name).map(entry));
            } else {
                lines.push(format!("  {}: {}", key.name, yaml_values(self.all(&key.name))));
            }
        }
        if !lines.is_empty() {
            lines.insert(0, "match:".to_owned());
        }
        lines
            .extend(self.values.get(SOURCE_ADDRESS).map(|values| format!("{SOURCE_ADDRESS}: {}", yaml_values(values))));
        lines
    }

    fn has(&self, key: &str) -> bool {
        self.values.contains_key(key) || self.entries(key).next().is_some()
    }

    fn set(&mut self, key: &str, value: Option<String>) {
        self.values.extend(value.map(|value| (key.to_owned(), vec![value])));
    }
}

/// A name of at most `length` characters that every cloud and Kubernetes take: lower case, starting with a letter.
pub fn label(text: &str, length: usize) -> String {
    let plain = text.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let prefix = if plain.starts_with(|c: char| c.is_ascii_lowercase()) { "" } else { "k" };
    prefix.chars().chain(plain.chars()).take(length).collect::<String>().trim_end_matches('-').to_owned()
}

fn check_key(given: &str, schema: &FactSchema) -> Result<()> {
    let (name, entry) = given.split_once('.').map_or((given, None), |(name, entry)| (name, Some(entry)));
    let is_known = schema.keys.iter().any(|key| key.name == name && key.is_map == entry.is_some());
    if is_known || given == SOURCE_ADDRESS {
        return Ok(());
    }
    let spell = |key: &Key| if key.is_map { format!("{}.NAME", key.name) } else { key.name.to_owned() };
    let known: Vec<String> = schema.keys.iter().map(spell).chain([SOURCE_ADDRESS.to_owned()]).collect();
    bail!(
        "--match: unknown key {} (this authorizer's are {}){}",
        quoted(given),
        known.join(", "),
        suggest(given, &known)
    )
}

fn accept(key: &Key, text: &str) -> Result<String, String> {
    if (key.accepts)(text) { Ok(text.to_owned()) } else { Err(format!("It should look like {}.", key.example)) }
}
