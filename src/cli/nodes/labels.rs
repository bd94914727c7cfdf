//! Label selectors as kubectl takes them, and the nodes that one picks.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use anyhow::Result;
use kube::core::{Expression, Selector, SelectorExt};

use super::session::Session;
use crate::judge::terms_of;
use crate::policy::check_label;
use crate::text::quoted;

#[derive(Clone)]
pub struct LabelSelector {
    keys: BTreeSet<String>,
    selector: Selector,
}

impl FromStr for LabelSelector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_set = false;
        let terms = text.split(|c| {
            is_in_set = (is_in_set || c == '(') && c != ')';
            c == ',' && !is_in_set
        });
        // An empty term is an error, so that a variable which is not set picks nothing.
        let parse = |term: &str| {
            let forms = "KEY=VALUE, KEY!=VALUE, KEY, !KEY, KEY in (A,B) or KEY notin (A,B)";
            parse_term(term.trim()).ok_or_else(|| format!("{} is not {forms}", quoted(term)))
        };
        let (keys, expressions): (_, Vec<Expression>) = terms.map(parse).collect::<Result<_, _>>()?;
        Ok(Self { keys, selector: expressions.into_iter().collect() })
    }
}

fn parse_term(term: &str) -> Option<(String, Expression)> {
    let is_of_key = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    let unnegated = term.trim_start_matches('!').trim_start();
    let (key, rest) = unnegated.split_at(unnegated.find(|c| !is_of_key(c)).unwrap_or(unnegated.len()));
    // A taint's key has the syntax of a label's, and may also be one that marks the control plane.
    let value = |text: &str| check_label("taints", key, text.trim()).ok().map(|()| text.trim().to_owned());
    let set =
        |text: &str| text.trim().strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect::<Option<_>>();
    let (own, rest) = (value("").map(|_| key.to_owned())?, rest.trim());
    let expression = if term.starts_with('!') {
        rest.is_empty().then_some(Expression::DoesNotExist(own))?
    } else if let Some(text) = rest.strip_prefix("!=") {
        Expression::NotEqual(own, value(text)?)
    } else if let Some(text) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
        Expression::Equal(own, value(text)?)
    } else if let Some(text) = rest.strip_prefix("notin") {
        Expression::NotIn(own, set(text)?)
    } else if let Some(text) = rest.strip_prefix("in") {
        Expression::In(own, set(text)?)
    } else {
        rest.is_empty().then_some(Expression::Exists(own))?
    };
    Some((key.to_owned(), expression))
}

impl LabelSelector {
    /// The names of the Nodes and records that match. What the admin has given a node counts over what its Node has, since
    /// a kubelet can change most of its own labels.
    pub async fn names(&self, session: &Session) -> Result<BTreeSet<String>> {
        let mut all = BTreeMap::new();
        if let Some(nodes) = session.ledger.nodes() {
            all.extend(nodes.labels(|key| self.keys.contains(key)).await?);
        }
        let policy = session.policy_if_known().await?;
        for record in session.ledger.snapshot()?.iter() {
            let record = record?;
            let state = record.state();
            let Some(enrolment) = state.enrolment() else { continue };
            let owner = state.live_owner().filter(|owner| !owner.is_unmanaged());
            let of_rule = policy.as_ref().zip(owner).and_then(|(policy, owner)| terms_of(policy, owner));
            let given = of_rule.into_iter().flat_map(|terms| terms.kubelet.labels).chain(enrolment.labels.clone());
            all.entry(record.name().to_owned()).or_default().extend(given.filter(|(key, _)| self.keys.contains(key)));
        }
        Ok(all.into_iter().filter(|(_, labels)| self.selector.matches(labels)).map(|(name, _)| name).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_what_kubectl_does_and_nothing_that_would_pick_by_mistake() {
        let labels = [("rack".to_owned(), "a".to_owned())].into();
        let picks = |text: &str| text.parse().ok().map(|it: LabelSelector| it.selector.matches(&labels));
        for text in ["rack=a", "rack == a", "rack", "!zone", "rack in (a, b),zone!=x", "rack notin(b)"] {
            assert_eq!(picks(text), Some(true), "{text}");
        }
        for text in ["rack=", "rack!=a", "!rack", "rack=a,zone", "rack notin (a)"] {
            assert_eq!(picks(text), Some(false), "{text}");
        }
        for text in ["", " ", "rack=a,", "=a", "rack: a", "!rack=a", "rack in a", "rack=a b", "rack in (a"] {
            assert_eq!(picks(text), None, "{text}");
        }
    }
}
