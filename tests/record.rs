//! Saves what this build stores and offers, as the fixtures of a release. It is no test, and runs only on demand:
//! `tests/run --record FOLDER`.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::string_slice, clippy::unwrap_used)]

#[allow(dead_code, unused_macros, unused_imports)]
#[macro_use]
mod support;
#[allow(dead_code, unused_imports)]
mod released;

use std::path::{Path, PathBuf};

use self::released::approvals::APPROVAL_LIST;
use self::released::command_line::{Help, help_text};
use self::released::ledger::{DECISION_LOGS, VOIDED_SECRET};
use self::released::nodeup::KOPS_RULE;
use self::released::{REPOSITORY, config, entries, machines, metrics, node_files};
use self::support::aws::{ACCOUNT, Imds, Instance};
use self::support::azure::Azure;
use self::support::gce::Google;
use self::support::nodeup::KopsOnAws;
use self::support::pki::{CA, CLIENT, Pair, node_csr, spec};
use self::support::process::{Daemon, command};
use self::support::swtpm::Swtpm;
use self::support::world::named;
use self::support::*;

const NODES: [&str; 5] =
    ["kops.certificate", "kops.token", "kubeadm.certificate", "kubeadm.token", "kubeadm-join.token"];

fn main() {
    let folder = PathBuf::from(std::env::args_os().nth(1).expect("use tests/run --record FOLDER"));
    write(folder.join("version"), format!("{}\n", env!("CARGO_PKG_VERSION")));
    save_help(&folder, "node-join");
    save_help(&folder, "node-authorizer");
    save_config(&folder);
    save_ledger_file(&folder);
    save_cluster(&folder);
    write(folder.join("metrics.txt"), metrics::scrape(&mut World::in_own_cluster("127.0.0.1")));
}

fn save_help(folder: &Path, name: &str) {
    let page = help_text(name);
    write(folder.join(format!("help/{name}.txt")), &page);
    for subcommand in Help::parse(&page).subcommands {
        save_help(folder, &format!("{name}.{subcommand}"));
    }
}

fn save_config(folder: &Path) {
    write(folder.join("config-schema.json"), config::schema_text());
    let repository = Path::new(REPOSITORY);
    for name in ["config.yaml", "policy.yaml", "policy-cases.yaml"] {
        write(folder.join("examples").join(name), read(repository.join("docs/examples").join(name)));
    }
    let chart = repository.join("charts/node-authorizer");
    for file in entries(&chart.join("examples")).into_iter().chain([chart.join("values.yaml")]) {
        write(folder.join("chart").join(file.strip_prefix(&chart).unwrap()), read(&file));
    }
}

fn save_ledger_file(folder: &Path) {
    let mut world = World::standalone();
    let mut server = add_records(&mut world);
    stop(&mut server);
    // The file is packed before the export opens it, so that it is as the server left it.
    let file = server.world.path("ledger.redb");
    command("gzip").words("--best --keep --no-name").arg(&file).run().ok();
    std::fs::copy(file.with_added_extension("gz"), folder.join("ledger.redb.gz")).unwrap();
    write(folder.join("export.json"), server.world.nodes("export").ok());
    write(folder.join("pending.json"), server.world.nodes("pending -o json").ok());
}

fn save_cluster(folder: &Path) {
    let mut world = World::in_own_cluster("127.0.0.1");
    add_nodeup_records(&mut world);
    world.configure(json!({"kops": {"authorizer": "alwaysallow"}, "kubelet": {"config": {"maxPods": 58}}}));
    let mut server = add_records(&mut world);
    add_cluster_records(&server);
    for name in NODES {
        server.node_join(name, &node_files::flags(name)).run().exits(0);
        save_node(&server.world.path(name), &folder.join(format!("nodes/{name}.json")));
    }
    let imds = Imds::start("127.0.0.1", &launch_at_loopback(server.world, "node-join"));
    let mut on_aws = server.node_join("node-join.internal", "--authorizer aws");
    on_aws.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url).run().exits(0);
    for name in ["node-join.internal", "tpm-listed", "approved"] {
        save_node(&server.world.path(name), &folder.join(format!("machines/{name}.json")));
    }
    stop(&mut server);
    let cluster = server.world.cluster();
    write(folder.join("nodejoins.json"), cluster.kubectl().words("get nodejoins -o json").run().ok());
    let list = with(&cluster.get(APPROVAL_LIST).unwrap(), json!({"metadata": {"managedFields": null}}));
    write(folder.join("approvallist.json"), format!("{list:#}\n"));
    let log = &cluster.get(DECISION_LOGS).unwrap()["items"][0];
    let log = with(log, json!({"metadata": {"name": "control-plane-1-10443", "managedFields": null}}));
    write(folder.join("decisionlog.json"), format!("{log:#}\n"));
}

fn save_node(root: &Path, fixture: &Path) {
    let mut files = node_files::snapshot(root);
    for contents in files.as_object_mut().unwrap().values_mut().filter_map(|file| file.get_mut("text")) {
        *contents = without_credentials(text(contents)).into();
    }
    write(fixture, format!("{files:#}\n"));
}

/// Puts placeholders where a file has a pair or a token.
fn without_credentials(contents: &str) -> String {
    if contents.contains("PRIVATE KEY") {
        let placeholder =
            |block: &pem::Pem| if block.tag() == "CERTIFICATE" { "<certificate>\n" } else { "<private key>\n" };
        return pem::parse_many(contents).unwrap().iter().map(placeholder).collect();
    }
    match contents.lines().find_map(|line| line.trim().strip_prefix("token: ")) {
        Some(token) => contents.replace(token, "abcdef.0123456789abcdef"),
        None => contents.to_owned(),
    }
}

/// Makes a record in each state that both ledgers have, named after that state. Returns the running server.
fn add_records(world: &mut World) -> Server<'_> {
    let _sts = world.identify_as(ACCOUNT);
    let google = Google::serve(world);
    let google_rule = with(&world.config["rules"][0], json!({"name": "vms"}));
    let azure = Azure::serve(world);
    let azure_rule = with(&world.config["rules"][0], json!({"name": "azure-vms"}));
    let [listed_tpm, certified_tpm, unknown_tpm] = [(); 3].map(|()| Swtpm::blank());
    let tpm_ca = Pair::root(&world.path(""), spec("/CN=Acme TPM CA", CA));
    let listed_hash = listed_tpm.hash("");
    let devices = Pair::root(&world.path(""), spec("/CN=Devices", CA));
    write(world.path("challenge.key"), pki::openssl("rand -hex 32", ""));
    world.environment.push(("USER", "admin".to_owned()));
    world.configure(json!({
        "authorizers": {
            "x509": {"caFile": devices.cert},
            "tpm": {"caFile": tpm_ca.cert, "challengeKeyFile": "challenge.key", "names": {&listed_hash: "tpm-listed"}},
            "approval": {},
        },
        "lifecycle": {"checkInterval": "200ms", "absenceGrace": "1h"},
        "rules": [
            {"name": "workers", "authorizer": "aws", "match": {"account": ACCOUNT, "vpc": "vpc-0abc"}},
            google_rule,
            azure_rule,
            {"name": "listed-tpms", "authorizer": "tpm", "match": {"endorsementKey": listed_hash}},
            {"name": "certified-tpms", "authorizer": "tpm", "match": {"ca": "Acme TPM CA"}},
            {"name": "other-tpms", "authorizer": "tpm", "sourceAddress": "127.0.0.1"},
            {"name": "approved", "authorizer": "approval", "sourceAddress": "127.0.0.1"},
            {"name": "metal", "authorizer": "x509"},
            {"name": "anyone", "authorizer": "alwaysallow", "servingCertificate": true},
        ],
    }));
    let mut server = world.start();
    for state in ["joined", "revoked", "released", "vacant"] {
        server.pair_for(&launch(world, state));
    }
    let cut_off = launch(world, "cut-off");
    server.join_with(&cut_off, json!({"joinSecret": VOIDED_SECRET})).send().ok();
    for arguments in [
        "revoke revoked.internal --reason stolen",
        "release released.internal --window 87600h --reason wiped",
        "release vacant.internal --vacate",
        "release cut-off.internal --cut-off",
        "release never-joined.internal --cut-off",
    ] {
        server = world.administer(server, arguments);
    }
    server.pair_for(&cut_off);

    let replaced = launch(world, "replaced");
    server.pair_for(&replaced);
    world.ec2.set(&replaced.terminated());
    server.pair_for(&launch(world, "replaced"));

    let gone = launch(world, "gone");
    let pair = server.pair_for(&gone);
    world.ec2.set(&gone.terminated());
    until("the machine to count as gone", || server.denies(&gone.dns_name, &pair));

    // A newcomer's request makes the server look for the owner.
    let absent = launch(world, "absent");
    server.pair_for(&absent);
    world.ec2.state().instances.retain(|it| it.id != absent.id);
    server.join_as(&launch(world, "absent")).send().problem("409 name-in-use");

    server.join(&named("no-cloud")).send().ok();
    google.create(json!({"name": "gce"})).join(&server).send().ok();
    let device = devices.issue(spec("/OU=workers/CN=x509", &format!("{CLIENT} subjectAltName=DNS:x509.example")));
    server.join(&with(&named("x509"), json!({"authorizer": "x509"}))).identity(&device).send().ok();
    azure.join(&server, &azure.create("virtualMachines/azure", json!({}))).send().ok();

    server.node_join("tpm-listed", &listed_tpm.flag()).run().exits(0);
    let certificate = certified_tpm.certify("ecc", &tpm_ca, "extendedKeyUsage=2.23.133.8.1", 3650);
    server.node_join("tpm-certified", &format!("{} {certificate}", certified_tpm.flag())).run().exits(0);
    world.nodes(&format!("approve {} --name tpm-approved", unknown_tpm.hash(""))).ok();
    server.node_join("tpm-approved", &unknown_tpm.flag()).run().exits(0);
    add_approvals(&server);
    server
}

/// Makes the record of an approved machine, and then each kind of entry in the approval list.
fn add_approvals(server: &Server) {
    let world = server.world;
    let flags = "--authorizer approval";
    let fingerprint = |root: &str| machines::fingerprint(&world.path(root));
    world.nodes(&format!("approve {} --name approved", fingerprint("approved"))).ok();
    server.node_join("approved", flags).run().exits(0);

    world.nodes(&format!("approve {} --name expected", fingerprint("expected"))).ok();
    for root in ["waiting", "rejected"] {
        let client = Daemon::start(&mut server.node_join(root, flags), &world.path(""));
        until("a place in the list", || client.log().contains("is waiting for the admin"));
    }
    world.nodes(&format!("reject {}", fingerprint("rejected"))).ok();
}

/// Makes the records of two kops nodes: one whose kubelet has not reported yet, and one whose kubelet has.
fn add_nodeup_records(world: &mut World) {
    let config = world.config.clone();
    let kops = KopsOnAws::serve(world);
    world.rule(0, json!({"name": KOPS_RULE})).configure(json!({"lifecycle": {"checkInterval": "200ms"}}));
    let mut server = world.start();
    let [booting, running] = ["nodeup-booting", "nodeup-running"].map(|state| launch(world, state));
    for instance in [&booting, &running] {
        kops.certificate(&server, instance, 0);
    }
    let cluster = world.cluster();
    cluster.register(&running.id, &running.provider_id());
    until("the record to note the kubelet", || cluster.record(&running.id).unwrap()["spec"]["mayRepeat"].is_null());
    stop(&mut server);
    drop(server);
    // Only the next server's log is saved.
    cluster.delete(DECISION_LOGS);
    world.config = config;
}

/// Makes the records that need a cluster, and a refusal for the DecisionLog.
fn add_cluster_records(server: &Server) {
    let world = server.world;
    let cluster = world.cluster();
    let token_for = |instance: &Instance| server.join_with(instance, json!({"credential": "token"})).send().ok();
    let unused = launch(world, "token");
    token_for(&unused);
    token_for(&unused);

    let used = launch(world, "token-used");
    let reply = token_for(&used);
    cluster.register(&used.dns_name, &used.provider_id());
    cluster.use_token(text(&reply["token"]), &node_csr(&used.dns_name).pem).unwrap();
    until("the certificate to be on record", || {
        cluster.record(&used.dns_name).unwrap()["spec"]["certificates"][1].is_object()
    });

    let adopted = launch(world, "adopted");
    cluster.register(&adopted.dns_name, &adopted.provider_id());
    world.nodes("adopt adopted.internal").ok();

    server.call("/authorize/kops-route").post("").send().ok();
    server.join_as(&world.launch(|it| it.vpc = "vpc-0bad".into())).send().problem("403 no-rule-matched");
}

/// Its ID has a prefix that the tests' own instances lack, so that none of those is taken for a saved owner.
fn launch(world: &World, state: &str) -> Instance {
    world.launch(|it| {
        it.id = it.id.replace("i-00", "i-0f");
        it.dns_name = format!("{state}.internal");
    })
}

/// Launches an instance at the address that `node-join` calls from.
fn launch_at_loopback(world: &World, state: &str) -> Instance {
    let instance = Instance { address: "127.0.0.1".to_owned(), ..launch(world, state) };
    world.ec2.set(&instance);
    instance
}

fn stop(server: &mut Server) {
    server.daemon.signal("TERM");
    server.daemon.wait();
}
