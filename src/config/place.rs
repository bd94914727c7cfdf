//! Finds the line and column that a message is about, from the spans that the YAML parser gives.

use std::collections::VecDeque;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// A YAML value, with the place of each part.
pub enum Node {
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
    List(Vec<Spanned<Node>>),
    /// A whole number, in decimal.
    Number(String),
    Scalar(String),
}

/// The place of a message such as `rule "a": match: vpc: …` or `cluster.name: …`. It follows the message's keys through
/// the document for as long as they are there.
pub fn of_message(root: &Node, message: &str) -> Option<(usize, usize)> {
    let mut node = root;
    let mut place = None;
    for step in steps(message) {
        let found = match step {
            Step::Key(key) => node.find(key),
            Step::Rule(name) => node.find_rule(name),
        };
        let Some((at, next)) = found else { break };
        place = Some(at);
        node = next;
    }
    place.and_then(line_and_column)
}

/// A value under a rule's `match` that YAML reads as a number, and so spells in another way than it was typed.
pub struct Respelled {
    pub typed: String,
    pub read: String,
    pub place: Option<(usize, usize)>,
}

/// Finds values such as `+15550100` and `0x1f`, which no fact that is spelled in that way could match.
pub fn respelled_numbers(root: &Node, document: &str) -> Vec<Respelled> {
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
            found.push(Respelled { typed, read: read.clone(), place });
        }
    }
    found
}

fn line_and_column(at: serde_saphyr::Location) -> Option<(usize, usize)> {
    usize::try_from(at.line()).ok().zip(usize::try_from(at.column()).ok())
}

enum Step<'a> {
    Key(&'a str),
    Rule(&'a str),
}

fn steps(message: &str) -> Vec<Step<'_>> {
    let mut steps = Vec::new();
    for part in message.split(": ") {
        match part.split('"').nth(1) {
            Some(name) if part.starts_with("rule ") => steps.extend([Step::Key("rules"), Step::Rule(name)]),
            Some(key) if part.starts_with("unknown key ") => steps.push(Step::Key(key)),
            _ if part.contains(' ') => break,
            _ => steps.extend(part.split('.').map(Step::Key)),
        }
    }
    steps
}

impl Node {
    fn children(&self) -> Vec<&Spanned<Self>> {
        match self {
            Self::Map(entries) => entries.iter().map(|(_, value)| value).collect(),
            Self::List(items) => items.iter().collect(),
            Self::Number(_) | Self::Scalar(_) => Vec::new(),
        }
    }

    /// The place and the value of the nearest key of this name. A message may leave levels out, as it does the `config`
    /// of the chart's values.
    fn find(&self, wanted: &str) -> Option<(serde_saphyr::Location, &Self)> {
        let mut queue = VecDeque::from([self]);
        while let Some(node) = queue.pop_front() {
            match node {
                Self::Map(entries) => match entries.iter().find(|(key, _)| key.value == wanted) {
                    Some((key, value)) => return Some((key.referenced, &value.value)),
                    None => queue.extend(entries.iter().map(|(_, value)| &value.value)),
                },
                Self::List(items) => queue.extend(items.iter().map(|item| &item.value)),
                Self::Number(_) | Self::Scalar(_) => {}
            }
        }
        None
    }

    /// The place of a rule's name, and the rule. `self` is the list of rules, or a single rule.
    fn find_rule(&self, wanted: &str) -> Option<(serde_saphyr::Location, &Self)> {
        match self {
            Self::List(rules) => rules.iter().find_map(|rule| rule.value.find_rule(wanted)),
            Self::Map(entries) => {
                let (_, name) = entries.iter().find(|(key, _)| key.value == "name")?;
                matches!(&name.value, Self::Number(text) | Self::Scalar(text) if text == wanted)
                    .then_some((name.referenced, self))
            }
            Self::Number(_) | Self::Scalar(_) => None,
        }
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
        for (message, place) in [
            ("rule \"b\": match: vpc: it is no VPC", Some((5, 5))),
            ("rule \"b\": tokenTtl: it is missing", Some((6, 9))),
            ("rule \"a\": match: unknown key \"vpc\"", Some((3, 21))),
            ("cluster.name: it is missing", None),
        ] {
            assert_eq!(of_message(&crate::config::yaml::from_yaml(document).unwrap(), message), place, "{message}");
        }
    }
}
