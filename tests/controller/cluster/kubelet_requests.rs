//! A kubelet's own CSRs. Each test has its own cluster, since any server judges any recorded node's.

use crate::support::aws::Instance;
use crate::support::cluster::CSRS;
use crate::support::pki::{CLIENT, P256, csr, node_csr, spec};
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_renewal_is_approved_for_the_owner_while_its_machine_is_still_admitted() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(0, json!({"match": {"tags": {"KubernetesCluster": "prod"}}}));
    // Admission would refuse some of these requests before they came to the approver.
    world.configure(json!({"webhook": {"admission": false}}));
    world.cluster().shell("kubectl delete validatingadmissionpolicybinding node-authorizer-revoked").ok();
    let server = world.start();
    let _other = world.start();
    let cluster = world.cluster();
    let [instance, retagged, dead, revoked] = [(); 4].map(|()| world.launch(|_| {}));
    let name = &instance.dns_name;
    let first = server.pair_for(&instance);
    let unknown = cluster.file_as(&cluster.foreign_pair(name), &node_csr(name).pem, "client");

    // Under its pinned name, long after its join window, and by a certificate that was itself a renewal.
    world.ec2.set(&Instance {
        dns_name: "drifted.internal".into(),
        launched_at: minutes_ago(9000),
        ..instance.clone()
    });
    let second = cluster.rotate(&first, name).unwrap();
    cluster.rotate(&second, name).unwrap();
    // NodeRestriction refuses another node's name before we see it, but lets this through.
    let greedy = csr(P256, &format!("/O=system:nodes/O=admins/CN=system:node:{name}"), "");
    assert_eq!(cluster.verdict(&cluster.file_as(&second, &greedy.pem, "client")), Err("NotAKubeletRequest".into()));

    let pairs = [&retagged, &dead, &revoked].map(|instance| server.pair_for(instance));
    world.ec2.set(&Instance { tags: [("KubernetesCluster".into(), "staging".into())].into(), ..retagged.clone() });
    world.ec2.set(&dead.terminated());
    cluster.patch(
        &format!("{}/{}", cluster::NODE_JOINS, revoked.dns_name),
        &json!({"spec": {"revoked": {"at": minutes_ago(0)}}}),
    );
    assert_eq!(cluster.rotate(&pairs[0], &retagged.dns_name), Err("NoLongerAdmitted".into()));
    assert_eq!(cluster.rotate(&pairs[1], &dead.dns_name), Err("NoLongerAdmitted".into()));
    assert_eq!(cluster.rotate(&pairs[2], &revoked.dns_name), Err("Revoked".into()));
    server.join_as(&world.launch(|it| it.dns_name = dead.dns_name.clone())).send().ok();
    assert_eq!(cluster.rotate(&pairs[1], &dead.dns_name), Err("NotTheOwner".into()));

    // An outage is no denial.
    world.ec2.state().failure = Some(ec2::error(403, "UnauthorizedOperation", ""));
    let waiting = cluster.file_as(&second, &node_csr(name).pem, "client");
    until("a failed attempt", || server.daemon.log().contains("cannot decide on a CSR yet"));
    world.ec2.state().failure = None;
    cluster.verdict(&waiting).unwrap();

    // A control-plane node has no record, and renews by a binding of its own.
    cluster.allow_self_renewal("--user system:node:control-plane-1");
    cluster.rotate(&cluster.foreign_pair("control-plane-1"), "control-plane-1").unwrap();
    assert_eq!(cluster.verdict(&unknown), Err("NotTheOwner".into()));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_serving_request_is_judged_by_the_clouds_record() {
    let world = World::in_own_cluster("127.0.0.1");
    let server = world.start();
    let cluster = world.cluster();
    let neighbour = world.launch(|_| {});
    let instance = world
        .launch(|it| (it.public_address, it.secondary_addresses) = ("203.0.113.5".into(), vec!["127.0.0.1".into()]));
    let name = &instance.dns_name;
    let pair = server.pair_for(&instance);
    let file = |pair: &str, node: &str, sans: &str| cluster.ask_to_serve(pair, node, sans);
    let not_ours = file(&cluster.foreign_pair("control-plane-1"), "control-plane-1", "DNS:control-plane-1");
    let wrong = [
        format!("IP:{}", neighbour.address),
        format!("DNS:{}", neighbour.dns_name),
        "IP:203.0.113.6".into(),
        "IP:127.0.0.1".into(),
    ];
    let wrong = wrong.map(|san| file(&pair, name, &format!("DNS:{name},{san}")));

    cluster.verdict(&file(&pair, name, &format!("DNS:{name},IP:{},IP:203.0.113.5", instance.address))).unwrap();
    let calls = world.ec2.state().calls.len();
    let added_later = file(&pair, name, "IP:10.0.0.77");
    until("a look-up", || world.ec2.state().calls.len() > calls + 1);
    world.ec2.set(&Instance { secondary_addresses: vec!["127.0.0.1".into(), "10.0.0.77".into()], ..instance.clone() });
    cluster.verdict(&added_later).unwrap();

    assert_eq!(
        cluster.verdict(&file(&pair, name, &format!("DNS:{name},URI:spiffe://a"))),
        Err("NotAKubeletRequest".into())
    );
    for filed in wrong {
        assert_eq!(cluster.verdict(&filed), Err("NameNotAllowed".into()));
    }
    assert_eq!(
        cluster.get(&format!("{CSRS}/{}", text(&not_ours.ok()["metadata"]["name"]))).unwrap()["status"],
        json!({})
    );
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn every_certificate_of_a_removed_node_is_cut_off_however_it_was_got() {
    let world = World::in_own_cluster("127.0.0.1");
    let server = world.start();
    let cluster = world.cluster();
    let old = world.launch(|_| {});
    let name = &old.dns_name;
    let token = server.join_with(&old, json!({"credential": "token"})).send().ok()["token"].take();
    let csr = node_csr(name);
    let by_token = cluster.use_token(text(&token), &csr.pem).unwrap() + &csr.key;
    let by_rotation = cluster.rotate(&by_token, name).unwrap();
    world.ec2.set(&old.terminated());
    let new = world.launch(|it| it.dns_name = name.clone());
    let mut successors = server.pair_for(&new);

    // With no server up, the stock binding lets the old machine renew once more. The next server finds that out.
    drop(server);
    cluster.allow_self_renewal("--group system:nodes");
    let behind_our_back = cluster.rotate(&by_rotation, name).unwrap();
    // The successor's own renewals come to it in no particular order.
    for _ in 0..4 {
        successors = cluster.rotate(&successors, name).unwrap();
    }
    let server = world.start();
    cluster.use_webhook(&server.url);
    let status = |pair: &str| cluster.call_as(pair, "/api/v1/services").send().status;
    for pair in [&by_token, &by_rotation, &behind_our_back] {
        until("the certificate to be cut off", || status(pair) == 403);
    }
    // By kubectl, since OpenSSL refuses to load such a certificate.
    let pair = world.path("padded.pem");
    let kubeconfig = world.path("padded.conf");
    write(&pair, padded(&by_rotation));
    cluster.write_kubeconfig(&kubeconfig, &cluster.url, json!({"client-certificate": pair, "client-key": pair}));
    assert_has!(
        cluster.kubectl_with(&kubeconfig).words("get --raw /api/v1/services").run().exits(1),
        "not on its record"
    );
    until("the successor's renewals to be recorded", || status(&successors) == 200);

    // It answers from memory.
    cluster.stop_api_server();
    until("the server to notice", || !server.is_ready());
    assert!(server.denies(name, &by_token) && !server.denies(name, &successors));
}

/// The same pair with a NULL after the certificate's signature, which changes its fingerprint and not its validity.
fn padded(pair: &str) -> String {
    let mut blocks = pem::parse_many(pair).unwrap();
    let mut der = [blocks[0].contents(), &[5, 0]].concat();
    let length = u16::try_from(der.len() - 4).unwrap();
    der[2..4].copy_from_slice(&length.to_be_bytes());
    blocks[0] = pem::Pem::new("CERTIFICATE", der);
    pem::encode_many(&blocks)
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_control_plane_node_that_kubeadm_joins_under_a_dead_workers_name_is_not_denied() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.configure(json!({"lifecycle": {"checkInterval": "200ms"}}));
    let server = world.start();
    let cluster = world.cluster();
    let dead = world.launch(|_| {});
    let name = &dead.dns_name;
    let pair = server.pair_for(&dead);
    world.ec2.set(&dead.terminated());
    until("the machine to be gone", || server.denies(name, &pair));
    assert!(server.denies(name, &cluster.foreign_pair(name)));

    let csr = node_csr(name);
    let admin = world.ca.issue(spec("/O=system:masters/CN=kubeadm", CLIENT));
    let theirs =
        cluster.verdict(&cluster.file_as(&(admin.pem() + &read(&admin.key)), &csr.pem, "client")).unwrap() + &csr.key;
    cluster.allow_self_renewal(&format!("--user system:node:{name}"));
    until("its certificate to be known", || !server.denies(name, &theirs));
    let renewed = cluster.rotate(&theirs, name).unwrap();
    until("its renewal to be known", || !server.denies(name, &renewed));

    // A node cannot fill its record until no revocation fits.
    let greedy = world.launch(|_| {});
    let pair = server.pair_for(&greedy);
    let mut entries = vec![json!({"usage": "client", "sha256": pki::sha256(&pair), "expiresAt": minutes_ago(-60)})];
    entries.resize(2000, with(&entries[0], json!({"sha256": "aa"})));
    cluster.patch(&format!("{}/{}", cluster::NODE_JOINS, greedy.dns_name), &json!({"spec": {"certificates": entries}}));
    assert_eq!(cluster.rotate(&pair, &greedy.dns_name), Err("TooManyCertificates".into()));
}
