//! The brake that keeps machines from being cut off when their absence from the cloud looks like a fault.
//!
//! A cloud that says "terminated" is believed at any scale, and never comes here. But a fault, or credentials for the
//! wrong account, can make a whole fleet look absent, and believing that would cut every node off.

use std::collections::HashSet;

use crate::machine::NodeState;

/// Up to this many absent machines may still have a running kubelet, and be cut off all the same. That is how a
/// stolen certificate looks once its machine has been deleted.
const MOST_UNEXPLAINED: usize = 3;

/// A machine on record that its cloud does not list.
pub struct Absence<'a> {
    /// Its account and region, or its project and zone.
    pub location: &'a str,
    pub node: NodeState,
}

/// Returns, for each machine, the reason to hold it back, or `None` if it may count as gone. `answering` are the
/// locations in which the cloud knew at least one machine on record. `recently_cut_off` counts the running machines
/// that earlier rounds cut off.
pub fn absence_holds(
    absent: &[Absence<'_>],
    answering: &HashSet<String>,
    recently_cut_off: usize,
) -> Vec<Option<&'static str>> {
    let is_running = |machine: &&Absence<'_>| matches!(machine.node, NodeState::Running | NodeState::Unreadable);
    let running = absent.iter().filter(is_running).count();
    let most_running = if answering.is_empty() { 1 } else { MOST_UNEXPLAINED };
    let many_are_running = running > 0 && running + recently_cut_off > most_running;
    let is_blank = |location: &&str| {
        let there = || absent.iter().filter(|machine| machine.location == *location);
        // A deleted Node explains an absence, because a pool that is scaled down to nothing has its Nodes deleted too.
        let unexplained = there().filter(|machine| machine.node != NodeState::Deleted).count();
        !answering.contains(*location) && (unexplained > MOST_UNEXPLAINED || there().filter(is_running).count() > 1)
    };
    let locations: HashSet<&str> = absent.iter().map(|machine| machine.location).collect();
    let blank: HashSet<&str> = locations.into_iter().filter(is_blank).collect();
    let hold = |machine: &Absence<'_>| match machine.node {
        NodeState::ControlPlane => Some("it is a control-plane node"),
        NodeState::Unreadable => Some("its Node or Lease cannot be read"),
        _ if blank.contains(machine.location) => Some("the cloud lists no machine of its account and location"),
        _ if many_are_running => Some("the kubelets of too many absent machines are still running"),
        _ => None,
    };
    absent.iter().map(hold).collect()
}

#[cfg(test)]
mod tests {
    use NodeState::{ControlPlane, Deleted, Running, Silent, Unknown, Unreadable};

    use super::*;

    /// How many are held, of absent machines in a location in which the cloud does or does not list others.
    fn held(groups: &[(&str, NodeState, usize)]) -> usize {
        let each =
            groups.iter().flat_map(|&(location, node, count)| (0..count).map(move |_| Absence { location, node }));
        absence_holds(&each.collect::<Vec<_>>(), &["answering".to_owned()].into(), 0).iter().flatten().count()
    }

    #[test]
    fn a_scale_down_of_any_size_is_believed() {
        assert_eq!(held(&[("answering", Silent, 500), ("answering", Unknown, 500), ("blank", Deleted, 500)]), 0);
    }

    #[test]
    fn a_few_running_kubelets_are_cut_off_and_one_more_holds_every_machine() {
        assert_eq!(held(&[("answering", Running, 3), ("answering", Silent, 9)]), 0);
        assert_eq!(held(&[("answering", Running, 3), ("blank", Running, 1), ("answering", Silent, 9)]), 13);
    }

    #[test]
    fn a_blank_location_is_held_by_itself() {
        for (node, count) in [(Running, 2), (Silent, 4), (Unknown, 4)] {
            assert_eq!(held(&[("blank", node, count - 1)]), 0);
            assert_eq!(held(&[("blank", node, count), ("answering", Silent, 9)]), count);
        }
    }

    #[test]
    fn a_small_fleet_across_zones_is_held_when_no_zone_answers() {
        let absent = ["a", "b"].map(|location| Absence { location, node: Running });
        assert_eq!(absence_holds(&absent, &HashSet::new(), 0).iter().flatten().count(), 2);
        assert_eq!(absence_holds(&absent[..1], &HashSet::new(), 0), [None]);
    }

    #[test]
    fn a_fleet_cannot_be_cut_off_a_few_at_a_time() {
        let held = |node| absence_holds(&[Absence { location: "a", node }], &["a".to_owned()].into(), 3)[0].is_some();
        assert!(held(Running) && !held(Silent));
    }

    #[test]
    fn a_node_that_is_or_may_be_the_control_planes_is_always_held() {
        assert_eq!(held(&[("answering", Unreadable, 1), ("answering", Silent, 9)]), 1);
        assert_eq!(held(&[("answering", ControlPlane, 1), ("answering", Silent, 9)]), 1);
    }
}
