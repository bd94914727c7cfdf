//! What a CEL expression can read: `machine`, `request`, `provisioner` and `now`.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use anyhow::{Context as _, Result};
use cel::Context;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::machine::{Evidence, FactSchema, Facts, Machine, Voucher};
use crate::wire::CredentialKind;

/// What a rule can know of a request.
#[derive(Clone, Copy, Default)]
pub struct RequestFacts {
    /// This and the credential are absent for a node that was adopted, and has never asked.
    pub source: Option<IpAddr>,
    pub credential: Option<CredentialKind>,
    /// When it was made, if that is not now.
    pub time: Option<Timestamp>,
}

impl RequestFacts {
    pub fn of(evidence: &Evidence) -> Self {
        Self { source: Some(evidence.caller), credential: Some(evidence.request.credential), time: None }
    }
}

pub struct Variables {
    /// The facts of each variable that has any.
    objects: [(&'static str, Map<String, Value>); 3],
    request_time: Timestamp,
    now: Timestamp,
}

impl Variables {
    pub fn of<How>(machine: &Machine<How>, voucher: Option<&Voucher>, request: &RequestFacts, now: Timestamp) -> Self {
        Self::new(machine.schema().view(machine.facts(), now), machine.authorizer(), voucher, request, now)
    }

    /// A value of the right type for every fact. Each map has `words` as its keys.
    pub fn samples(schema: &FactSchema, words: &BTreeSet<String>) -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let mut variables = Self::new(schema.view(&Facts::default(), now), "", None, &RequestFacts::default(), now);
        for sample in variables.objects.iter_mut().flat_map(|(_, facts)| facts.values_mut()) {
            match sample {
                Value::Object(entries) => entries.extend(words.iter().map(|word| (word.clone(), json!("1")))),
                Value::Array(items) => items.push(json!("1")),
                Value::String(text) => "1".clone_into(text),
                _ => {}
            }
        }
        variables
    }

    pub fn facts_of(&self, variable: &str) -> Vec<&str> {
        let objects = self.objects.iter().filter(|(name, _)| *name == variable);
        let facts = objects.flat_map(|(_, facts)| facts.keys().map(String::as_str));
        facts.chain((variable == "request").then_some("time")).collect()
    }

    pub fn add_to(&self, context: &mut Context<'_, '_>) -> Result<()> {
        for (name, facts) in &self.objects {
            let mut converted: HashMap<String, cel::Value> = HashMap::new();
            for (fact, value) in facts {
                // Convert integers as signed. From JSON they would be unsigned, and CEL cannot mix those with plain
                // numbers in a sum.
                let value = value.as_i64().map_or_else(|| cel::to_value(value), |number| Ok(number.into()))?;
                converted.insert(fact.clone(), value);
            }
            if *name == "request" {
                converted.insert("time".to_owned(), timestamp(self.request_time)?);
            }
            context.add_variable_from_value(*name, converted);
        }
        context.add_variable_from_value("now", timestamp(self.now)?);
        Ok(())
    }

    fn new(
        machine: Map<String, Value>,
        authorizer: &str,
        voucher: Option<&Voucher>,
        request: &RequestFacts,
        now: Timestamp,
    ) -> Self {
        let fields = |object: Value| if let Value::Object(fields) = object { fields } else { Map::new() };
        let source = request.source.map(|source| source.to_string()).unwrap_or_default();
        let asked = json!({ "authorizer": authorizer, "credential": request.credential.unwrap_or_default(), "sourceAddress": source });
        let provisioner = json!(voucher.unwrap_or(&Voucher::default()));
        Self {
            objects: [("machine", machine), ("request", fields(asked)), ("provisioner", fields(provisioner))],
            request_time: request.time.unwrap_or(now),
            now,
        }
    }
}

fn timestamp(time: Timestamp) -> Result<cel::Value> {
    let time = chrono::DateTime::from_timestamp(time.as_second(), 0).context("the time is out of range")?;
    Ok(cel::Value::Timestamp(time.fixed_offset()))
}
