//! The brake on a config that would refuse many running nodes, by a deny rule or by no longer admitting them.
//!
//! That may be a mistake, so the objection is held for all of those nodes, and they go on renewing. New machines are
//! still refused.

use std::collections::{BTreeMap, BTreeSet, HashSet};

/// Without `maxNodes`, an objection may apply to this many nodes, or one in [`DEFAULT_SHARE`] if that is more.
const DEFAULT_NODES: usize = 3;
const DEFAULT_SHARE: usize = 10;

/// A reason that the config has to refuse a machine.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Objection {
    DenyRule(String),
    /// No rule admits it, or its name is reserved.
    NotAdmitted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrakeState {
    Applies,
    /// It concerns too many nodes, so it applies to none of them.
    Held,
    /// It would be held if it concerned the nodes that have not been judged yet.
    Counting,
}

/// The counts of one config.
#[derive(Default)]
pub struct Brake {
    /// The `maxNodes` of each deny rule that has one.
    limits: BTreeMap<Objection, usize>,
    /// The nodes on record that are live and not revoked.
    fleet: HashSet<String>,
    /// Those that this config has not been tried on. It is `None` until the fleet is known.
    unjudged: Option<HashSet<String>>,
    counted: BTreeMap<Objection, BTreeSet<String>>,
}

/// The nodes that one objection concerns.
pub struct Tally<'a> {
    pub objection: &'a Objection,
    pub nodes: &'a BTreeSet<String>,
    pub limit: usize,
    /// How many nodes have not been judged yet, once the fleet is known.
    pub unjudged: Option<usize>,
}

impl Objection {
    pub fn deny_rule(&self) -> Option<&str> {
        match self {
            Self::DenyRule(rule) => Some(rule),
            Self::NotAdmitted => None,
        }
    }
}

impl Tally<'_> {
    pub fn is_held(&self) -> bool {
        self.nodes.len() > self.limit
    }

    pub fn state(&self) -> BrakeState {
        match self.unjudged {
            Some(_) if self.is_held() => BrakeState::Held,
            Some(unjudged) if self.nodes.len() + unjudged <= self.limit => BrakeState::Applies,
            _ => BrakeState::Counting,
        }
    }
}

impl Brake {
    /// Takes each deny rule's name and `maxNodes`.
    pub fn new<'a>(rules: impl Iterator<Item = (&'a str, Option<usize>)>) -> Self {
        let limits = rules.filter_map(|(rule, limit)| Some((Objection::DenyRule(rule.to_owned()), limit?)));
        Self { limits: limits.collect(), ..Self::default() }
    }

    /// Starts the count. Each of these nodes is unjudged until it is counted or removed.
    pub fn start(&mut self, fleet: HashSet<String>) {
        self.fleet.extend(fleet.iter().cloned());
        self.unjudged = Some(fleet);
    }

    /// Adds a node that has joined since the count started.
    pub fn add(&mut self, node: &str) {
        self.fleet.insert(node.to_owned());
    }

    /// Takes out a node that is gone or revoked.
    pub fn remove(&mut self, node: &str) {
        self.count(node, &[]);
        self.fleet.remove(node);
    }

    /// Sets the objections to a node. A node is also counted whenever it asks, so the limits hold between reviews.
    pub fn count(&mut self, node: &str, objections: &[Objection]) {
        self.add(node);
        if let Some(unjudged) = &mut self.unjudged
            && unjudged.remove(node)
            && unjudged.is_empty()
        {
            unjudged.shrink_to_fit();
        }
        self.counted.values_mut().for_each(|nodes| _ = nodes.remove(node));
        for objection in objections {
            self.counted.entry(objection.clone()).or_default().insert(node.to_owned());
        }
    }

    /// What the brake says of each objection to a node, as it was last counted.
    pub fn states(&self, node: &str) -> BTreeMap<Objection, BrakeState> {
        let own = self.tallies().filter(|tally| tally.nodes.contains(node));
        own.map(|tally| (tally.objection.clone(), tally.state())).collect()
    }

    pub fn tallies(&self) -> impl Iterator<Item = Tally<'_>> {
        let usual = DEFAULT_NODES.max(self.fleet.len() / DEFAULT_SHARE);
        let tally = move |(objection, nodes)| Tally {
            objection,
            nodes,
            limit: self.limits.get(objection).copied().unwrap_or(usual),
            unjudged: self.unjudged.as_ref().map(HashSet::len),
        };
        self.counted.iter().filter(|(_, nodes)| !nodes.is_empty()).map(tally)
    }
}

#[cfg(test)]
mod tests {
    use BrakeState::{Applies, Counting, Held};

    use super::*;

    fn ban() -> Objection {
        Objection::DenyRule("ban".to_owned())
    }

    /// The state for the node 0, once the first nodes have the objection and the next ones are judged to have none.
    fn state(objection: &Objection, fleet: usize, max_nodes: Option<usize>, refused: usize, fine: usize) -> BrakeState {
        let mut brake = Brake::new([("ban", max_nodes)].into_iter());
        brake.start((0..fleet).map(|node| node.to_string()).collect());
        (0..refused).for_each(|node| brake.count(&node.to_string(), std::slice::from_ref(objection)));
        (refused..refused + fine).for_each(|node| brake.count(&node.to_string(), &[]));
        brake.states("0")[objection]
    }

    #[test]
    fn the_limit_is_three_or_a_tenth_of_the_fleet_unless_the_rule_sets_it() {
        for (objection, fleet, max_nodes, limit) in [
            (ban(), 20, None, 3),
            (ban(), 1000, None, 100),
            (ban(), 1000, Some(600), 600),
            (Objection::NotAdmitted, 1000, Some(600), 100),
        ] {
            let states =
                [limit, limit + 1].map(|refused| state(&objection, fleet, max_nodes, refused, fleet - refused));
            assert_eq!(states, [Applies, Held], "{objection:?} {fleet} {max_nodes:?}");
        }
        assert_eq!(state(&ban(), 20, Some(0), 1, 0), Held);
    }

    #[test]
    fn nothing_applies_while_the_unjudged_nodes_could_take_the_count_over_the_limit() {
        let states = [(1, 0), (20, 0), (21, 0), (1, 179), (1, 180)]
            .map(|(refused, fine)| state(&ban(), 200, None, refused, fine));
        assert_eq!(states, [Counting, Counting, Held, Counting, Applies]);

        let mut before_the_start = Brake::default();
        (0..9).for_each(|node| before_the_start.count(&node.to_string(), &[ban()]));
        assert_eq!(before_the_start.states("0")[&ban()], Counting);
    }

    #[test]
    fn a_node_counts_once_and_a_wide_objection_does_not_hold_a_narrow_one() {
        let mut brake = Brake::default();
        brake.start(HashSet::new());
        (0..9).for_each(|_| brake.count("stolen", &[ban(), Objection::NotAdmitted]));
        let states = |brake: &Brake| brake.states("stolen").into_values().collect::<Vec<_>>();
        assert_eq!(states(&brake), [Applies, Applies]);
        for node in ["a", "b", "c"] {
            brake.count(node, &[Objection::NotAdmitted]);
        }
        assert_eq!(states(&brake), [Applies, Held]);
        brake.remove("a");
        assert_eq!(states(&brake), [Applies, Applies]);
    }
}
