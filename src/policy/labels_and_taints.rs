//! Reads labels and taints, both as a Node's YAML has them and as kubectl's and the kubelet's flags do.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::text::quoted;
use crate::wire::Taint;

/// A map, in which a value may be left out; or `a=b,c=d`; or a list of such texts.
#[derive(Debug, Default)]
pub struct Labels(pub BTreeMap<String, String>);

/// One taint as a map, or any number as `a=b:NoSchedule,c:NoExecute`.
#[derive(Debug)]
pub struct Taints(pub Vec<Taint>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TaintSettings {
    key: String,
    #[schemars(extend("default" = ""))]
    value: Option<String>,
    effect: String,
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Labels {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("labels, such as {pool: web} or pool=web")
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<Self, E> {
        for (key, value) in items(text).map(key_and_value) {
            if self.0.insert(key.clone(), value).is_some() {
                return Err(E::custom(format!("the label {} is given twice", quoted(&key))));
            }
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(item) = list.next_element::<Value>()? {
            let text = item.as_str().ok_or_else(|| de::Error::custom("write labels as {pool: web}, or as pool=web"))?;
            self = self.visit_str(text)?;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Self, A::Error> {
        let labels = BTreeMap::<String, Option<String>>::deserialize(MapAccessDeserializer::new(entries))?;
        Ok(Self(labels.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect()))
    }
}

impl<'de> Deserialize<'de> for Taints {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Taints {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a taint, such as dedicated=gpu:NoSchedule")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        let parse = |item: &str| {
            let lacks_effect = || E::custom(format!("the taint {} has no effect, such as :NoSchedule", quoted(item)));
            let (rest, effect) = item.rsplit_once(':').ok_or_else(lacks_effect)?;
            let (key, value) = key_and_value(rest);
            Ok(Taint { key, value, effect: effect.to_owned() })
        };
        items(text).map(parse).collect::<Result<_, _>>().map(Self)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Self, A::Error> {
        let TaintSettings { key, value, effect } = Deserialize::deserialize(MapAccessDeserializer::new(entries))?;
        Ok(Self(vec![Taint { key, value: value.unwrap_or_default(), effect }]))
    }
}

impl JsonSchema for Labels {
    fn schema_name() -> Cow<'static, str> {
        "Labels".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["object", "array", "string"], "additionalProperties": { "type": ["string", "null"] } })
    }
}

impl JsonSchema for Taints {
    fn schema_name() -> Cow<'static, str> {
        "Taints".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<TaintSettings>(), { "type": "string" }] })
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn key_and_value(text: &str) -> (String, String) {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    (key.to_owned(), value.to_owned())
}
