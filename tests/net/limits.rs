//! Input that is far too large gets a quick refusal, and a log that does not work holds up no join.

use std::process::Stdio;

use crate::support::aws::ACCOUNT;
use crate::support::double::Double;
use crate::support::process::{NODE_AUTHORIZER, command, free_port};
use crate::support::world::named;
use crate::support::*;

#[test]
fn a_config_past_four_mebibytes_is_refused_unread() {
    let world = World::standalone();
    for line in ["config check /dev/zero", "server --config /dev/zero"] {
        assert_has!(world.admin(line).exits(1), "4 MiB at most");
    }
    write(world.path("many.yaml"), format!("{}{}", "---\n".repeat(200_000), with(&world.config, json!({"rulez": 1}))));
    assert_has!(world.admin("config check many.yaml").stdout, "many.yaml:200001:");
}

#[test]
fn loops_that_could_take_too_long_are_refused_at_load() {
    let mut world = World::standalone();
    let nested = |range: &str, depth: usize| {
        (0..depth).fold("true".to_owned(), |inner, at| format!("{range}.all(x{at}, {inner})"))
    };
    let ten = "[0,1,2,3,4,5,6,7,8,9]";
    let by_variable = format!("[[{}0]].all(l, {})", "0,".repeat(500), nested("l", 2));
    let by_split = nested(&format!("'{}'.split('')", "a".repeat(500)), 2);
    for when in
        [nested(ten, 9), nested("machine.tags", 4), nested(&format!("({ten} + {ten})"), 5), by_variable, by_split]
    {
        assert_has!(world.rule(0, json!({"when": when})).admin("config check admin.yaml").stdout, "passes");
    }
    for when in [nested(ten, 3), nested("machine.tags", 3)] {
        world.rule(0, json!({"when": when})).admin("config check admin.yaml").ok();
    }
}

#[test]
fn an_audit_line_lists_the_first_rules_only() {
    let mut world = World::standalone();
    let rule = |at: usize| json!({"name": format!("r{at}"), "authorizer": "aws", "match": {"account": ACCOUNT, "vpc": format!("vpc-{at}")}});
    let server = world.configure(json!({"rules": (0..1000).map(rule).collect::<Vec<_>>()})).start();
    let audit = server.refuses(server.join_as(&server.world.launch(|_| {})), "403 no-rule-matched");
    assert_has!(audit["cause"], "and 980 more rules");
    assert!(audit.to_string().len() < 4096);
}

#[test]
fn a_reply_from_ec2_is_bounded_in_size_and_in_pages() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let reply = |padding: usize| {
        let reservation = ec2::reservation(&instance);
        let spaces = " ".repeat(padding);
        Some((
            200,
            format!(
                "<DescribeInstancesResponse>{spaces}<reservationSet>{reservation}</reservationSet></DescribeInstancesResponse>"
            ),
        ))
    };
    world.ec2.state().failure = reply(25 << 20);
    assert_has!(server.refuses(server.join_as(&instance), "503 cloud-unavailable")["cause"], "up to 24 MiB");
    world.ec2.state().failure = reply(1 << 20);
    server.join_as(&instance).send().ok();

    let mut world = World::standalone();
    let pages = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counted = pages.clone();
    let endless = Double::start("127.0.0.1", move |_, _| {
        let page = counted.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        (200, format!("<DescribeInstancesResponse><nextToken>{page}</nextToken></DescribeInstancesResponse>"))
    });
    world.environment.push(("AWS_ENDPOINT_URL_EC2", endless.url.clone()));
    let server = world.start();
    assert_has!(
        server.refuses(server.join_as(&world.launch(|_| {})), "503 cloud-unavailable")["cause"],
        "pages do not end"
    );
    assert_eq!(pages.load(std::sync::atomic::Ordering::Relaxed), 52);
}

#[test]
fn joins_go_on_while_nobody_reads_the_log_and_the_loss_is_counted() {
    let mut world = World::standalone();
    let [port, metrics] = [(); 2].map(|()| free_port());
    world.configure(json!({"listen": format!("127.0.0.1:{port}"), "metricsListen": format!("127.0.0.1:{metrics}")}));
    let mut start = command(NODE_AUTHORIZER);
    start.words("server --config").arg(world.config_file(&world.config.to_string())).stderr(Stdio::piped());
    let mut server = process::Daemon::adopt(start.spawn().unwrap(), &world.path(""));
    let call = |path: &str| http::Call::get(&format!("https://127.0.0.1:{port}{path}"), &world.ca.cert);
    until("the server", || call("/readyz").send().status == 200);

    // One curl, with a line in the log for each of its requests.
    let many = format!("https://127.0.0.1:{port}/v1/join?[1-1500]");
    let mut curl = command("curl");
    curl.words("--silent --output /dev/null --data-binary @- --cacert").arg(&world.ca.cert).arg(many);
    curl.feed(named("a").to_string()).ok();
    call("/v1/join").json(&named("b")).send().ok();
    let metrics = http::Call::get(&format!("http://127.0.0.1:{metrics}/metrics"), &world.ca.cert).send().body;
    assert_has!(metrics, "log_lines_lost_total ");
    assert!(!metrics.contains("log_lines_lost_total 0\n"));
    server.signal("TERM");
    assert_eq!(server.wait().code(), Some(0));
}

#[test]
fn lines_that_a_full_disk_does_not_take_are_counted() {
    let world = World::standalone();
    let server = world.listening(world.spawn(&world.config_file(&world.config.to_string()), "--log-file /dev/full"));
    server.join(&named("a")).send().ok();
    server.shows(&format!("log_lines_lost_total {}", server.daemon.log().lines().count()));
}
