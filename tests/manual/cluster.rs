//! Runs every `console` block of the manual, in the order of an admin's day, and compares its output with the page's.

use std::cell::Cell;

use super::*;
use crate::support::aws::{ACCOUNT, Instance, REGION};
use crate::support::process::free_port;
use crate::support::sts::{self, Sts};

/// What is really in the test, and what the manual shows in its place. Each pair has one length, so tables stay aligned.
const DISGUISES: [(&str, &str); 2] = [(ACCOUNT, "111122223333"), ("127.0.1.", "10.20.1.")];

struct Admin<'a> {
    world: &'a World,
    replica: String,
    blocks_run: Cell<usize>,
}

impl Admin<'_> {
    fn shell(&self, script: &str) -> std::process::Command {
        let mut shell = self.world.cluster().shell_in(&self.world.path(""), script);
        shell.envs(self.world.environment.clone());
        shell
    }

    fn wait_for(&self, command: &str, part: &str) {
        until(part, || self.shell(command).run().stdout.contains(part));
    }

    /// Each of these lines, which start with `$`, followed by what it prints.
    fn transcript<'b>(&self, lines: impl Iterator<Item = &'b str>, in_colour: bool) -> String {
        let run = |line: &str| {
            let mut shell = self.shell(&format!("{} 2>&1", &line[2..]));
            let output = shell.envs(in_colour.then_some(("CLICOLOR_FORCE", "1"))).run().stdout;
            let output = DISGUISES.iter().fold(output, |text, (real, shown)| text.replace(real, shown));
            format!("{line}\n{}", self.rename_replica(&output))
        };
        lines.map(run).collect()
    }

    /// A replica is named for its host, so its column has to be narrowed or widened too.
    fn rename_replica(&self, output: &str) -> String {
        let [real, shown] = [&self.replica, "cp-1-10443"];
        let head = |name: &str| format!("{:1$}   ", "REPLICA", name.len());
        output.replace(real, shown).replace(&head(real), &head(shown))
    }

    /// Runs the page's block that has this command.
    fn follow(&self, page: &str, command: &str) {
        let path = repository().join("docs/tasks").join(page);
        let text = read(&path);
        let has_command = |block: &&str| block.lines().any(|line| line.starts_with("$ ") && line.ends_with(command));
        let shown = blocks(&text, "console").into_iter().find(has_command).unwrap_or_else(|| panic!("{command}"));
        let real = self.transcript(shown.lines().filter(|line| line.starts_with("$ ")), false);
        let fenced = |block: &str| format!("```console\n{block}```");
        keep_current(&path, &text.replace(&fenced(shown), &fenced(&real)));
        self.blocks_run.set(self.blocks_run.get() + 1);
    }
}

/// Times, ports and request IDs differ from run to run, so words that have a digit are not compared.
fn keep_current(path: &Path, expected: &str) {
    let shape = |line: &str| -> String {
        let words =
            line.split_whitespace().map(|word| if word.contains(|c: char| c.is_ascii_digit()) { "0" } else { word });
        words.collect::<Vec<_>>().join(" ")
    };
    let present = std::fs::read_to_string(path).unwrap_or_default();
    if present.lines().map(shape).eq(expected.lines().map(shape)) {
        return;
    }
    let difference = present.lines().zip(expected.lines()).find(|(a, b)| shape(a) != shape(b));
    assert!(is_updating(), "{} is out of date, so run docs/update: {difference:#?}", path.display());
    write(path, expected);
}

fn write_values(world: &World) {
    let config = json!({
        "cluster": {"name": "prod", "apiServer": "https://api.prod.internal"}, "tls": {"names": "join.prod.internal"},
        "authorizers": world.config["authorizers"], "rules": world.config["rules"],
    });
    write(world.path("prod/values.yaml"), serde_saphyr::to_string(&json!({"config": config})).unwrap());
}

fn launch(world: &World, number: u8, change: impl FnOnce(&mut Instance)) -> Instance {
    world.launch(|it| {
        (it.id, it.address) = (format!("i-0a1b2c3d4e5f6000{number}"), format!("127.0.1.1{number}"));
        it.dns_name = format!("ip-10-20-1-1{number}.{REGION}.compute.internal");
        change(it);
    })
}

mod chart {
    use super::*;

    #[test]
    #[ignore = "needs a control plane and Helm: use tests/run"]
    fn the_pages_show_what_the_commands_really_print() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let sts = Sts::serve(&mut world);
        let port = free_port();
        let workers = json!({
            "name": "workers", "authorizer": "aws-sts", "nodeName": "instanceId",
            "match": {"account": ACCOUNT, "region": REGION, "instanceProfile": "nodes.prod", "vpc": "vpc-0abc"},
        });
        world.configure(json!({"listen": format!("127.0.0.1:{port}"), "rules": [workers], "authorizers": {"aws": null, "alwaysallow": null}}));
        let helm = format!(
            "helm upgrade --install node-authorizer {} --namespace kube-system --values prod/values.yaml",
            repository().join("charts/node-authorizer").display()
        );
        write_values(&world);
        std::os::unix::fs::symlink(repository().join("docs"), world.path("docs")).unwrap();
        let cluster = world.shared_cluster();
        cluster.remove_manual_rbac();
        cluster.shell_in(&world.path(""), &helm).run().ok();
        cluster.sign_in_as_server();
        cluster.allow_self_renewal("--group system:nodes");
        let register = |instance: &Instance, name: &str| {
            cluster.register(name, &instance.provider_id());
            cluster.renew_lease(name, minutes_ago(0));
        };
        let control_plane = launch(&world, 0, |it| it.profile = it.profile.replace("nodes", "control-plane"));
        let earlier = launch(&world, 4, |_| {});
        [&control_plane, &earlier].iter().for_each(|it| register(it, &it.id));
        cluster.label(&control_plane.id, "node-role.kubernetes.io/control-plane", "");

        let server = world.start_enforcing();
        let replica = format!("{}-{port}", read("/proc/sys/kernel/hostname").trim().to_lowercase());
        let admin = Admin { world: &world, replica: replica.clone(), blocks_run: Cell::new(0) };
        admin.follow("install.md", "adopt --all --dry-run");
        admin.follow("install.md", "adopt --all");
        // The history has whole seconds, and sorts the entries of one second by name.
        std::thread::sleep(std::time::Duration::from_secs(1));

        let join = |instance: &Instance| {
            let request = sts::request(&sts.session_of(instance, "aws:ec2-instance"), REGION, minutes_ago(0), "prod");
            server.join(&request).from(&instance.address).send()
        };
        for (number, image) in [(1, "ami-0abc"), (2, "ami-0abc"), (3, "ami-0bad")] {
            let instance = launch(&world, number, |it| it.image = image.to_owned());
            join(&instance).ok();
            register(&instance, &instance.id);
        }
        let stranger = launch(&world, 9, |it| it.vpc = "vpc-0def".to_owned());
        join(&stranger).problem("403 no-rule-matched");
        admin.wait_for("node-authorizer why", "no-rule-matched");
        admin.wait_for("node-authorizer doctor >/dev/null && node-authorizer status", " running ");
        let shown = ["$ node-authorizer status".to_owned(), format!("$ node-authorizer why {}", stranger.id)];
        let screens = shown.each_ref().map(|line| admin.transcript([line.as_str()].into_iter(), true));
        keep_current(&repository().join("docs/images/status-and-why.svg"), &picture::svg(&screens.join("\n")));
        for command in [&stranger.id, "why", "doctor", "nodes list"] {
            admin.follow("troubleshoot.md", command);
        }

        crate::enforcement::thief::prepare(&cluster);
        crate::enforcement::thief::add_pod(&cluster, "web", "i-0a1b2c3d4e5f60002");
        for command in
            ["in a bucket\"", "exposure i-0a1b2c3d4e5f60002", "--state revoked", "--keep-secret", "--dry-run"]
        {
            admin.follow("revoke.md", command);
        }
        admin.wait_for("node-authorizer nodes history --action config", "sha256:");
        for command in ["adopt-by-rule", "release,retire", "-o csv", "--action config"] {
            admin.follow("audit.md", command);
        }
        admin.shell(block(&read(repository().join("docs/tasks/recover.md")), "nodes export")).run().ok();
        admin.follow("recover.md", "import ledger.json");
        let blocks_run = admin.blocks_run;
        drop(server);

        let page = read(repository().join("docs/tasks/change-rules.md"));
        let deny: Value = serde_saphyr::from_str(blocks(&page, "yaml")[0]).unwrap();
        world.configure(json!({"rules": [deny[0], workers]}));
        write_values(&world);
        let admin = Admin { world: &world, replica, blocks_run };
        admin.follow("change-rules.md", "--strict prod/values.yaml");
        admin.follow("change-rules.md", "diff prod/values.yaml");
        admin.shell(&helm).run().ok();
        let _server = world.start_enforcing();
        admin.wait_for("node-authorizer status", "banned-image denies");
        for command in ["status", "i-0a1b2c3d4e5f60003", "policy-cases.yaml"] {
            admin.follow("change-rules.md", command);
        }
        admin.shell("kubectl --namespace kube-node-lease delete lease i-0a1b2c3d4e5f60001").run().ok();
        admin.follow("troubleshoot.md", "release i-0a1b2c3d4e5f60001");

        write(world.path("rack.csv"), blocks(&read(repository().join("docs/tasks/rack.md")), "csv")[0]);
        admin.follow("rack.md", "4711\"");
        admin.follow("rack.md", "--yes");

        let all: usize = pages().iter().map(|page| blocks(&read(page), "console").len()).sum();
        assert_eq!(admin.blocks_run.get(), all, "a `console` block is not run here");
    }
}
