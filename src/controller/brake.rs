//! Decides when the mere absence of machines from their cloud is not to be believed.
//!
//! A cloud that says "terminated" is believed at any scale, and never comes here. But a fault, or credentials for the
//! wrong account, can make a whole fleet look absent, and believing that would cut every node off.

use std::collections::HashSet;

use crate::ledger::NodeState;

/// Up to this many absent machines may still have a running kubelet, and be cut off all the same. That is how a
/// stolen certificate looks once its machine has been deleted.
const FEW: usize = 3;

/// A machine on record that its cloud does not list.
pub struct Absent<'a> {
    /// Its account and region, or its project and zone.
    pub location: &'a str,
    pub node: NodeState,
}

/// For each machine, why it must not count as gone yet, if it must not. `answering` are the locations in which the
/// cloud knew at least one machine on record.
pub fn holds(absent: &[Absent<'_>], answering: &HashSet<String>) -> Vec<Option<&'static str>> {
    let is_running = |machine: &&Absent<'_>| machine.node == NodeState::Running;
    let many_are_running = absent.iter().filter(is_running).count() > FEW;
    let is_blank = |location: &&str| {
        let there = || absent.iter().filter(|machine| machine.location == *location);
        // A pool that is scaled down to nothing has its Nodes deleted too.
        let unexplained = there().filter(|machine| machine.node != NodeState::Deleted).count();
        !answering.contains(*location) && (unexplained > FEW || there().filter(is_running).count() > 1)
    };
    let locations: HashSet<&str> = absent.iter().map(|machine| machine.location).collect();
    let blank: HashSet<&str> = locations.into_iter().filter(is_blank).collect();
    let hold = |machine: &Absent<'_>| match machine.node {
        NodeState::ControlPlane => Some("it is a control-plane node"),
        _ if blank.contains(machine.location) => Some("the cloud lists no machine of its account and location"),
        _ if many_are_running => Some("the kubelets of too many absent machines are still running"),
        _ => None,
    };
    absent.iter().map(hold).collect()
}

#[cfg(test)]
mod tests {
    use NodeState::{ControlPlane, Deleted, Running, Silent, Unknown};

    use super::*;

    /// How many are held, of absent machines in a location in which the cloud does or does not list others.
    fn held(groups: &[(&str, NodeState, usize)]) -> usize {
        let each =
            groups.iter().flat_map(|&(location, node, count)| (0..count).map(move |_| Absent { location, node }));
        holds(&each.collect::<Vec<_>>(), &["answering".to_owned()].into()).iter().flatten().count()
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
    fn a_control_plane_node_is_always_held() {
        assert_eq!(held(&[("answering", ControlPlane, 1), ("answering", Silent, 9)]), 1);
    }
}
