//! Machines that the cloud does not list are cut off only within limits.

use crate::support::aws::{ACCOUNT, Instance};
use crate::support::cluster::NODE_JOINS;
use crate::support::double::Double;
use crate::support::*;

struct Member {
    instance: Instance,
    pair: String,
}

impl Member {
    /// One that has joined, and whose kubelet last renewed its Lease this many minutes ago.
    fn join(server: &Server, lease_age: i64) -> Self {
        let instance = server.world.launch(|_| {});
        let pair = server.pair_for(&instance);
        server.world.cluster().register(&instance.dns_name, &instance.provider_id());
        server.world.cluster().renew_lease(&instance.dns_name, minutes_ago(lease_age));
        Self { instance, pair }
    }

    fn is_cut_off(&self, server: &Server) -> bool {
        server.denies(&self.instance.dns_name, &self.pair)
    }
}

/// A Lease from the future stays live for the whole test.
const RUNNING: i64 = -60;
const STOPPED: i64 = 10;

fn world() -> (World, Double) {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.configure(json!({"lifecycle": {"absenceGrace": "2s", "checkInterval": "500ms"}}));
    let sts = world.identify_as(ACCOUNT);
    (world, sts)
}

fn vanish<'a>(world: &World, members: impl IntoIterator<Item = &'a Member>) {
    let ids: Vec<&String> = members.into_iter().map(|member| &member.instance.id).collect();
    world.ec2.state().instances.retain(|instance| !ids.contains(&&instance.id));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_cloud_that_goes_blank_cuts_off_no_one_until_the_admin_confirms() {
    let (world, _sts) = world();
    let server = world.start();
    let fleet: Vec<Member> = (0..20).map(|_| Member::join(&server, RUNNING)).collect();
    let control_plane = &fleet[0].instance.dns_name;
    world.cluster().label(control_plane, "node-role.kubernetes.io/control-plane", "");
    vanish(&world, &fleet);
    server.shows("machines_held 20");
    assert!(fleet.iter().all(|member| !member.is_cut_off(&server)));
    let newcomer = world.launch(|it| it.dns_name = fleet[1].instance.dns_name.clone());
    server.join_as(&newcomer).send().problem("409 name-in-use");
    until("doctor", || {
        world.admin("doctor --config admin.yaml").stdout.contains("and 10 more are absent from the cloud")
    });

    fleet.iter().for_each(|member| world.ec2.set(&member.instance));
    server.shows("machines_held 0");
    until("the records", || world.nodes("confirm-gone --all --dry-run").ok() == "No machine is absent.\n");
    world.nodes(&format!("confirm-gone {}", fleet[1].instance.dns_name)).exits(1);

    vanish(&world, &fleet);
    server.shows("machines_held 20");
    assert_eq!(world.nodes("confirm-gone --all --dry-run").ok().matches("its kubelet is still running").count(), 19);
    assert!(!fleet[1].is_cut_off(&server));
    world.nodes("confirm-gone --all").ok();
    until("the workers to be cut off", || fleet[1..].iter().all(|member| member.is_cut_off(&server)));
    server.shows("machines_held 1");
    assert!(!fleet[0].is_cut_off(&server));
    world.nodes(&format!("confirm-gone {control_plane} --control-plane")).ok();
    server.shows("machines_held 0");

    // A machine that turns up after days has its certificates back.
    let late = &fleet[2];
    world
        .cluster()
        .patch(&format!("{NODE_JOINS}/{}", late.instance.dns_name), &json!({"spec": {"goneAt": minutes_ago(9000)}}));
    world.ec2.set(&late.instance);
    until("the machine to be back", || !late.is_cut_off(&server));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_scale_down_passes_and_takes_one_stolen_certificate_with_it() {
    let (world, _sts) = world();
    let server = world.start();
    let survivor = Member::join(&server, RUNNING);
    let stolen = Member::join(&server, RUNNING);
    let deleted: Vec<Member> = (0..10).map(|_| Member::join(&server, STOPPED)).collect();
    // "Terminated" is believed even of machines whose Leases are all live.
    let terminated: Vec<Member> = (0..10).map(|_| Member::join(&server, RUNNING)).collect();
    terminated.iter().for_each(|member| world.ec2.set(&member.instance.terminated()));
    vanish(&world, deleted.iter().chain([&stolen]));
    until("all to be cut off", || deleted.iter().chain(&terminated).chain([&stolen]).all(|it| it.is_cut_off(&server)));
    assert!(!survivor.is_cut_off(&server));
    assert!(!server.daemon.log().contains("confirm-gone"));

    // The cloud still lists the survivor, so it is their number alone that holds these.
    let running: Vec<Member> = (0..4).map(|_| Member::join(&server, RUNNING)).collect();
    vanish(&world, &running);
    server.shows("machines_held 4");
}
