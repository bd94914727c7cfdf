//! `node-authorizer init`. The `guest` tier boots on what it writes.

mod cluster;
mod existing;
mod kops;
mod provisioners;

use crate::support::process::{Finished, NODE_AUTHORIZER, command};
use crate::support::*;

const AWS: &str = "--authorizer aws-sts --match account=011122223333";

/// With no cluster to read, and into the folder `out`.
fn init(world: &World, flags: &str) -> Finished {
    let cluster =
        format!("--cluster-name prod --api-server https://api.prod.test --ca-file {}", world.ca.cert.display());
    let server =
        if flags.contains("--server-name") || flags.contains("--kops-state") { "" } else { "--server-name join.test" };
    world.admin(&format!("init {cluster} {server} --out out {flags}"))
}

fn yaml(world: &World, name: &str) -> Value {
    serde_saphyr::from_str(&read(world.path("out").join(name))).unwrap()
}

/// As cloud-init runs them: in one shell, which goes on after a failure.
fn script(commands: &Value) -> String {
    commands.as_array().unwrap().iter().map(|command| format!("{}\n", text(command))).collect()
}

fn shell(world: &World, script: &str) -> Finished {
    command("sh").current_dir(world.path("")).args(["-c", script]).run()
}

#[test]
fn with_no_terminal_it_names_every_flag_that_is_missing() {
    let world = World::standalone();
    let error = world.admin("init").exits(1);
    assert_has!(error, "give --authorizer, --server-name, --cluster-name, --api-server, --ca-file, --out");
    for (flags, missing) in [
        ("--authorizer aws", "give --match account=VALUE"),
        ("--authorizer gce", "give --match project=VALUE"),
        ("--authorizer x509", "give --device-ca"),
        ("--authorizer alwaysallow", "give --match sourceAddress=CIDR"),
    ] {
        assert_has!(init(&world, flags).exits(1), missing);
    }
    assert!(!world.path("out").exists());
}

#[test]
fn on_a_terminal_it_asks_and_asks_again_after_a_wrong_answer() {
    let world = World::standalone();
    let ca = world.ca.cert.display().to_string();
    let answers = [
        "oracle",
        "aws-sts",
        "https://join.test",
        "Join.Test",
        "1234",
        "011122223333",
        "prod",
        "api.test",
        "https://api.test",
        "absent.crt",
        &ca,
        "out",
        "our-nodes",
        "",
    ];
    let on_a_terminal = |line: &str, answers: &str| {
        let mut script = command("script");
        script.current_dir(world.path("")).args([
            "--quiet",
            "--return",
            "--command",
            &format!("{NODE_AUTHORIZER} {line}"),
            "/dev/null",
        ]);
        script.feed(answers)
    };
    let dialogue = on_a_terminal("init", &(answers.join("\n") + "\n")).ok();
    for complaint in ["It is one of", "give no scheme", "It should look like", "is not a URL", "cannot read absent.crt"]
    {
        assert_has!(dialogue, complaint);
    }
    let config = yaml(&world, "values.yaml")["config"].take();
    assert_eq!(config["rules"][0]["match"], json!({"account": "011122223333", "instanceProfile": "our-nodes"}));
    assert_eq!(config["tls"]["names"], json!(["join.test"]));
    assert_has!(read(world.path("out/main.tf")), "create_instance_profile = false");

    let again = format!(
        "init {AWS} --match vpc=vpc-0abc --server-name a.test --cluster-name a --api-server https://b --ca-file {ca} --image a --out out"
    );
    assert_has!(on_a_terminal(&again, "\n").stdout, "nothing was written");
    assert_eq!(yaml(&world, "values.yaml")["config"], config);
    on_a_terminal(&again, "y\n").ok();
    assert_eq!(yaml(&world, "values.yaml")["config"]["cluster"]["name"], "a");
}

#[test]
fn replaces_nothing_unasked() {
    let world = World::standalone();
    init(&world, AWS).ok();
    init(&world, AWS).ok();
    write(world.path("out/main.tf"), "# mine");
    std::fs::remove_file(world.path("out/values.yaml")).unwrap();
    assert_has!(init(&world, AWS).exits(1), "other contents in main.tf; nothing was written");
    assert_eq!(read(world.path("out/main.tf")), "# mine");
    assert!(!world.path("out/values.yaml").exists());
    init(&world, &format!("{AWS} --force")).ok();
    let first = read(world.path("out/main.tf"));
    assert_has!(first, "create_instance_profile = true");
    init(&world, &format!("{AWS} --match instanceProfile=prod-nodes")).ok();
    assert_eq!(read(world.path("out/main.tf")), first);
    assert_has!(
        init(&world, &format!("{AWS} --provisioner karpenter --force")).exits(0),
        "user-data.yaml is left from before"
    );
}

#[test]
fn copies_the_certificate_out_of_a_file_that_has_the_key_too() {
    let world = World::standalone();
    let certificate = world.ca.pem();
    write(&world.ca.cert, format!("\u{feff}{}{certificate}", read(&world.ca.key)).replace('\n', "\r\n"));
    let device_ca = &aws::OTHER_KEY;
    write(world.path("device-ca.pem"), format!("{}{}", device_ca.key, device_ca.certificate));
    init(&world, "--authorizer x509 --device-ca device-ca.pem").ok();
    assert_eq!(shell(&world, "grep -rl 'PRIVATE KEY' out").stdout, "");
    let user_data = yaml(&world, "user-data.yaml");
    assert_eq!(user_data["write_files"], json!([{"path": "/etc/node-authorizer/ca.crt", "content": certificate}]));
    assert_eq!(user_data["runcmd"].as_array().unwrap().len(), 2);
    assert_eq!(yaml(&world, "values.yaml")["files"]["device-ca.crt"], device_ca.certificate);
    assert!(!world.path("out/main.tf").exists());
}

#[test]
fn refuses_what_could_not_work_and_writes_nothing() {
    let world = World::standalone();
    for (flags, cause) in [
        ("--match instanceProfil=a", "did you mean \"instanceProfile\""),
        ("--match tags=a", "tags.NAME"),
        ("--match vpc=0abc", "could never match"),
        ("--match sourceAddress=nearby", "sourceAddress"),
        ("--match vpc", "KEY=VALUE"),
        ("--server-name join.test:10443", "no port"),
        ("--server-name prod.test", "would hide the API server's name"),
        ("--server-name api.prod.test", "would hide the API server's name"),
        ("--image https://registry.example/a", "is not an image"),
        ("--client-url https://a/node-join", "--client-sha256"),
        ("--client-url https://user:password@a/ --client-sha256 00", "no user"),
        ("--server-name corp.test --image registry.corp.test:5000/a", "would hide the registry's name"),
        ("--match image=ami-0a --node-image ami-0b", "no new node would join"),
        ("--match tags.aws:autoscaling:groupName=a", "only AWS sets"),
        ("--match tags.karpenter.sh/nodeclaim=a", "only after it has joined"),
        ("--match instanceProfile=nodes-*", "no wildcards"),
        ("--kubelet-arg provider-id=a", "the same --provider-id"),
        ("--device-ca a.crt", "x509 or tpm only"),
        ("--provisioner karpenter --match autoScalingGroup=a", "in no group"),
    ] {
        let run = init(&world, &format!("{AWS} {flags}"));
        assert_ne!(run.code, Some(0), "{flags}");
        assert_has!(run.stderr, cause);
    }
    assert_has!(init(&world, "--authorizer gce --match project=1234").exits(1), "the project's ID");
    assert_has!(init(&world, "--authorizer gce --match project=a --provisioner karpenter").exits(1), "EC2");
    let same_ca = format!("--authorizer x509 --device-ca {}", world.ca.cert.display());
    assert_has!(init(&world, &same_ca).exits(1), "must not be the cluster's CA");
    let below =
        format!("--authorizer x509 --device-ca {}", world.ca.issue(pki::spec("/CN=Devices", pki::CA)).cert.display());
    assert_has!(init(&world, &below).exits(1), "was signed by a CA in cluster.caFile");
    let maker = pki::Pair::root(&world.path(""), pki::spec("/O=Microsoft Corporation/CN=TPM Root", pki::CA));
    let makers = format!("--authorizer tpm --match ca=Root --device-ca {}", maker.cert.display());
    assert_has!(init(&world, &makers).exits(1), "is a maker's CA");
    write(&world.ca.cert, world.ca.issue(pki::spec("/CN=admin", pki::CLIENT)).pem());
    assert_has!(init(&world, AWS).exits(1), "and no CA's");
    assert!(!world.path("out").exists());
}

#[test]
fn its_copies_of_the_chart_and_the_modules_are_whole() {
    let world = World::standalone();
    init(&world, AWS).ok();
    init(&world, "--authorizer gce --match project=acme --force").ok();
    let repository = env!("CARGO_MANIFEST_DIR");
    shell(&world, &format!("diff -r -x examples {repository}/charts/node-authorizer out/chart")).ok();
    shell(&world, &format!("diff -r -x tests {repository}/deploy/terraform out/modules")).ok();
}

#[test]
fn a_download_from_ones_own_url_is_used_only_if_it_has_the_checksum() {
    let world = World::standalone();
    let program = "#!/bin/sh\necho ran \"$1\"\n";
    let replies = std::sync::Mutex::new(vec![(200, program), (200, "#!/bin/sh\necho forged\n"), (503, "")]);
    let site = double::Double::start("127.0.0.1", move |head, _| {
        assert_eq!(head.uri.path(), format!("/node-join-{}", std::env::consts::ARCH));
        replies.lock().unwrap().pop().unwrap_or((200, program))
    });
    let checksum = command("sha256sum").feed(program).ok()[..64].to_uppercase();
    let other = "0".repeat(64);
    init(
        &world,
        &format!(
            "{AWS} --client-url {}/node-join-{{arch}} --client-sha256 {other} --client-sha256 {checksum}",
            site.url
        ),
    )
    .ok();
    let commands = script(&yaml(&world, "user-data.yaml")["runcmd"]).replace("/usr/local/bin", "./bin");
    let run = shell(&world, &commands.replace("sleep 5", "true"));
    assert_has!(run.stderr, "wrong SHA-256");
    assert_eq!(run.stdout, "ran install\n");
    // Nothing can be written there, even by root.
    let read_only = commands.replace("./bin", "/proc/bin").replace("/opt/bin", "./opt").replace("sleep 5", "true");
    assert_eq!(
        shell(&world, &read_only.replace("$bin/node-join install", "$bin/node-join $bin")).stdout,
        "ran ./opt\n"
    );

    init(&world, &format!("{AWS} --client-preinstalled --force")).ok();
    assert!(script(&yaml(&world, "user-data.yaml")["runcmd"]).starts_with("/usr/local/bin/node-join install"));
}

mod chart {
    use super::*;

    #[test]
    #[ignore = "needs Helm: use tests/run"]
    fn the_values_render_and_pass_the_strict_check_and_the_user_data_fits_them() {
        let world = World::standalone();
        write(world.path("device-ca.crt"), &aws::OTHER_KEY.certificate);
        let x509 = "--authorizer x509 --device-ca device-ca.crt";
        let lab = "--authorizer alwaysallow --match sourceAddress=10.0.0.0/24 --server-name fd00::1";
        for authorizer in
            [AWS, "--authorizer aws --match account=011122223333", "--authorizer gce --match project=acme", x509, lab]
        {
            for provisioner in ["kubeadm", "plain", "kops"] {
                if provisioner == "kops" && ![x509, lab].contains(&authorizer) {
                    continue;
                }
                init(&world, &format!("{authorizer} --provisioner {provisioner} --force --image a.test:5000/b:1.0"))
                    .ok();
                let manifests = shell(&world, "helm template a out/chart --values out/values.yaml").ok();
                command(NODE_AUTHORIZER).words("config check --strict -").feed(&manifests).ok();
                assert_has!(manifests, "image: \"a.test:5000/b:1.0\"");
                assert_has!(manifests, "credentials: certificate");
                assert!(!manifests.contains("resources: [secrets]"));

                // node-join takes the flags, and asks for the kind of credential that the rule gives.
                let install = text(&yaml(&world, "user-data.yaml")["runcmd"][1])
                    .replace("$bin/node-join", process::NODE_JOIN)
                    .replace("$bin", "/opt/bin");
                assert_eq!(
                    install.contains("--layout kubeadm-join --credential certificate"),
                    provisioner == "kubeadm"
                );
                write(world.path("node/etc/node-authorizer/ca.crt"), world.ca.pem());
                shell(&world, &format!("{} --root node", install.replace(" /etc/", " node/etc/"))).ok();
            }
        }
    }

    #[test]
    #[ignore = "needs Helm: use tests/run"]
    fn helm_and_the_server_read_each_value_as_the_text_that_was_given() {
        let world = World::standalone();
        let values = [
            "yes",
            "No",
            "007",
            "1e3",
            "1_000",
            "0x1F",
            "~",
            "null",
            "2020-01-01",
            "a:b",
            "#a",
            "*a",
            "'",
            "\"",
            "{a}",
            "é",
        ];
        let flags: String = values.iter().map(|value| format!(" --match tags.{value}={value}")).collect();
        init(&world, &format!("{AWS} {flags}")).ok();
        let manifests: Vec<Value> =
            serde_saphyr::from_multiple(&shell(&world, "helm template a out/chart --values out/values.yaml").ok())
                .unwrap();
        write(
            world.path("config.yaml"),
            text(&manifests.iter().find(|it| it["kind"] == "ConfigMap").unwrap()["data"]["config.yaml"]),
        );
        let tags: serde_json::Map<String, Value> =
            values.iter().map(|value| ((*value).to_owned(), json!(value))).collect();
        let machine = json!({"account": "011122223333", "tags": tags, "instanceId": "i-0a1b2c3d4e5f60002", "addresses": "10.0.0.5"});
        let case = json!({"name": "a", "authorizer": "aws-sts", "machine": machine, "expect": {"outcome": "allow"}});
        write(world.path("cases.json"), json!([case]).to_string());
        world.admin("config test config.yaml cases.json").ok();
        world.admin("config test out/values.yaml cases.json").ok();
    }

    #[test]
    #[ignore = "needs Helm: use tests/run"]
    fn with_identity_documents_the_printed_commands_pin_the_regions_certificate() {
        let world = World::standalone();
        let steps = init(&world, "--authorizer aws --match account=011122223333 --match region=eu-west-1").ok();
        let step = |start: &str| steps.lines().map(str::trim).find(|line| line.starts_with(start)).unwrap();
        write(
            world.path("page.md"),
            format!("## Ireland - eu-west-1\n#### [ RSA-2048 ]\n{}", aws::REGION_KEY.certificate),
        );
        world
            .admin(&format!("{} --from page.md", step("node-authorizer trust").trim_start_matches("node-authorizer")))
            .ok();
        let template = step("helm install").replace("helm install", "helm template");
        assert_has!(shell(&world, &template).exits(2), "IMAGE");
        assert_has!(shell(&world, &format!("IMAGE=a.test/b; {template}")).ok(), "eu-west-1.pem: \"-----BEGIN");
    }
}
