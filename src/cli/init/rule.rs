//! The one rule that `init` writes, which says which machines may join.

use anyhow::{Result, bail};

use super::questions::Questions;
use super::yaml::{yaml_text, yaml_values};
use crate::authorizers::setup::{CloudSetup, RuleDraft};
use crate::cli::output::warn;
use crate::machine::{FactSchema, Key};
use crate::policy::Condition;
use crate::text::{quoted, suggest};

const SOURCE_ADDRESS: &str = "sourceAddress";

/// Checks the conditions, and asks for those without which other people's machines would match.
pub fn draft<'a>(
    conditions: Vec<Condition>,
    schema: &FactSchema,
    suggested_value: impl Fn(&str) -> Option<&'a str>,
    questions: &mut Questions,
) -> Result<RuleDraft> {
    let mut rule = RuleDraft::default();
    for Condition { key, value } in conditions {
        check_key(&key, schema)?;
        rule.add(&key, Some(value));
    }
    let is_required = |key: &&Key| schema.required.iter().any(|group| *group == [key.name.as_str()]);
    for key in schema.keys.iter().filter(is_required) {
        if !rule.has(&key.name) {
            let flag = format!("--match {}=VALUE", key.name);
            let question = format!("The {} whose machines may join", key.name);
            rule.add(
                &key.name,
                questions.require(&flag, &question, suggested_value(&key.name), |text| accept(key, text))?,
            );
        }
    }
    if (schema.self_named || schema.needs_approval(|key| rule.has(key))) && !rule.has(SOURCE_ADDRESS) {
        let name = schema.family;
        let (flag, question): (&str, &str) = if schema.self_named {
            (
                &format!("--match sourceAddress=CIDR ({name} checks nothing else)"),
                &format!("{name} checks no identity. The network whose machines may join, as a CIDR"),
            )
        } else {
            ("--match sourceAddress=CIDR", "The network whose machines may ask for approval, as a CIDR")
        };
        let network = questions.require(flag, question, None, str::parse::<ipnet::IpNet>)?;
        rule.add(SOURCE_ADDRESS, network.map(|network| network.to_string()));
    }
    Ok(rule)
}

/// A rule that names only an account or a project would admit every machine in it. Such a rule is narrowed to an
/// identity of the nodes' own.
pub fn narrow(
    rule: &mut RuleDraft,
    cloud: &dyn CloudSetup,
    schema: &FactSchema,
    cluster_name: &str,
    questions: &Questions,
) -> Result<()> {
    if cloud.is_narrow(rule, schema) {
        cloud.rule_warning(rule).into_iter().for_each(warn);
    } else if let Some(key) = schema.key(cloud.identity_key()) {
        let question = format!("The {} that only nodes have (empty for a new one)", key.name);
        let existing = questions.offer(&question, |text| accept(key, text))?;
        rule.add(&key.name, existing.or_else(|| Some(cloud.new_identity(rule, cluster_name))));
    }
    Ok(())
}

/// The rule's `match` and `sourceAddress`, as lines of YAML.
pub fn to_yaml(rule: &RuleDraft, schema: &FactSchema) -> Vec<String> {
    let mut lines = Vec::new();
    for key in schema.keys.iter().filter(|key| rule.has(&key.name)) {
        if key.is_map {
            lines.push(format!("  {}:", key.name));
            let entry = |(name, values)| format!("    {}: {}", yaml_text(name), yaml_values(values));
            lines.extend(rule.entries(&key.name).map(entry));
        } else {
            lines.push(format!("  {}: {}", key.name, yaml_values(rule.all(&key.name))));
        }
    }
    if !lines.is_empty() {
        lines.insert(0, "match:".to_owned());
    }
    if rule.has(SOURCE_ADDRESS) {
        lines.push(format!("{SOURCE_ADDRESS}: {}", yaml_values(rule.all(SOURCE_ADDRESS))));
    }
    lines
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
