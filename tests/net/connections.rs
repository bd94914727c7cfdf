//! Limits on connections, and stopping without dropping a request.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::process::{Daemon, command};
use crate::support::world::named;
use crate::support::*;

/// For a `readTimeout` of one second. It is less than the default timeout, so only the setting can meet it.
const HANG_UP_LIMIT: std::time::Duration = std::time::Duration::from_secs(5);

/// Sends the start of a request over TLS and no more, and returns what came back once the server had hung up.
fn stall(server: &Server, start: &str) -> String {
    let connect = format!("s_client -quiet -connect 127.0.0.1:{}", server.port);
    let mut client = Daemon::start(command("openssl").words(&connect), &server.world.path(""));
    client.child.stdin.as_mut().unwrap().write_all(start.as_bytes()).unwrap();
    client.wait();
    client.log()
}

#[test]
fn hangs_up_on_a_stalled_handshake_head_or_body() {
    let mut world = World::standalone();
    let server = world.configure(json!({"limits": {"readTimeout": "1s"}})).start();
    let mut silent = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    silent.set_read_timeout(Some(HANG_UP_LIMIT)).unwrap();
    let [_, body] =
        at_once(["POST /v1/join HTTP/1.1\r\n", "POST /v1/join HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"], |start| {
            let started = std::time::Instant::now();
            let output = stall(&server, start);
            assert!(started.elapsed() < HANG_UP_LIMIT);
            output
        })
        .try_into()
        .unwrap();
    assert_has!(body, "request-timeout");
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
}

#[test]
fn refuses_headers_that_are_too_long_or_too_many() {
    let world = World::standalone();
    let server = world.start();
    assert_eq!(server.join(&named("a")).header(&format!("X-Long: {}", "x".repeat(40_000))).send().status, 431);
    assert_eq!((0..70).fold(server.join(&named("a")), |call, n| call.header(&format!("X-{n}: x"))).send().status, 431);
    assert_eq!(server.audit(), [] as [Value; 0]);
}

#[test]
fn finishes_a_join_that_has_begun_and_then_exits() {
    let mut world = World::standalone();
    world.configure(json!({"limits": {"readTimeout": "1s"}}));
    let mut server = world.start();
    let instance = world.launch(|_| {});
    world.ec2.state().is_held = true;
    let call = server.join_as(&instance);
    let reply = std::thread::spawn(|| call.send());
    until("the join to reach EC2", || !world.ec2.state().calls.is_empty());
    server.daemon.signal("TERM");
    until("the port to close", || TcpStream::connect(("127.0.0.1", server.port)).is_err());
    // By the SDK's second attempt, the join has outlasted the time that a client has to send its request.
    until("the second attempt", || world.ec2.state().calls.len() > 1);
    world.ec2.state().is_held = false;
    assert_eq!(reply.join().unwrap().ok()["nodeName"], instance.dns_name);
    assert_eq!(server.daemon.wait().code(), Some(0));
}

#[test]
fn a_caller_that_hangs_up_still_leaves_an_audit_line() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    world.ec2.state().is_held = true;
    assert_eq!(server.join_as(&instance).args(["--max-time", "2"]).send().status, 0);
    world.ec2.state().is_held = false;
    let line = eventually("the audit line", || server.audit().pop());
    assert_eq!((text(&line["outcome"]), text(&line["machine"])), ("allow", instance.machine().as_str()));
}
