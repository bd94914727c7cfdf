//! Floods are refused, cost no call, and keep no rightful node out.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use crate::support::aws::{Instance, OTHER_KEY};
use crate::support::busy_ec2::BusyEc2;
use crate::support::double::RUNTIME;
use crate::support::storm::{AttemptError, Storm, Target};
use crate::support::world::{named, node_join};
use crate::support::*;

const STRANGER: &str = "127.66.0.1";

/// With so long a time to read, only giving way to others can end a slow connection.
fn with_slots(world: &mut World, slots: u16) -> &mut World {
    world.configure(
        json!({"limits": {"maxConnections": slots, "readTimeout": "10m"}, "webhook": {"allowFrom": "127.0.0.1/32"}}),
    )
}

fn target(server: &Server) -> Target {
    Target::new(&server.url, &server.world.ca)
}

/// Keeps this many connections open, each of which sends `start` over TLS, or with none stays silent.
fn hog(target: &Target, source: &'static str, count: usize, start: Option<&'static str>) -> Vec<AbortOnDropHandle<()>> {
    let hold = async move |target: Target| -> std::io::Result<usize> {
        let Some(start) = start else { return target.tcp(source).await?.read(&mut [0]).await };
        let mut stream = target.tls(source).await?;
        stream.write_all(start.as_bytes()).await?;
        stream.read_to_end(&mut Vec::new()).await
    };
    let again = |target: Target| async move {
        loop {
            let _ = hold(target.clone()).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    (0..count).map(|_| AbortOnDropHandle::new(RUNTIME.spawn(again(target.clone())))).collect()
}

/// The reason for which each of these is refused, from 16 connections at a time.
fn flood(server: &Server, source: &str, requests: impl Iterator<Item = Value>) -> Vec<String> {
    let target = target(server);
    let refusal = async |request: Value| match target.join(source, &request).await.unwrap_err() {
        AttemptError::Retry(why, _) | AttemptError::Final(why) => why,
    };
    RUNTIME.block_on(futures::stream::iter(requests).map(refusal).buffer_unordered(16).collect())
}

#[test]
fn idle_and_slow_connections_give_way_to_a_node_and_never_touch_the_webhooks_slots() {
    let mut world = World::standalone();
    let server = with_slots(&mut world, 8).start();
    let starts = [
        None,
        Some(""),
        Some("POST /v1/join HTTP/1.1\r\n"),
        Some("POST /v1/join HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"),
        Some("GET /healthz HTTP/1.1\r\n\r\n"),
    ];
    let _hogs = starts.map(|start| hog(&target(&server), STRANGER, 60, start));
    for why in ["no-room", "slow"] {
        until(why, || server.metrics().contains(&format!("connections_dropped_total{{why=\"{why}\"}}")));
    }
    let instance = server.world.launch(|_| {});
    assert!(!server.denies(&instance.dns_name, &server.pair_for(&instance)));
}

#[test]
fn slow_nodes_keep_their_slots_in_a_storm_even_behind_one_balancer() {
    let mut world = World::standalone();
    let server = with_slots(&mut world, 2).start();
    let target = target(&server);
    let join = async |number: usize| {
        let mut connection = target.connect(STRANGER).await?;
        // This is longer than a client gets in a flood.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        connection.post("/v1/join", "", &named(&format!("slow-{number}"))).await
    };
    for outcome in RUNTIME.block_on(join_all((0..4).map(join))) {
        outcome.unwrap();
    }
    assert!(!server.metrics().contains("connections_dropped_total{"));
}

#[test]
fn a_node_waits_for_its_turn_beyond_the_read_timeout_and_shakes_hands_once() {
    let mut world = World::standalone();
    world.configure(
        json!({"listen": "[::]:0", "limits": {"maxConnections": 1, "readTimeout": "2s", "joinTimeout": "1m"}}),
    );
    // This puts the client, which calls from ::1, in the same lane as the join that holds the slot.
    let server = world.configure(json!({"webhook": {"allowFrom": "127.0.0.0/8"}})).start();
    let world = server.world;
    let instance = world.launch(|_| {});
    world.ec2.state().is_held = true;
    let first = server.join_as(&instance);
    let first = std::thread::spawn(|| first.send());
    until("the first join to reach EC2", || !world.ec2.state().calls.is_empty());
    let url = format!("https://[::1]:{}", server.port);
    let mut second = process::Daemon::start(
        &mut node_join(world, &url, "node", "--authorizer alwaysallow --node-name second"),
        &world.path(""),
    );
    // An older client would give up its handshake within this time.
    std::thread::sleep(Duration::from_secs(7));
    assert!(!second.has_exited());
    world.ec2.state().is_held = false;
    first.join().unwrap().ok();
    assert_eq!(second.wait().code(), Some(0));
    assert!(!second.log().contains("trying again"), "{}", second.log());
}

#[test]
fn joins_that_wait_for_the_cloud_keep_their_slots_even_after_a_hang_up_and_the_webhook_has_its_own() {
    let mut world = World::standalone();
    let server = with_slots(&mut world, 2).configure(json!({"listen": "0.0.0.0:0"})).start();
    let world = server.world;
    let instances = [(); 3].map(|()| server.world.launch(|_| {}));
    world.ec2.state().is_held = true;
    let [first, _, third] = instances.each_ref().map(|instance| server.join_as(instance));
    let patient = std::thread::spawn(|| first.send());
    let target = target(&server);
    let request = instances[1].request();
    let source = instances[1].address.clone();
    let impatient = AbortOnDropHandle::new(RUNTIME.spawn(async move { target.join(&source, &request).await }));
    until("both to reach EC2", || world.ec2.state().calls.concat().len() >= 2);
    drop(impatient);
    assert_eq!(third.args(["--max-time", "2"]).send().status, 0);
    assert!(!world.ec2.state().calls.concat().contains(&instances[2].id));
    assert!(!server.denies("any", &world.ca.pem()));
    // The kubelet's probes come from the host's own address, which is not among the webhook's callers.
    let probe =
        http::Call::get(&format!("https://join.test:{}/healthz", server.port), &world.ca.cert).from("127.9.9.9");
    assert_eq!(probe.args(["--connect-to", "::127.9.9.9", "--max-time", "4"]).send().status, 200);
    world.ec2.state().is_held = false;
    patient.join().unwrap().ok();
}

#[test]
fn copies_of_a_proof_at_another_address_do_not_keep_its_machine_from_a_first_join() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    world.ec2.state().is_held = true;
    let send = |source: &str| {
        let target = target(&server);
        let source = source.to_owned();
        let request = instance.request();
        RUNTIME.spawn(async move { target.join(&source, &request).await.map(drop) })
    };
    let copies: Vec<_> = (0..13).map(|_| send(STRANGER)).collect();
    until("a refusal", || copies.iter().any(|copy| copy.is_finished()));
    let own = send(&instance.address);
    server.shows("step_seconds_count{step=\"proof\"} 14");
    world.ec2.state().is_held = false;
    RUNTIME.block_on(own).unwrap().unwrap();
}

#[test]
fn a_flood_of_strangers_leaves_a_bounded_log_that_counts_the_rest_and_has_every_join() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let mut sent = 0;
    until("the limit", || {
        sent += flood(&server, STRANGER, std::iter::repeat_n(json!({"authorizer": "aws"}), 400)).len();
        server.audit().len() < sent
    });
    server.join_as(&instance).send().ok();
    let lines = server.audit();
    let unlogged: u64 = lines.iter().filter_map(|line| line["unlogged"].as_u64()).sum();
    assert_eq!((lines.len() + unlogged as usize, text(&lines[lines.len() - 1]["outcome"])), (sent + 1, "allow"));
}

#[test]
fn one_machine_cannot_take_every_place_and_a_copy_of_its_proof_cannot_take_its_own() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    world.ec2.state().is_held = true;
    let target = target(&server);
    let request = instance.request();
    let send = |request: Value| {
        let target = target.clone();
        let source = instance.address.clone();
        RUNTIME.spawn(async move { format!("{:?}", target.join(&source, &request).await.map(drop)) })
    };
    let copies: Vec<_> = (0..40).map(|_| send(with(&request, json!({"joinSecret": OTHER_SECRET})))).collect();
    until("the refusals", || copies.iter().filter(|copy| copy.is_finished()).count() >= 28);
    let calls = world.ec2.state().calls.len();
    let own = send(request);
    until("its own to reach EC2", || own.is_finished() || world.ec2.state().calls.len() > calls);
    world.ec2.state().is_held = false;
    assert_eq!(RUNTIME.block_on(own).unwrap(), "Ok(())");
    let copies = RUNTIME.block_on(join_all(copies));
    assert_eq!(copies.iter().filter(|copy| copy.as_ref().unwrap().contains("rate-limited")).count(), 28);
}

#[test]
fn nodes_behind_one_balancer_all_join_beside_an_unknown_instance_and_a_hog() {
    let mut world = World::standalone();
    let fleet = fleet::launch(1000);
    let ec2 = BusyEc2::serve(&mut world, &fleet[1..]);
    let server = with_slots(&mut world, 256).rule(0, json!({"sourceAddress": STRANGER})).start();
    let target = target(&server);
    let _hog = hog(&target, STRANGER, 300, Some(""));
    let outcomes = Storm::new(usize::MAX, Duration::ZERO).run(&fleet, async |member, _| {
        match target.join(STRANGER, &member.request).await {
            Err(AttemptError::Retry(why, _)) if why == "machine-not-ready" => Err(AttemptError::Final(why)),
            outcome => outcome,
        }
    });
    let refused: Vec<_> =
        outcomes.iter().enumerate().filter_map(|(index, (outcome, _))| Some((index, outcome.clone().err()?))).collect();
    assert_eq!(refused, [(0, "machine-not-ready".to_owned())]);
    assert_eq!(ec2.state().throttled, 0);
}

#[test]
fn forged_and_strangers_sts_proofs_have_a_budget_that_other_addresses_do_not_share() {
    let user = "arn:aws:iam::444455556666:user/someone";
    let stranger = Instance { account: "444455556666".into(), ..Instance::new() };
    for kind in ["forged", "a user's", "a stranger's"] {
        let mut world = World::standalone();
        let sts = sts::Sts::serve(&mut world);
        let server = world.start();
        let instance = world.launch(|_| {});
        let request = |credentials, cluster: &str| sts::request(credentials, aws::REGION, minutes_ago(0), cluster);
        let [own, strangers] = [&instance, &stranger].map(|instance| sts.session_of(instance, "aws:ec2-instance"));
        let users = sts.session(user);
        let worthless = match kind {
            "forged" => request(&own, "another"),
            "a user's" => request(&users, "prod"),
            _ => request(&strangers, "prod"),
        };
        let mut refusals = Vec::new();
        until(kind, || {
            let more = flood(&server, STRANGER, std::iter::repeat_n(worthless.clone(), 200));
            refusals.extend(more);
            sts.state().calls.len() < refusals.len()
        });
        assert!(refusals.contains(&"rate-limited".into()));
        server.join(&request(&own, "prod")).from(&instance.address).send().ok();
    }
}

#[test]
fn few_tokens_with_made_up_keys_may_wait_and_a_known_key_never_does() {
    let mut world = World::standalone();
    let google = gce::Google::serve(&mut world);
    let server = world.start();
    let vm = google.create(json!({}));
    vm.join(&server).send().ok();
    let target = target(&server);
    let forged = vm.request_with(|claims| gce::KEYS[1].sign("made-up", &claims));
    until("a join while the line is full", || {
        let send =
            |(target, forged): (Target, Value)| RUNTIME.spawn(async move { target.join(STRANGER, &forged).await });
        let all: Vec<_> = std::iter::repeat_n((target.clone(), forged.clone()), 100).map(send).collect();
        let waiting = || all.iter().filter(|call| !call.is_finished()).count();
        until("the refusals that do not wait", || waiting() <= 32);
        vm.join(&server).send().ok();
        let was_full = waiting() == 32;
        let is_limited = |outcome| matches!(outcome, Ok(Err(AttemptError::Retry(why, _))) if why == "rate-limited");
        RUNTIME.block_on(join_all(all)).into_iter().any(is_limited) && was_full
    });
}

mod cluster {
    use super::*;
    use crate::support::faulty_api::FaultyApi;

    /// All but those that have a rate of their own, and the check of rights at the start.
    fn calls_made(api: &FaultyApi) -> Vec<String> {
        let calls = std::mem::take(&mut *api.calls.lock().unwrap());
        let periodic = [
            "/events",
            "/decisionlogs",
            "/nodehistories",
            "/selfsubject",
            "/subjectaccessreviews",
            "-probe",
            "/version",
            "/endpointslices",
            "/admissionregistration",
            "/clusterroles",
        ];
        calls.into_iter().filter(|call| !periodic.iter().any(|part| call.contains(part))).collect()
    }

    /// At its start, the server lists Nodes for their labels and to count them.
    fn forget_the_start(api: &FaultyApi) {
        until("both lists", || {
            api.calls.lock().unwrap().iter().filter(|call| *call == "GET /api/v1/nodes").count() == 2
        });
        until("the search for edits", || {
            let calls = api.calls.lock().unwrap();
            calls.iter().skip_while(|call| !call.contains("/nodehistories")).any(|call| call.ends_with("/nodejoins"))
        });
        calls_made(api);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn invalid_proofs_and_large_bodies_cost_no_call_and_a_join_costs_one_write() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let api = FaultyApi::serve(&mut world);
        let server = world.start();
        let instance = world.launch(|_| {});
        let request = instance.request();
        let strangers = Instance { account: "444455556666".into(), ..Instance::new() };
        forget_the_start(&api);
        for (proof, reason) in [
            (OTHER_KEY.sign(&instance.document()), "invalid-proof"),
            ("AAAA".repeat(4000), "invalid-proof"),
            (strangers.proof(), "no-rule-matched"),
        ] {
            assert_eq!(
                flood(&server, STRANGER, std::iter::repeat_n(with(&request, json!({"proof": proof})), 100)),
                [reason; 100]
            );
        }
        // The server may hang up before all of it has been sent.
        flood(&server, STRANGER, std::iter::repeat_n(with(&request, json!({"proof": "A".repeat(1 << 20)})), 20));
        assert_eq!((calls_made(&api), world.ec2.state().calls.len()), (vec![], 0));

        server.join_as(&instance).send().ok();
        assert_eq!(
            calls_made(&api),
            [
                format!("GET /api/v1/nodes/{}", instance.dns_name),
                format!("POST {}", crate::support::cluster::NODE_JOINS)
            ]
        );

        // In an outage, a join gives up at its first failed call.
        let newcomer = world.launch(|_| {});
        api.fault.send_replace(faulty_api::Fault::TooManyRequests);
        server.join_as(&newcomer).send().problem("503 ledger-unavailable");
        assert_eq!(calls_made(&api), [format!("GET /api/v1/nodes/{}", newcomer.dns_name)]);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn among_many_secrets_fifty_retries_list_none_and_leave_one_live_token() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let api = FaultyApi::serve(&mut world);
        let cluster = world.cluster();
        let path = "/api/v1/namespaces/kube-system/secrets";
        cluster.create_many(path, 10_000, |index| {
            json!({"metadata": {"name": format!("bootstrap-token-{index:06}")}, "type": "bootstrap.kubernetes.io/token"})
        });
        let server = world.start();
        forget_the_start(&api);
        let tokens: Vec<_> = (0..50).map(|_| server.token_for("retrying")).collect();
        assert!(!calls_made(&api).iter().any(|call| call.starts_with("GET")
            && ["/secrets", "/nodejoins", "/nodes"].iter().any(|all| call.ends_with(all))));
        let ours = cluster.get(&format!("{path}?labelSelector=app.kubernetes.io/managed-by")).unwrap()["items"].take();
        assert_eq!(
            (ours.as_array().unwrap().len(), text(&ours[0]["metadata"]["name"])),
            (1, &*format!("bootstrap-token-{}", &tokens[49][..6]))
        );
    }
}
