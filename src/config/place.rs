//! Finds the line and column that a message is about, from the spans that the YAML parser gives.

use std::collections::VecDeque;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::yaml::from_yaml;

/// A YAML value, with the place of each part.
enum Node {
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
    List(Vec<Spanned<Node>>),
    Scalar(String),
}

/// The place of a message such as `rule "a": match: vpc: …` or `cluster.name: …`. It follows the message's keys through
/// the document for as long as they are there.
pub fn of_message(document: &str, message: &str) -> Option<(usize, usize)> {
    let root: Node = from_yaml(document).ok()?;
    let mut node = &root;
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
    place.and_then(|at| usize::try_from(at.line()).ok().zip(usize::try_from(at.column()).ok()))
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
                Self::Scalar(_) => {}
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
                matches!(&name.value, Self::Scalar(text) if text == wanted).then_some((name.referenced, self))
            }
            Self::Scalar(_) => None,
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
        Ok(Node::Scalar(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Scalar(value.to_string()))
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
            assert_eq!(of_message(document, message), place, "{message}");
        }
    }
}
