//! Makes a release's fixtures, by running this build's programs.

use super::command_line::{Help, help_text};
use super::ledger::{DECISION_LOGS, VOIDED_SECRET};
use super::*;
use crate::support::aws::{ACCOUNT, Instance};
use crate::support::gce::Google;
use crate::support::pki::{CA, CLIENT, Pair, node_csr, spec};
use crate::support::process::command;
use crate::support::world::named;

const NODES: [&str; 5] =
    ["kops.certificate", "kops.token", "kubeadm.certificate", "kubeadm.token", "kubeadm-join.token"];

mod cluster {
    use super::*;

    /// Without `RELEASE_FOLDER` the fixtures are thrown away, and this only shows that they can still be made.
    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn makes_the_fixtures_of_this_build() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = std::env::var_os("RELEASE_FOLDER").map_or_else(|| scratch.path().to_owned(), PathBuf::from);
        save_help(&folder, "node-join");
        save_help(&folder, "node-authorizer");
        save_config(&folder);
        save_ledger_file(&folder);
        save_cluster(&folder);
        write(folder.join("metrics.txt"), metrics::scrape(&mut World::in_own_cluster("127.0.0.1")));
    }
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
}

fn save_cluster(folder: &Path) {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.configure(json!({"kops": {"authorizer": "alwaysallow"}, "kubelet": {"config": {"maxPods": 58}}}));
    let mut server = add_records(&mut world);
    add_cluster_records(&server);
    for name in NODES {
        save_node(folder, &server, name);
    }
    stop(&mut server);
    let cluster = server.world.cluster();
    write(folder.join("nodejoins.json"), cluster.kubectl().words("get nodejoins -o json").run().ok());
    let log = &cluster.get(DECISION_LOGS).unwrap()["items"][0];
    let log = with(log, json!({"metadata": {"name": "control-plane-1-10443", "managedFields": null}}));
    write(folder.join("decisionlog.json"), format!("{log:#}\n"));
}

fn save_node(folder: &Path, server: &Server, name: &str) {
    server.node_join(name, &node_files::flags(name)).run().exits(0);
    let mut files = node_files::snapshot(&server.world.path(name));
    for contents in files.as_object_mut().unwrap().values_mut().filter_map(|file| file.get_mut("text")) {
        *contents = without_credentials(text(contents)).into();
    }
    write(folder.join(format!("nodes/{name}.json")), format!("{files:#}\n"));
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
    let devices = Pair::root(&world.path(""), spec("/CN=Devices", CA));
    world.environment.push(("USER", "admin".to_owned()));
    world.configure(json!({
        "authorizers": {"x509": {"caFile": devices.cert}},
        "lifecycle": {"checkInterval": "200ms", "absenceGrace": "1h"},
        "rules": [
            {"name": "workers", "authorizer": "aws", "match": {"account": ACCOUNT, "vpc": "vpc-0abc"}},
            with(&world.config["rules"][0], json!({"name": "vms"})),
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
    server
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

fn stop(server: &mut Server) {
    server.daemon.signal("TERM");
    server.daemon.wait();
}
