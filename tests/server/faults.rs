//! Faults in the middle of a storm. After each, every node has joined, no name has two owners, and every credential
//! that was handed out is in the ledger.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;

use crate::support::aws::Instance;
use crate::support::busy_ec2::{BusyEc2, Mood};
use crate::support::fleet::{self, Member};
use crate::support::storm::{AttemptError, Storm, Target};
use crate::support::*;

const NODES: usize = 200;

struct Trial {
    /// Every tenth has a rival: another live machine that the cloud gives the same name.
    fleet: Vec<Member>,
    ec2: BusyEc2,
    storm: Storm,
    targets: Mutex<Vec<Target>>,
    /// What part of the fleet may start, in hundredths. However fast the others are, the last ones meet the fault.
    released: watch::Sender<usize>,
}

impl Trial {
    fn new(world: &mut World) -> Self {
        let with_rivals = (0..NODES).flat_map(|index| {
            let instance = Instance::new();
            let rival = (index % 10 == 0).then(|| Instance { dns_name: instance.dns_name.clone(), ..Instance::new() });
            [instance].into_iter().chain(rival)
        });
        let mut fleet = fleet::prepare(with_rivals.collect());
        if world.config["standalone"].is_null() {
            fleet.iter_mut().step_by(3).for_each(|member| member.request["credential"] = json!("token"));
        }
        world.configure(json!({"limits": {"maxConnections": 32}, "webhook": {"allowFrom": "127.0.0.1/32"}}));
        let ec2 = BusyEc2::serve(world, &fleet);
        let storm = Storm::new(usize::MAX, Duration::from_millis(15));
        Self { fleet, ec2, storm, targets: Mutex::default(), released: watch::Sender::new(50) }
    }

    fn aim_at(&self, servers: &[&Server]) {
        *self.targets.lock().unwrap() =
            servers.iter().map(|server| Target::new(&server.url, &server.world.ca)).collect();
    }

    /// Waits until the fault has cost this many nodes an attempt, for this reason.
    fn until_felt(&self, reason: &str, times: usize) {
        self.released.send_replace(100);
        until(reason, || self.storm.retries.lock().unwrap().iter().filter(|why| why.contains(reason)).count() >= times);
    }

    fn setbacks(&self) -> usize {
        self.storm.retries.lock().unwrap().len()
    }

    /// Runs `fault` once some have joined, and keeps what that returns until all have.
    fn run<T>(&self, fault: impl FnOnce() -> T) -> (Vec<Result<Value, String>>, T) {
        let attempt = async |member: &Member, tries: usize| {
            let index = self.fleet.iter().position(|it| it.instance.id == member.instance.id).unwrap();
            self.released.subscribe().wait_for(|part| 100 * index < part * self.fleet.len()).await.unwrap();
            let targets = self.targets.lock().unwrap().clone();
            let target =
                &targets[(usize::from(*member.instance.id.as_bytes().last().unwrap()) + tries) % targets.len()];
            match target.join(&member.instance.address, &member.request).await {
                Err(AttemptError::Retry(why, _)) if why == "name-in-use" => Err(AttemptError::Final(why)),
                outcome => outcome,
            }
        };
        std::thread::scope(|scope| {
            let storm = scope.spawn(|| self.storm.run(&self.fleet, attempt));
            until("some to join", || self.storm.done() >= NODES / 10);
            self.released.send_modify(|part| *part = 80.max(*part));
            let kept = fault();
            self.released.send_replace(100);
            (storm.join().unwrap().into_iter().map(|(outcome, _)| outcome).collect(), kept)
        })
    }

    fn check(&self, world: &World, outcomes: &[Result<Value, String>]) {
        let export: Value = serde_json::from_str(&world.nodes("export").ok()).unwrap();
        let records: HashMap<&str, &Value> = export["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|record| (text(&record["metadata"]["name"]), &record["spec"]))
            .collect();
        let mut named = HashSet::new();
        for (Member { instance, .. }, outcome) in self.fleet.iter().zip(outcomes) {
            let record = records[instance.dns_name.as_str()];
            let Ok(reply) = outcome else {
                assert_eq!(
                    (outcome.clone(), record["machine"] == instance.machine()),
                    (Err("name-in-use".into()), false)
                );
                continue;
            };
            assert!(named.insert(text(&reply["nodeName"])), "{} has two owners", instance.dns_name);
            assert_eq!(
                (text(&reply["nodeName"]), text(&record["machine"])),
                (&*instance.dns_name, &*instance.machine())
            );
            if let Some(token) = reply["token"].as_str() {
                assert_eq!(record["token"]["id"], token[..6]);
                continue;
            }
            for field in ["clientCertificate", "servingCertificate"] {
                let der = pem::parse(text(&reply[field])).unwrap().into_contents();
                assert_has!(
                    record["certificates"],
                    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &der))
                );
            }
        }
        assert_eq!((named.len(), records.len()), (NODES, NODES));
    }
}

fn survives_a_cloud_that_is(mood: Mood, reason: &str) {
    let mut world = World::standalone();
    let trial = Trial::new(&mut world);
    let server = world.start();
    trial.aim_at(&[&server]);
    let (outcomes, ()) = trial.run(|| {
        trial.ec2.state().mood = mood;
        let before = trial.ec2.state().calls;
        trial.until_felt(reason, 10);
        until("each kind of garbage", || trial.ec2.state().calls >= before + 4);
        trial.ec2.state().mood = Mood::Real;
    });
    drop(server);
    // Or it would count towards taking a running node for gone.
    assert!(
        !trial.storm.retries.lock().unwrap().contains(&"machine-not-ready".into()),
        "a failure was taken for an absence"
    );
    trial.check(&world, &outcomes);
}

#[test]
fn the_cloud_throttles() {
    survives_a_cloud_that_is(Mood::Throttling, "cloud-unavailable");
}

#[test]
fn the_cloud_hangs() {
    survives_a_cloud_that_is(Mood::Hanging, "cloud-unavailable");
}

#[test]
fn the_cloud_answers_garbage() {
    survives_a_cloud_that_is(Mood::Garbage, "cloud-unavailable");
}

#[test]
fn the_embedded_ledger_is_killed_mid_write_again_and_again() {
    let mut world = World::standalone();
    let trial = Trial::new(&mut world);
    let mut server = world.start();
    trial.aim_at(&[&server]);
    let (outcomes, server) = trial.run(|| {
        for round in 1..=3 {
            // Joins come back from the cloud in batches, so one that has just ended has others behind it.
            let lines = server.audit().len();
            until("a write", || server.audit().len() > lines || 10 * trial.storm.done() >= 8 * trial.fleet.len());
            drop(server);
            if round == 3 {
                trial.until_felt("", trial.setbacks() + 1);
            }
            server = world.start();
            trial.aim_at(&[&server]);
        }
        server
    });
    drop(server);
    trial.check(&world, &outcomes);

    let whole = std::fs::read(world.path("ledger.redb")).unwrap();
    for length in [whole.len() / 8, whole.len() / 2, whole.len() - 4096] {
        write(world.path("ledger.redb"), &whole[..length]);
        assert_has!(world.start_error(json!({})), "cannot open the ledger");
    }
}

mod mounts {
    use super::*;
    use crate::support::process::{Daemon, command};

    #[test]
    #[ignore = "needs a mount namespace: use tests/run"]
    fn the_embedded_ledgers_disk_fills_up() {
        let mut world = World::standalone();
        let script = "mkdir disk; mount -t tmpfs -o size=32m tmpfs disk; echo mounted; exec cat";
        let mut holder = command("unshare");
        let holder = Daemon::start(
            holder.current_dir(world.path("")).words("--mount --map-root-user sh -ec").arg(script),
            &world.path(""),
        );
        until("the disk", || holder.log().contains("mounted"));
        let disk = format!("/proc/{}/cwd/disk", holder.child.id());
        world.configure(json!({"standalone": {"ledgerFile": format!("{disk}/ledger.redb")}}));
        let trial = Trial::new(&mut world);
        let server = world.start();
        trial.aim_at(&[&server]);
        let (outcomes, ()) = trial.run(|| {
            assert!(std::fs::write(format!("{disk}/ballast"), vec![1; 32 << 20]).is_err());
            trial.until_felt("ledger-unavailable", 10);
            server.shows("ledger_ready 0");
            std::fs::remove_file(format!("{disk}/ballast")).unwrap();
        });
        assert_has!(server.daemon.log(), "No space left");
        drop(server);
        trial.check(&world, &outcomes);

        let server = world.start();
        // With no join to prove it, the server finds out for itself that there is room again.
        assert!(std::fs::write(format!("{disk}/ballast"), vec![1; 32 << 20]).is_err());
        until("a join to fail", || server.join(&world::named(&unique("late"))).send().status == 503);
        assert!(!server.is_ready());
        std::fs::remove_file(format!("{disk}/ballast")).unwrap();
        until("the server to be ready", || server.is_ready());
    }
}

mod cluster {
    use super::*;
    use crate::support::faulty_api::{Fault, FaultyApi};

    fn survives_an_api_server_that(fault: Fault) {
        let mut world = World::in_own_cluster("127.0.0.1");
        let trial = Trial::new(&mut world);
        let api = FaultyApi::serve(&mut world);
        let replicas = [world.start(), world.start()];
        trial.aim_at(&replicas.each_ref());
        let (outcomes, ()) = trial.run(|| {
            api.fault.send_replace(fault);
            trial.until_felt("ledger-unavailable", 10);
            api.fault.send_replace(Fault::None);
        });
        trial.check(&world, &outcomes);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_api_server_is_slow() {
        survives_an_api_server_that(Fault::Slow);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_api_server_stays_sluggish_and_no_call_that_it_answers_is_given_up() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let mut trial = Trial::new(&mut world);
        let api = FaultyApi::serve(&mut world);
        let server = world.configure(json!({"limits": {"maxConnections": 256}})).start();
        trial.aim_at(&[&server]);
        trial.storm.spacing = Duration::ZERO;
        trial.released.send_replace(100);
        api.fault.send_replace(Fault::Sluggish);
        let (outcomes, ()) = trial.run(|| trial.until_felt("ledger-unavailable", 1));
        api.fault.send_replace(Fault::None);
        assert!(!server.daemon.log().contains("gave no answer"));
        trial.check(&world, &outcomes);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_api_server_answers_429() {
        survives_an_api_server_that(Fault::TooManyRequests);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_api_server_commits_writes_and_drops_their_replies() {
        survives_an_api_server_that(Fault::DropsReplies);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn watches_expire() {
        survives_an_api_server_that(Fault::ExpiresWatches);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_api_server_is_down() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let trial = Trial::new(&mut world);
        let replicas = [world.start(), world.start()];
        trial.aim_at(&replicas.each_ref());
        let (outcomes, ()) = trial.run(|| {
            world.cluster().stop_api_server();
            trial.until_felt("ledger-unavailable", 10);
            world.cluster().start_api_server();
        });
        trial.check(&world, &outcomes);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn a_replica_is_killed() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let trial = Trial::new(&mut world);
        let replicas = [world.start(), world.start()];
        trial.aim_at(&replicas.each_ref());
        let (outcomes, ()) = trial.run(|| {
            let lines = replicas[0].audit().len();
            until("a write", || replicas[0].audit().len() > lines);
            replicas[0].daemon.signal("KILL");
            trial.until_felt("", 10);
        });
        trial.check(&world, &outcomes);
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_replicas_are_restarted_in_turn() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let trial = Trial::new(&mut world);
        let mut replicas = [world.start(), world.start()];
        trial.aim_at(&replicas.each_ref());
        let (outcomes, ()) = trial.run(|| {
            for index in 0..2 {
                replicas[index].daemon.signal("TERM");
                assert_eq!(replicas[index].daemon.wait().code(), Some(0));
                if index == 1 {
                    trial.until_felt("", trial.setbacks() + 1);
                }
                replicas[index] = world.start();
                trial.aim_at(&replicas.each_ref());
            }
        });
        trial.check(&world, &outcomes);
    }
}
