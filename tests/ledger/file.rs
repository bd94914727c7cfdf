//! The embedded ledger is never silently taken for an empty one.

use crate::support::world::named;
use crate::support::*;

#[test]
fn refuses_a_damaged_file_and_leaves_it_alone() {
    let world = World::standalone();
    world.start().join(&named("a")).send().ok();
    let path = world.path("ledger.redb");
    let whole = std::fs::read(&path).unwrap();
    for damaged in [&[][..], &whole[..100], &whole[..5000], b"not a ledger"] {
        write(&path, damaged);
        assert_has!(world.start_error(json!({})), "cannot open the ledger");
        assert_eq!(std::fs::read(&path).unwrap(), damaged);
    }
}

#[test]
fn refuses_a_file_that_another_server_has_open() {
    let world = World::standalone();
    let server = world.start();
    assert_has!(world.start_error(json!({})), "already open");
    server.join(&named("a")).send().ok();
}

#[test]
fn damage_to_the_last_join_before_a_kill_is_not_taken_for_an_unfinished_write() {
    let world = World::standalone();
    let server = world.start();
    for name in ["first", "the-last-one"] {
        server.join(&named(name)).send().ok();
    }
    drop(server);
    let path = world.path("ledger.redb");
    let mut bytes = std::fs::read(&path).unwrap();
    let marker = b"\"alwaysallow:the-last-one\"";
    let at = bytes.windows(marker.len()).position(|window| window == marker).unwrap();
    bytes[at + 2] ^= 1;
    write(&path, bytes);
    assert_has!(world.start_error(json!({})), "cannot open the ledger");
}
