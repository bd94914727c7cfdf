//! The records of kops nodes, which have no join secret.

/// The rule that the saved nodes joined by.
pub const KOPS_RULE: &str = "kops-nodes";

mod cluster {
    use super::KOPS_RULE;
    use crate::released::*;
    use crate::support::nodeup::{KopsOnAws, certificate_call};

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn a_node_may_ask_again_only_if_its_kubelet_had_not_reported() {
        let mut tried = BTreeSet::new();
        for release in releases() {
            let mut records = ledger::saved_items(&release.join("nodejoins.json"));
            records.retain(|record| record["spec"]["rule"] == KOPS_RULE);
            if records.is_empty() {
                continue;
            }
            let mut world = ledger::world_with_objects(&release);
            let kops = KopsOnAws::serve(&mut world);
            let owners: Vec<_> = records.iter().map(|record| ledger::launch_owner(&world, record).unwrap()).collect();
            let server = world.start();
            for (record, owner) in records.iter().zip(owners) {
                let reply = kops.call(&server, &owner, &certificate_call(1)).send();
                let may_repeat = record["spec"]["mayRepeat"] == true;
                if may_repeat {
                    assert!(!server.denies(&owner.id, text(&reply.ok()["Certs"]["kubelet"])));
                } else {
                    reply.problem("409 already-registered");
                }
                tried.insert(may_repeat);
            }
        }
        assert_eq!(tried, [false, true].into());
    }
}
