//! Random lives of a few names, against a model of the promises. The seeds are fixed.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};

use crate::support::aws::Instance;
use crate::support::*;

const NAMES: usize = 2;
const STEPS: usize = 70;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// By the newest machine of the name, or by the one before it.
    Join {
        is_newest: bool,
    },
    LostReply,
    CopiedProof,
    WipeDisk,
    Launch,
    Terminate,
    Revoke,
    Release,
    RestartServer,
    Collect,
}

struct Machine {
    instance: Instance,
    secret: String,
    is_terminated: bool,
}

/// What should be true of one name.
#[derive(Default)]
struct Name {
    machines: Vec<Machine>,
    /// The machine's index, and the secret that it bound.
    owner: Option<(usize, String)>,
    is_revoked: bool,
    is_released: bool,
    /// Each certificate that was handed out, and the owner that it went to.
    certificates: Vec<(String, (usize, String))>,
}

impl Name {
    fn owner_is_dead(&self) -> bool {
        self.owner.as_ref().is_some_and(|(index, _)| self.machines[*index].is_terminated)
    }

    fn expected(&self, index: usize, secret: &str) -> &'static str {
        match &self.owner {
            _ if self.machines[index].is_terminated => "403 machine-gone",
            _ if self.is_revoked => "403 revoked",
            Some((owner, bound)) if *owner == index && bound != secret && !self.is_released => "403 already-joined",
            Some((owner, _)) if *owner != index && !self.owner_is_dead() => "409 name-in-use",
            _ => "200",
        }
    }

    fn join(&mut self, server: &Server, index: usize, secret: String) {
        let reply = server.join_with(&self.machines[index].instance, json!({"joinSecret": secret})).send();
        let expected = self.expected(index, &secret);
        if expected != "200" {
            reply.problem(expected);
            return;
        }
        assert_eq!(reply.ok()["nodeName"], self.machines[0].instance.dns_name);
        self.certificates.push((text(&reply.ok()["clientCertificate"]).to_owned(), (index, secret.clone())));
        self.owner = Some((index, secret));
        self.is_released = false;
    }

    /// The caller hangs up while the cloud is being asked, and the server goes on to decide.
    fn lose_reply(&mut self, server: &Server, index: usize) {
        let world = server.world;
        let secret = self.machines[index].secret.clone();
        let lines = server.audit().len();
        world.ec2.state().is_held = true;
        let call = server.join_with(&self.machines[index].instance, json!({"joinSecret": secret}));
        assert_eq!(call.args(["--max-time", "1"]).send().status, 0);
        world.ec2.state().is_held = false;
        let line = eventually("the decision", || {
            server.audit().into_iter().skip(lines).find(|line| line["message"] == "join")
        });
        assert_eq!(line["outcome"] == "allow", self.expected(index, &secret) == "200");
        if line["outcome"] == "allow" {
            self.certificates.push((String::new(), (index, secret.clone())));
            self.owner = Some((index, secret));
            self.is_released = false;
        }
    }

    /// A certificate works while its machine and secret have held the name without a break, and not after.
    /// Until a collection, the server may or may not know that an owner has died.
    fn check(&self, server: &Server, has_collected: bool) {
        let name = &self.machines[0].instance.dns_name;
        let unbroken =
            self.certificates.iter().rev().take_while(|(_, holder)| Some(holder) == self.owner.as_ref()).count();
        for (age, (certificate, _)) in self
            .certificates
            .iter()
            .rev()
            .enumerate()
            .skip(unbroken.saturating_sub(2))
            .take(4)
            .filter(|(_, (certificate, _))| !certificate.is_empty())
        {
            let is_denied = self.is_revoked || age >= unbroken || self.owner_is_dead();
            if self.is_revoked || age >= unbroken || !self.owner_is_dead() || has_collected {
                until(&format!("denied to be {is_denied}"), || server.denies(name, certificate) == is_denied);
            }
        }
    }
}

fn steps(seed: u8) -> Vec<(usize, Step)> {
    let step = prop_oneof![
        5 => prop::bool::weighted(0.8).prop_map(|is_newest| Step::Join { is_newest }),
        2 => Just(Step::LostReply),
        2 => Just(Step::CopiedProof),
        2 => Just(Step::Launch),
        2 => Just(Step::Terminate),
        2 => Just(Step::Release),
        4 => prop::sample::select(vec![Step::WipeDisk, Step::Revoke, Step::RestartServer, Step::Collect]),
    ];
    let mut runner =
        TestRunner::new_with_rng(Default::default(), TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]));
    prop::collection::vec((0..NAMES, step), STEPS).new_tree(&mut runner).unwrap().current()
}

/// A server collects as it starts. It must remove a record that nothing needs, and keep each that has a certificate.
fn collect<'a>(world: &'a World, names: &[Name]) -> Server<'a> {
    let spent = unique("spent");
    let expired = json!([{"usage": "client", "sha256": "aa", "expiresAt": minutes_ago(1)}]);
    let spec = json!({"machine": unique("aws:gone"), "goneAt": minutes_ago(9), "certificates": expired});
    let record =
        json!({"apiVersion": "nodeauthorizer.dev/v1", "kind": "NodeJoin", "metadata": {"name": spent}, "spec": spec});
    write(world.path("spent.json"), json!({"items": [record]}).to_string());
    world.nodes("import spent.json").ok();
    let listed = |name: &str| world.nodes("list").ok().lines().any(|line| line.starts_with(&format!("{name} ")));
    let server = world.start();
    // In a shared cluster, another test's server may be the one to do it.
    until("a collection", || match world.config["standalone"].is_null() {
        true => world.cluster().record(&spent).is_none(),
        false => server.audit().iter().any(|line| line["action"] == "collect" && line["node"] == spent),
    });
    drop(server);
    assert!(!listed(&spent));
    assert!(names.iter().filter(|name| name.owner.is_some()).all(|name| listed(&name.machines[0].instance.dns_name)));
    world.start()
}

fn live(world: &World, seed: u8) {
    let launch = |name: &str| Machine {
        instance: world.launch(|it| it.dns_name = name.into()),
        secret: unique(SECRET),
        is_terminated: false,
    };
    let mut names: Vec<_> =
        (0..NAMES).map(|_| Name { machines: vec![launch(&unique("node"))], ..Name::default() }).collect();
    let mut server = world.start();
    for (which, step) in steps(seed) {
        eprintln!("seed {seed}, name {which}: {step:?}");
        let name = &mut names[which];
        let newest = name.machines.len() - 1;
        let node = name.machines[0].instance.dns_name.clone();
        match step {
            Step::Join { is_newest } => {
                let index = if is_newest { newest } else { newest.saturating_sub(1) };
                name.join(&server, index, name.machines[index].secret.clone());
            }
            Step::LostReply => {
                name.lose_reply(&server, newest);
                name.join(&server, newest, name.machines[newest].secret.clone());
            }
            Step::CopiedProof => {
                name.join(&server, name.owner.as_ref().map_or(newest, |(index, _)| *index), unique(OTHER_SECRET))
            }
            Step::WipeDisk => name.machines[newest].secret = unique(SECRET),
            Step::Launch => name.machines.push(launch(&node)),
            Step::Terminate => {
                let index = name.owner.as_ref().map_or(newest, |(index, _)| *index);
                name.machines[index].is_terminated = true;
                world.ec2.set(&name.machines[index].instance.terminated());
            }
            Step::Revoke if name.owner.is_none() => {}
            Step::Revoke | Step::Release => {
                name.is_revoked = matches!(step, Step::Revoke);
                name.is_released = matches!(step, Step::Release);
                server =
                    world.administer(server, &format!("{} {node}", if name.is_revoked { "revoke" } else { "release" }));
            }
            Step::RestartServer => {
                drop(server);
                server = world.start();
            }
            Step::Collect => {
                drop(server);
                server = collect(world, &names);
            }
        }
        names.iter().for_each(|name| name.check(&server, matches!(step, Step::Collect)));
    }
    assert!(
        names.iter().any(|name| name.owner.as_ref().is_some_and(|(index, _)| *index > 0)),
        "no name ever passed on"
    );
}

on_both_ledgers! {
    fn the_promises_hold_after_every_step(world) {
        for seed in [1, 2] {
            live(&world, seed);
        }
    }
}
