//! A rule's `match` block. Every key must hold, and any one of a key's values will do.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use anyhow::{Result, bail, ensure};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

use crate::machine::{FactSchema, Facts, Key};
use crate::settings::{List, ListVisitor, SettingProblem, ensure_at};
use crate::text::{is_hidden, quoted, suggest};

const CURLY_QUOTES: [char; 5] = ['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}', '\u{201e}'];

pub type MatchSettings = BTreeMap<String, MatchValue>;

#[derive(Debug)]
pub enum MatchValue {
    Values(List<String>),
    Map(BTreeMap<String, List<String>>),
}

/// How many of a condition's values `explain` shows.
const MOST_SHOWN: usize = 3;

pub struct Matcher(Vec<Condition>);

pub enum Verdict {
    Match,
    /// Every fact that is present matches, but one that can arrive late is missing.
    Missing(String),
    Mismatch(String),
}

/// How one condition fares for one machine, as `explain` shows it.
#[derive(Serialize)]
pub struct Check {
    pub fact: String,
    pub expected: String,
    pub seen: String,
    pub holds: bool,
}

struct Condition {
    key: Key,
    /// The entry's key, if the fact is a map.
    entry: Option<String>,
    allowed: Vec<String>,
}

impl Matcher {
    /// The conditions of a rule that admits. It must have the keys that keep strangers out, and gets their defaults.
    pub fn for_admitting(settings: &MatchSettings, schema: &FactSchema) -> Result<Self> {
        let Self(mut conditions) = Self::exactly(settings, schema)?;
        for group in &schema.required {
            let is_met = conditions.iter().any(|condition| group.contains(&condition.key.name));
            ensure!(is_met, "{} is required, or machines that are not yours would match", group.join(" or "));
        }
        for key in schema.keys.iter().filter(|key| !settings.contains_key(&key.name)) {
            conditions.extend(key.default.map(|value| Condition {
                key: key.clone(),
                entry: None,
                allowed: vec![value.to_owned()],
            }));
        }
        Ok(Self(conditions))
    }

    /// These conditions and no others. A default would let some machines escape a deny rule.
    pub fn exactly(settings: &MatchSettings, schema: &FactSchema) -> Result<Self> {
        let mut conditions = Vec::new();
        for (name, expected) in settings {
            let key = schema.key(name).ok_or_else(|| {
                let known: Vec<&str> = schema.keys.iter().map(|key| key.name.as_str()).collect();
                let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
                let hint = suggest(name, schema.keys.iter().map(|key| &key.name));
                SettingProblem::from(format!("unknown key {} (this authorizer's are {known}){hint}", quoted(name)))
                    .under(name)
            })?;
            match (expected, key.is_map) {
                (MatchValue::Values(values), false) => conditions.push(Condition::new(key, None, values)?),
                (MatchValue::Map(entries), true) if !entries.is_empty() => {
                    for (entry, values) in entries {
                        conditions.push(Condition::new(key, Some(entry.clone()), values)?);
                    }
                }
                _ => bail!(SettingProblem::new(name, format!("write it like {}", key.example))),
            }
        }
        Ok(Self(conditions))
    }

    pub fn values_of(&self, key: &str) -> impl Iterator<Item = &String> {
        self.0.iter().filter(move |condition| condition.key.name == key).flat_map(|condition| &condition.allowed)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|condition| condition.key.name.as_str())
    }

    /// A condition that fails on the facts that are known so far.
    pub fn contradiction(&self, facts: &Facts) -> Option<String> {
        self.0.iter().find_map(|condition| condition.failure(condition.seen(facts)?, facts))
    }

    pub fn checks(&self, facts: &Facts) -> Vec<Check> {
        let check = |condition: &Condition| {
            let seen = condition.seen(facts).unwrap_or_default();
            let fact = condition.to_string();
            // Of a long list, only the first few are shown, and the one that the machine has.
            let is_shown = |(index, value): &(usize, &String)| *index < MOST_SHOWN || seen.contains(value);
            let shown: Vec<&str> =
                condition.allowed.iter().enumerate().filter(is_shown).map(|it| it.1.as_str()).collect();
            let more = Some(condition.allowed.len() - shown.len()).filter(|more| *more > 0);
            let expected = shown.join(" or ") + &more.map(|more| format!(" or {more} more")).unwrap_or_default();
            let holds = condition.failure(seen, facts).is_none();
            Check { fact, expected, holds, seen: if seen.is_empty() { "nothing".to_owned() } else { seen.join(", ") } }
        };
        self.0.iter().map(check).collect()
    }

    /// Whether it matches only on broad facts, such as the account or region, that say nothing of a machine's purpose.
    pub fn is_broad(&self) -> bool {
        self.0.iter().all(|condition| {
            condition.key.is_broad || condition.key.default.is_some_and(|default| condition.allowed == [default])
        })
    }

    /// Whether it matches every machine that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.iter().all(|own| other.on_fact_of(own).any(|theirs| theirs.iter().all(|it| own.allowed.contains(it))))
    }

    /// Whether no machine can match both, because they want different values for a fact that has only one.
    pub fn excludes(&self, other: &Self) -> bool {
        let has_one_spelling = |it: &&Condition| (it.key.spell)("x", &Facts::default()).len() == 1;
        let mut single = self.0.iter().filter(|own| !own.key.is_list).filter(has_one_spelling);
        single.any(|own| other.on_fact_of(own).any(|theirs| !theirs.iter().any(|it| own.allowed.contains(it))))
    }

    /// The values that it allows for the fact that another rule's condition is about.
    fn on_fact_of(&self, other: &Condition) -> impl Iterator<Item = &Vec<String>> {
        self.0.iter().filter(|own| own.key.name == other.key.name && own.entry == other.entry).map(|own| &own.allowed)
    }

    /// Describes each value that could never match, or that looks like a slip of the keyboard.
    pub fn doubts(&self) -> impl Iterator<Item = SettingProblem> {
        self.0.iter().flat_map(|condition| {
            condition.allowed.iter().chain(&condition.entry).filter_map(move |value| {
                let is_value = condition.allowed.contains(value);
                let why = if value.contains('*') {
                    "`match` has no wildcards; use `when`, with startsWith or matches".to_owned()
                } else if value.starts_with(CURLY_QUOTES) || value.ends_with(CURLY_QUOTES) {
                    "its curly quotes are part of the text; use straight ones".to_owned()
                } else if value.trim() != value || value.contains(|c: char| is_hidden(c) || c == '\u{a0}') {
                    "it has a space at one end, or an invisible character".to_owned()
                } else if is_value && !(condition.key.is_possible)(value) {
                    format!("it should look like {}", condition.key.example)
                } else {
                    return None;
                };
                let message = format!("{} could never match: {why}", quoted(value));
                Some(SettingProblem::new(&condition.to_string(), message).at_key("match"))
            })
        })
    }

    pub fn judge(&self, facts: &Facts) -> Verdict {
        let mut verdict = Verdict::Match;
        for condition in &self.0 {
            let seen = condition.seen(facts).unwrap_or_default();
            match condition.failure(seen, facts) {
                None => {}
                Some(why) if seen.is_empty() && condition.key.arrives_late => verdict = Verdict::Missing(why),
                Some(why) => return Verdict::Mismatch(why),
            }
        }
        verdict
    }
}

impl Condition {
    fn new(key: &Key, entry: Option<String>, allowed: &[String]) -> Result<Self> {
        let condition = Self { key: key.clone(), entry, allowed: allowed.to_vec() };
        let path = &condition.to_string();
        ensure_at!(!allowed.is_empty(), path, "the list is empty, so nothing could match");
        for value in allowed {
            ensure_at!(
                (key.accepts)(value),
                path,
                "{} could never match; it should look like {}",
                quoted(value),
                key.example
            );
        }
        Ok(condition)
    }

    /// `None` if the fact has not been looked up; empty if it has, and the machine has none.
    fn seen<'a>(&self, facts: &'a Facts) -> Option<&'a [String]> {
        match &self.entry {
            None => facts.values.get(&self.key.name).map(Vec::as_slice),
            Some(entry) => Some(facts.maps.get(&self.key.name)?.get(entry).map_or(&[], std::slice::from_ref)),
        }
    }

    fn failure(&self, seen: &[String], facts: &Facts) -> Option<String> {
        if seen.iter().any(|value| self.allowed.contains(value)) {
            return None;
        }
        let explanation =
            self.key.explained_by.and_then(|key| Some(format!(" ({key} is {})", facts.values.get(key)?.first()?)));
        let seen =
            seen.first().map_or_else(|| format!("missing{}", explanation.unwrap_or_default()), |value| quoted(value));
        Some(format!("{self} is {seen}, and must be one of {:?}", self.allowed))
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.entry {
            None => f.write_str(&self.key.name),
            Some(entry) => write!(f, "{}.{entry}", self.key.name),
        }
    }
}

impl<'de> Deserialize<'de> for MatchValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MatchValueVisitor(ListVisitor(PhantomData)))
    }
}

/// This replaces an untagged enum, which would lose both the spelling of a list's numbers and an error's position.
struct MatchValueVisitor(ListVisitor<String>);

impl<'de> Visitor<'de> for MatchValueVisitor {
    type Value = MatchValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<MatchValue, E> {
        self.0.visit_str(text).map(MatchValue::Values)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<MatchValue, E> {
        self.0.visit_u64(number).map(MatchValue::Values)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<MatchValue, E> {
        self.0.visit_i64(number).map(MatchValue::Values)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<MatchValue, A::Error> {
        self.0.visit_seq(values).map(MatchValue::Values)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<MatchValue, A::Error> {
        BTreeMap::deserialize(MapAccessDeserializer::new(entries)).map(MatchValue::Map)
    }
}
