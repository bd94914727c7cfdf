//! The embedded ledger is never silently taken for an empty one, and one bad record in it blocks only its own name.

use redb::{Database, ReadableTable, TableDefinition};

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

/// Rewrites a record in the file of a server that has stopped.
fn edit_record(world: &World, name: &str, edit: impl FnOnce(Value) -> String) {
    let transaction = Database::open(world.path("ledger.redb")).unwrap().begin_write().unwrap();
    let mut records = transaction.open_table(TableDefinition::<&str, &[u8]>::new("records")).unwrap();
    let record = serde_json::from_slice(records.get(name).unwrap().unwrap().value()).unwrap();
    records.insert(name, edit(record).as_bytes()).unwrap();
    drop(records);
    transaction.commit().unwrap();
}

#[test]
fn a_record_that_cannot_be_decoded_blocks_only_its_own_name() {
    let world = World::standalone();
    let server = world.start();
    for name in ["good", "not-json", "revoked", "wrong-field"] {
        server.join(&named(name)).send().ok();
    }
    world.nodes("revoke revoked").ok();
    drop(server);
    edit_record(&world, "not-json", |_| "{".to_owned());
    for name in ["revoked", "wrong-field"] {
        edit_record(&world, name, |record| with(&record, json!({"spec": {"goneAt": "soon"}})).to_string());
    }
    let check_commands = || {
        let listed = world.nodes("list -o name");
        assert_eq!(listed.stdout.trim(), "good");
        assert_has!(listed.exits(1), "left out: not-json, revoked, wrong-field");
        assert_has!(world.nodes("show wrong-field").exits(1), "spec.goneAt");
        let exported = world.nodes("export");
        write(world.path("export.json"), &exported.stdout);
        assert_has!(exported.exits(1), "left out: not-json, revoked, wrong-field");
    };
    check_commands();

    let server = world.start();
    check_commands();
    server.shows("records_unreadable 3");
    assert_has!(server.daemon.log(), "a record cannot be read");
    for name in ["not-json", "wrong-field"] {
        let audit = server.refuses(server.join(&named(name)), "503 ledger-unavailable");
        assert_has!(audit["cause"], format!("the record {name} cannot be read"));
    }
    assert!(server.is_ready());
    assert!(server.denies("revoked", &world.ca.pem()) && !server.denies("good", &world.ca.pem()));
    for name in ["good", "new"] {
        server.join(&named(name)).send().ok();
    }

    // The manual's way out: the export goes into a new file.
    drop(server);
    std::fs::remove_file(world.path("ledger.redb")).unwrap();
    world.nodes("import export.json").ok();
    let server = world.start();
    server.refuses(server.join(&with(&named("good"), json!({"joinSecret": OTHER_SECRET}))), "403 already-joined");
    server.join(&named("wrong-field")).send().ok();
}
