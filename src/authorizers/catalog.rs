//! The authorizers that a config turns on, as far as is known without reading a file or calling a cloud; and a
//! machine's facts as `when`, `explain` and a facts file all see them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, bail};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{FactSchema, Facts, HostName, Machine, Proven};
use crate::settings::List;
use crate::text::{quoted, suggest};

pub struct Catalog(pub(super) Vec<(&'static str, &'static FactSchema)>);

impl Catalog {
    pub fn names(&self) -> Vec<&'static str> {
        self.0.iter().map(|(name, _)| *name).collect()
    }

    pub fn entries(&self) -> &[(&'static str, &'static FactSchema)] {
        &self.0
    }

    /// The authorizers that a rule for `name` applies to, which share a schema.
    pub fn covered_by(&self, name: &str) -> Vec<(&'static str, &'static FactSchema)> {
        self.0.iter().copied().filter(|(own, schema)| *own == name || schema.family == name).collect()
    }

    /// A machine that the admin describes, to see what policy would make of it.
    pub fn suppose(&self, authorizer: &str, described: &Map<String, Value>) -> Result<Machine> {
        let known = self.0.iter().copied().find(|(name, _)| *name == authorizer);
        let (authorizer, schema) = known.with_context(|| format!("the authorizer {} is not on", quoted(authorizer)))?;
        let mut facts = Facts { started_at: schema.has_cloud.then(Timestamp::now), ..Facts::default() };
        for key in schema.keys {
            if key.is_map {
                facts.maps.insert(key.name, BTreeMap::new());
            } else {
                facts.set(key.name, key.default);
            }
        }
        // In order of name, so that `account` comes before what is spelled with it.
        for (name, value) in described.iter().collect::<BTreeMap<_, _>>() {
            describe(&mut facts, schema, name, value).with_context(|| format!("machine.{name}"))?;
        }
        Ok(Machine { authorizer, schema, proven: Proven::default(), facts })
    }
}

impl FactSchema {
    /// The facts as JSON. Every one is there, and is empty if the machine has none.
    pub fn view(&self, facts: &Facts, now: Timestamp) -> Map<String, Value> {
        let age = facts.started_at.map_or(0, |start| now.duration_since(start).as_secs().max(0));
        let mut view = Map::new();
        view.extend(
            [("id", json!(facts.id)), ("providerId", json!(facts.provider_id))]
                .map(|(name, value)| (name.to_owned(), value)),
        );
        view.extend([("addresses".to_owned(), json!(facts.addresses)), ("ageSeconds".to_owned(), json!(age))]);
        for naming in self.namings {
            view.insert((*naming).to_owned(), json!(facts.names.get(naming).map_or("", String::as_str)));
        }
        for key in self.keys {
            let values = facts.values.get(key.name).map(Vec::as_slice).unwrap_or_default();
            let value = match (key.is_map, key.is_list) {
                (true, _) => json!(facts.maps.get(key.name).cloned().unwrap_or_default()),
                (_, true) => json!(values),
                _ => json!(values.first().map_or("", String::as_str)),
            };
            view.insert(key.name.to_owned(), value);
        }
        view
    }
}

fn describe(facts: &mut Facts, schema: &FactSchema, name: &str, value: &Value) -> Result<()> {
    let texts = || List::<String>::deserialize(value).map(|list| list.0.into_iter().filter(|text| !text.is_empty()));
    let text = || texts().map(|mut texts| texts.next().unwrap_or_default());
    let (key, naming) =
        (schema.keys.iter().find(|key| key.name == name), schema.namings.iter().find(|naming| **naming == name));
    if let Some(naming) = naming {
        facts.names.extend(texts()?.next().map(|text| (*naming, text)));
    }
    match (name, key) {
        (_, Some(key)) if key.is_map => {
            let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            facts.maps.insert(
                key.name,
                Map::deserialize(value)?.into_iter().map(|(key, value)| (key, text(value))).collect(),
            );
        }
        (_, Some(key)) => {
            let spellings: Vec<String> = texts()?.flat_map(|text| (key.spell)(&text, facts)).collect();
            facts.set(key.name, spellings);
        }
        ("id", _) => facts.id = text()?,
        ("providerId", _) => facts.provider_id = text()?.parse().map_err(anyhow::Error::msg)?,
        ("addresses", _) => {
            facts.addresses = List::<IpAddr>::deserialize(value)?.0;
            facts.serving_names = facts.addresses.iter().copied().map(HostName::Address).collect();
        }
        ("ageSeconds", _) => {
            let start = Timestamp::now()
                .checked_sub(SignedDuration::from_secs(i64::deserialize(value)?))
                .map_err(|_| anyhow!("it is out of range"))?;
            facts.started_at = facts.started_at.and(Some(start));
        }
        _ if naming.is_some() => {}
        _ => bail!("there is no such fact{}", suggest(name, schema.view(facts, Timestamp::now()).keys())),
    }
    Ok(())
}
