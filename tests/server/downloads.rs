//! `GET /v1/node-join/{arch}`.

use std::path::PathBuf;

use crate::support::process::{Daemon, NODE_AUTHORIZER, command};
use crate::support::world::named;
use crate::support::*;

/// More than the sockets between the server and a stalled reader can hold.
const SIZE: usize = 48 << 20;

/// A server that runs from a folder of its own, which has these files beside it.
fn start<'a>(world: &'a World, files: &[(&str, &[u8])]) -> Server<'a> {
    let folder = world.path("bin");
    std::fs::create_dir(&folder).unwrap();
    for (name, contents) in files {
        write(folder.join(name), contents);
    }
    // By another process, since a file that this one had open for writing could not be run at once.
    command("cp").args(["--reflink=auto", NODE_AUTHORIZER]).arg(&folder).run().ok();
    let mut server = command(folder.join("node-authorizer"));
    server.envs(world.environment.clone()).words("server --config").arg(world.config_file(&world.config.to_string()));
    world.listening(Daemon::start(&mut server, &folder))
}

fn own_path() -> String {
    format!("/v1/node-join/{}", std::env::consts::ARCH)
}

/// A download from this address that takes almost nothing.
fn stall(server: &Server, source: &str) -> Daemon {
    let output: PathBuf = server.world.path(&unique("stalled"));
    let mut curl = command("sh");
    curl.args(["-c", "mkfifo $0; exec 3<>$0; exec curl --silent --fail --retry 99 --output $0 \"$@\""]).arg(output);
    curl.args(["--interface", source, "--cacert"]).arg(&server.world.ca.cert).arg(format!(
        "{}{}",
        server.url,
        own_path()
    ));
    Daemon::start(&mut curl, &server.world.path(""))
}

fn head(server: &Server, source: &str) -> u16 {
    server.call(&own_path()).args(["--head"]).from(source).send().status
}

#[test]
fn serves_each_client_whole_under_both_names_of_its_architecture() {
    let world = World::standalone();
    let program: Vec<u8> = (0..3_000_001_u32).map(|index| (index % 251).to_le_bytes()[0]).collect();
    let server = start(&world, &[("node-join", b"own"), ("node-join-linux-s390x", &program)]);
    let own_name = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    for path in [own_path(), format!("/v1/node-join/{own_name}")] {
        assert_eq!(server.call(&path).send().body, "own");
    }
    let mut curl = command("curl");
    curl.args(["--fail", "--output"]).arg(world.path("got")).arg("--cacert").arg(&world.ca.cert);
    curl.arg(format!("{}/v1/node-join/s390x", server.url)).run().ok();
    assert!(std::fs::read(world.path("got")).unwrap() == program);
    until("the count", || server.metrics().contains("downloads_total{result=\"ok\"} 3\n"));
}

#[test]
fn compresses_for_a_caller_that_asks_and_follows_a_change_of_the_file() {
    let world = World::standalone();
    let server = start(&world, &[("node-join", b"")]);
    for program in ["first ".repeat(50_000), "second ".repeat(50_000)] {
        write(world.path("bin/node-join"), &program);
        let mut curl = command("curl");
        curl.words("--fail --compressed --write-out %{size_download} --output got --cacert").arg(&world.ca.cert);
        let sent = curl.arg(server.url.clone() + &own_path()).current_dir(world.path("")).run().ok();
        assert!(sent.parse::<usize>().unwrap() < 5000);
        assert!(read(world.path("got")) == program);
        assert!(server.call(&own_path()).header("Accept-Encoding: gzip;q=0").send().body == program);
    }
}

#[test]
fn a_download_leaves_the_only_slot_to_joins() {
    let mut world = World::standalone();
    world.configure(json!({"limits": {"maxConnections": 1, "readTimeout": "10m"}}));
    let server = start(&world, &[("node-join", &vec![0; SIZE])]);
    let _download = stall(&server, "127.0.0.2");
    until("the download to begin", || head(&server, "127.0.0.3") == 429);
    server.join(&named("a")).from("127.0.0.3").send().ok();
    assert_eq!(head(&server, "127.0.0.3"), 429);
}

#[test]
fn says_which_architectures_it_has_and_serves_no_other_file() {
    let world = World::standalone();
    let server = start(&world, &[("node-join-linux-s390x", b"a"), ("node-join-linux-secret", b"b")]);
    let detail = server.call("/v1/node-join/riscv64").send().problem("404 not-found")["detail"].take();
    assert_has!(detail, "no node-join for riscv64; it has s390x");
    for name in ["secret", "..%2Fledger.redb", "node-authorizer"] {
        let reply = server.call(&format!("/v1/node-join/{name}")).send();
        assert!(!reply.problem("404 not-found").to_string().contains(name));
    }
    assert_has!(server.metrics(), "downloads_total{result=\"missing\"} 1\n");
}

#[test]
fn stalled_downloads_keep_out_neither_joins_nor_the_webhook_nor_another_address() {
    let mut world = World::standalone();
    // Two downloads at once, and one for each address.
    world.configure(
        json!({"limits": {"maxConnections": 4, "readTimeout": "10m"}, "webhook": {"allowFrom": "127.0.0.1/32"}}),
    );
    let server = start(&world, &[("node-join", &vec![0; SIZE])]);
    let _first = stall(&server, "127.0.0.2");
    until("the address to be refused", || head(&server, "127.0.0.2") == 429);
    until("another address to be served", || head(&server, "127.0.0.3") == 200);

    let second = stall(&server, "127.0.0.3");
    until("every address to be refused", || head(&server, "127.0.0.4") == 429);
    server.call(&own_path()).from("127.0.0.4").send().problem("429 rate-limited");
    let certificate = server.join(&named("a")).from("127.0.0.2").send().ok()["clientCertificate"].take();
    assert!(!server.denies("a", text(&certificate)));

    drop(second);
    until("the slot to be free", || head(&server, "127.0.0.4") == 200);
}

#[test]
fn a_reader_that_takes_nothing_loses_its_slot_once_another_wants_it() {
    let mut world = World::standalone();
    world.configure(json!({"limits": {"maxConnections": 2, "readTimeout": "2s"}}));
    let server = start(&world, &[("node-join", &vec![0; SIZE])]);
    let mut stalled = stall(&server, "127.0.0.2");
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert!(!server.metrics().contains("downloads_total{result=\"abandoned\"} 1"));
    until("the slot to be taken", || head(&server, "127.0.0.3") == 429);
    until("the slot to be free", || head(&server, "127.0.0.3") == 200);
    assert!(!stalled.has_exited());
}

#[test]
fn a_steady_reader_finishes_while_every_slot_is_taken() {
    let mut world = World::standalone();
    // Any other request would be cut after three seconds, and this one takes six.
    world.configure(json!({"limits": {"maxConnections": 8, "readTimeout": "1s", "joinTimeout": "1s"}}));
    let server = start(&world, &[("node-join", &vec![0; SIZE])]);
    let mut curl = command("curl");
    curl.words("--fail --silent --show-error --interface 127.0.0.2 --limit-rate 8M --output got --cacert")
        .arg(&world.ca.cert);
    let mut download =
        Daemon::start(curl.arg(server.url.clone() + &own_path()).current_dir(world.path("")), &world.path(""));
    until("the download to begin", || world.path("got").exists());
    let target = storm::Target::new(&server.url, &world.ca);
    let silent = (10..80).map(|host| double::RUNTIME.block_on(target.tcp(&format!("127.0.0.{host}"))).unwrap());
    let mut silent: Vec<_> = silent.collect();
    // Each begins a handshake, and so takes a slot.
    silent.iter_mut().for_each(|it| {
        double::RUNTIME.block_on(tokio::io::AsyncWriteExt::write_all(it, b"\x16\x03\x01\x02\0\x01")).unwrap()
    });
    assert!(download.wait().success(), "{}", download.log());
    assert_eq!(world.path("got").metadata().unwrap().len(), SIZE as u64);
}
