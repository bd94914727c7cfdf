//! The first pass of a rule with `adopt`, over a cluster whose Nodes have no records.

use std::time::{Duration, Instant};

use crate::measure::{self, Row, memory_mib};
use crate::ours::grant_rights;
use crate::support::*;
use crate::{Lab, NODES, full_sized_node};

/// `REPLICAS` servers start at once, three by default.
pub fn first_pass(lab: &Lab) -> Row {
    let cluster = lab.world.cluster();
    lab.delete_from_etcd("minions");
    lab.clear_ledger();
    cluster.create_many("/api/v1/nodes", NODES, |index| {
        let instance = &lab.fleet[index].instance;
        let own = json!({"metadata": {"name": instance.dns_name}, "spec": {"providerID": instance.provider_id()}});
        with(&full_sized_node(index), own)
    });
    let rule = json!({"name": "existing", "authorizer": "aws", "match": {"account": aws::ACCOUNT}, "adopt": true, "credentials": []});
    let config = with(&lab.world.config, json!({"rules": [rule], "kubelet": null}));
    grant_rights(lab, &config);
    measure::until_idle();

    let (start, calls) = (Instant::now(), lab.ec2.state().calls);
    let replicas = std::env::var("REPLICAS").map_or(3, |count| count.parse().unwrap());
    let servers = at_once(0..replicas, |_| lab.world.start_from(&config.to_string()));
    let count = format!(
        "etcdctl --endpoints {} get --prefix --keys-only /registry/nodeauthorizer.dev/nodejoins",
        cluster.etcd_url()
    );
    within(Duration::from_mins(3), "every record", || {
        std::thread::sleep(Duration::from_secs(1));
        (cluster.shell(&count).ok().split_whitespace().count() == NODES).then_some(())
    });
    let seconds = start.elapsed().as_secs_f64();
    measure::until_idle();
    let peak_mib = servers.iter().filter_map(|it| memory_mib(it.daemon.child.id(), "VmHWM")).reduce(f64::max);
    let notes = vec![format!("{} EC2 calls by {replicas} replicas", lab.ec2.state().calls - calls)];

    drop(servers);
    lab.delete_from_etcd("minions");
    cluster.create_many("/api/v1/nodes", NODES, full_sized_node);
    let name = "node-authorizer, adopting every Node".to_owned();
    Row { name, nodes: NODES, joined: NODES, seconds, peak_mib, notes, is_detail: true, ..Row::default() }
}
