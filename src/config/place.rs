//! Finds the line and column of a setting, from the spans that the YAML parser gives.

use std::collections::VecDeque;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Location, Spanned};

use super::yaml::line_and_column;
use crate::settings::{PathStep, SettingProblem};

/// A YAML value, with the place of each part.
pub enum Node {
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
    List(Vec<Spanned<Node>>),
    /// A whole number, in decimal.
    Number(String),
    Scalar(String),
}

/// The line and column of a setting. It follows the path through the document for as long as its keys are there.
pub fn of_path<'a>(root: &'a Node, path: &[PathStep]) -> Option<(usize, usize)> {
    let follow = |node: &mut &'a Node, step: &PathStep| {
        let (at, next) = match step {
            PathStep::Key(key) => node.follow(key),
            PathStep::Rule(name) => node.find_rule(name),
        }?;
        *node = next;
        Some(at)
    };
    path.iter().scan(root, follow).last().and_then(line_and_column)
}

/// Warns of values under a rule's `match` that YAML reads as numbers and spells in another way, such as `+15550100` and
/// `0x1f`. Each comes with its line and column.
pub fn respelled_numbers(root: &Node, document: &str) -> Vec<(SettingProblem, Option<(usize, usize)>)> {
    let rules: Vec<&Node> = match root.find("rules") {
        Some((_, Node::List(rules))) => rules.iter().map(|rule| &rule.value).collect(),
        single => single.map(|(_, rule)| rule).into_iter().collect(),
    };
    let mut pending: Vec<&Spanned<Node>> =
        rules.iter().filter_map(|rule| rule.find("match")).flat_map(|(_, it)| it.children()).collect();
    let lines: Vec<&str> = document.lines().collect();
    let mut found = Vec::new();
    while let Some(node) = pending.pop() {
        pending.extend(node.value.children());
        let place = line_and_column(node.defined);
        let (Node::Number(read), Some((line, column))) = (&node.value, place) else { continue };
        let rest =
            lines.get(line.saturating_sub(1)).into_iter().flat_map(|line| line.chars().skip(column.saturating_sub(1)));
        let typed: String = rest.take_while(|c| c.is_ascii_alphanumeric() || "+-".contains(*c)).collect();
        if !typed.is_empty() && typed != *read {
            let message = format!("{typed} could never match, since YAML reads it as {read}; put it in quotes");
            found.push((message.into(), place));
        }
    }
    found
}

impl Node {
    fn children(&self) -> Vec<&Spanned<Self>> {
        match self {
            Self::Map(entries) => entries.iter().map(|(_, value)| value).collect(),
            Self::List(items) => items.iter().collect(),
            Self::Number(_) | Self::Scalar(_) => Vec::new(),
        }
    }

    /// The place and the value of a key, or of the last one that is there among several with dots between them.
    fn follow(&self, keys: &str) -> Option<(Location, &Self)> {
        self.find(keys).or_else(|| {
            let (first, rest) = keys.split_once('.')?;
            self.find(first).map(|found| found.1.follow(rest).unwrap_or(found))
        })
    }

    /// The place and the value of the nearest key of this name. A path may leave levels out, as it does the `config`
    /// of the chart's values.
    fn find(&self, wanted: &str) -> Option<(Location, &Self)> {
        let mut queue = VecDeque::from([self]);
        while let Some(node) = queue.pop_front() {
            if let Some((key, value)) = node.entry(wanted) {
                return Some((key.referenced, &value.value));
            }
            queue.extend(node.children().into_iter().map(|child| &child.value));
        }
        None
    }

    /// The place of a rule's name, and the rule. `self` is the list of rules, or a single rule.
    fn find_rule(&self, wanted: &str) -> Option<(Location, &Self)> {
        if let Self::List(rules) = self {
            return rules.iter().find_map(|rule| rule.value.find_rule(wanted));
        }
        let (_, name) = self.entry("name")?;
        matches!(&name.value, Self::Number(text) | Self::Scalar(text) if text == wanted)
            .then_some((name.referenced, self))
    }

    fn entry(&self, wanted: &str) -> Option<&(Spanned<String>, Spanned<Self>)> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(key, _)| key.value == wanted)
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        Ok(Node::Scalar(value.to_owned()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Scalar(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::Number(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Number(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Scalar(value.to_string()))
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(String::new()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_keys_and_not_comments_values_or_other_rules() {
        let document = "# rules: b match\nrules:\n- {name: a, match: {vpc: b}, when: ~, n: 1.5, t: true}\n- match:\n    vpc: 7\n  name: b\n";
        let root = crate::config::yaml::from_yaml(document).unwrap();
        let at = |key| SettingProblem::new(key, "name: it is wrong");
        for (problem, place) in [
            (at("match.vpc").in_rule("b"), Some((5, 5))),
            (at("tokenTtl").in_rule("b"), Some((6, 9))),
            (at("vpc").at_key("match").in_rule("a"), Some((3, 21))),
            (at("cluster.name"), None),
        ] {
            assert_eq!(of_path(&root, &problem.path), place, "{problem}");
        }
    }
}
