//! Picks machines by their facts, for the admin's commands that take `--match`.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Result, bail};

use super::matcher::{MatchSettings, MatchValue, Matcher, Verdict};
use crate::machine::{Catalog, Facts};
use crate::settings::List;
use crate::text::quoted;

/// `KEY=VALUE`, or for a map such as the tags, `KEY.ENTRY=VALUE`.
#[derive(Clone)]
pub struct Condition {
    pub key: String,
    pub value: String,
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or_else(|| format!("{} is not KEY=VALUE", quoted(text)))?;
        Ok(Self { key: key.trim().to_owned(), value: value.trim().to_owned() })
    }
}

/// As in a rule's `match`, every key must hold, and any one of a key's values will do.
pub struct Selector(Vec<(&'static str, Matcher)>);

impl Selector {
    /// It is for the authorizers that have all of the keys, and at least one must.
    pub fn new(conditions: &[Condition], catalog: &Catalog) -> Result<Self> {
        let settings = as_settings(conditions)?;
        let mut matchers = Vec::new();
        let mut errors = Vec::new();
        for (authorizer, schema) in &catalog.0 {
            match Matcher::exactly(&settings, schema) {
                Ok(matcher) => matchers.push((*authorizer, matcher)),
                Err(error) => errors.push(format!("for {authorizer}, {error}")),
            }
        }
        if matchers.is_empty() {
            bail!("{}", errors.join(". And "));
        }
        if let Some(doubt) = matchers.iter().flat_map(|(_, matcher)| matcher.doubts()).next() {
            bail!("{doubt}");
        }
        Ok(Self(matchers))
    }

    /// The facts that it reads.
    pub fn keys(&self) -> Vec<&str> {
        self.0.iter().flat_map(|(_, matcher)| matcher.keys()).collect()
    }

    /// Whether it picks the machine, or `None` if that depends on a fact that has not been looked up.
    pub fn picks(&self, authorizer: &str, facts: &Facts) -> Option<bool> {
        let Some((_, matcher)) = self.0.iter().find(|(own, _)| *own == authorizer) else { return Some(false) };
        let is_known = matcher.contradiction(facts).is_some() || matcher.keys().all(|key| facts.has(key));
        is_known.then(|| matches!(matcher.judge(facts), Verdict::Match))
    }
}

fn as_settings(conditions: &[Condition]) -> Result<MatchSettings> {
    let mut settings = MatchSettings::new();
    for Condition { key, value } in conditions {
        let (name, entry) = key.split_once('.').map_or((key.as_str(), None), |(name, entry)| (name, Some(entry)));
        let empty =
            if entry.is_some() { MatchValue::Map(BTreeMap::new()) } else { MatchValue::Values(List::default()) };
        match (settings.entry(name.to_owned()).or_insert(empty), entry) {
            (MatchValue::Values(values), None) => values.0.push(value.clone()),
            (MatchValue::Map(entries), Some(entry)) => {
                entries.entry(entry.to_owned()).or_default().0.push(value.clone())
            }
            _ => bail!("{name} is given both as a map and as a value"),
        }
    }
    Ok(settings)
}
