//! Machines that proved what they are, each with its record and its files. A fixture is named after its node.
//!
//! No key was saved. So a test makes a new key or TPM, and puts its hash wherever the fixtures have the old one's.

use std::process::Command;

use super::*;
use crate::support::aws::Imds;
use crate::support::process::{NODE_JOIN, command};

#[test]
fn an_instance_keeps_its_name_and_notices_that_its_disk_was_cloned() {
    for fixture in saved_as("machines/node-join.internal.json") {
        let mut world = World::standalone();
        world.rule(0, json!({"sourceAddress": "127.0.0.0/8", "joinWindow": "unlimited"}));
        node_files::restore(&world, &fixture);
        let record = saved_record(&fixture, stem(&fixture));
        let instances = [ledger::launch_owner(&world, &record).unwrap(), world.launch(|_| {})];
        let [own, other] = instances.map(|instance| Imds::start("127.0.0.1", &instance));
        import(&world, &record);
        let server = world.start();
        let on = |imds: &Imds, root: &str| {
            let mut join = server.node_join(root, "--authorizer aws");
            join.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url);
            join
        };
        check_owner(&server, stem(&fixture), |root| on(&own, root));
        assert_has!(on(&other, stem(&fixture)).run().exits(0), "this disk has the credentials of");
    }
}

#[test]
fn an_approved_machine_keeps_its_name_with_no_new_approval() {
    for fixture in saved_as("machines/approved.json") {
        let mut world = World::standalone();
        world.only("approval", json!({}), json!({})).rule(0, json!({"sourceAddress": "127.0.0.1"}));
        let root = node_files::restore(&world, &fixture);
        import_as(&world, &fixture, stem(&fixture), &fingerprint(&root));
        let key = "var/lib/node-authorizer/machine.key";
        write(world.path(EMPTY_DISK).join(key), read(root.join(key)));
        let server = world.start();
        check_owner(&server, stem(&fixture), |root| server.node_join(root, "--authorizer approval"));
    }
}

/// The root of a machine that has lost its files.
const EMPTY_DISK: &str = "empty";

/// The fingerprint of the key under this root, which is made if there is none.
pub fn fingerprint(root: &Path) -> String {
    command(NODE_JOIN).words("fingerprint --authorizer approval --root").arg(root).run().ok().trim().to_owned()
}

/// Asserts that the files are taken for this machine's own, and that only their join secret gets the name.
fn check_owner(server: &Server, name: &str, node_join: impl Fn(&str) -> Command) {
    assert_has!(node_join(name).run().exits(0), "already holds a certificate");
    assert_has!(node_join(name).arg("--force").run().exits(0), format!("joined as {name}"));
    assert_has!(node_join(EMPTY_DISK).run().exits(3), "already-joined");
    assert_has!(server.world.admin(&format!("explain {name} --config admin.yaml")).ok(), "outcome: allow");
}

fn saved_record(fixture: &Path, name: &str) -> Value {
    let records = ledger::saved_items(&fixture.ancestors().nth(2).unwrap().join("nodejoins.json"));
    records.into_iter().find(|record| record["metadata"]["name"] == name).unwrap()
}

fn import(world: &World, record: &Value) {
    write(world.path("saved.json"), json!({"apiVersion": "v1", "kind": "List", "items": [record]}).to_string());
    world.nodes("import saved.json").ok();
}

/// Imports a node's record for the machine with this ID. Any files that were restored for the node get that ID too.
fn import_as(world: &World, fixture: &Path, name: &str, id: &str) {
    let saved = saved_record(fixture, name);
    let (_, old_id) = text(&saved["spec"]["machine"]).split_once(':').unwrap();
    let mut record: Value = serde_json::from_str(&saved.to_string().replace(old_id, id)).unwrap();
    let root = world.path(name);
    if root.exists() {
        let origin = root.join(node_files::ORIGIN);
        write(&origin, read(&origin).replace(old_id, id));
        // The machine is the salt of the secret's hash.
        let secret = read(root.join(node_files::JOIN_SECRET));
        let hash_in = |record: &Value| {
            let salted = format!("{}\n{}", text(&record["spec"]["machine"]), secret.trim());
            format!("sha256:{}", &pki::openssl("sha256 -r", &salted)[..64])
        };
        assert_eq!(saved["spec"]["secretHash"], hash_in(&saved));
        record["spec"]["secretHash"] = hash_in(&record).into();
    }
    import(world, &record);
}

mod swtpm {
    use super::*;
    use crate::support::swtpm::Swtpm;

    #[test]
    #[ignore = "needs swtpm: use tests/run"]
    fn a_tpm_keeps_its_name_or_its_approval_and_notices_that_its_disk_was_cloned() {
        for fixture in saved_as("machines/tpm-listed.json") {
            let [listed, approved] = [(); 2].map(|()| Swtpm::blank());
            let hash = listed.hash("");
            let mut world = World::standalone();
            world.configure(json!({
                "authorizers": {"tpm": {"names": {&hash: "tpm-listed"}}},
                "rules": [
                    {"name": "listed-tpms", "authorizer": "tpm", "match": {"endorsementKey": hash}},
                    {"name": "other-tpms", "authorizer": "tpm", "sourceAddress": "127.0.0.1"},
                ],
            }));
            node_files::restore(&world, &fixture);
            import_as(&world, &fixture, "tpm-listed", &hash);
            import_as(&world, &fixture, "tpm-approved", &approved.hash(""));
            let server = world.start();
            check_owner(&server, "tpm-listed", |root| server.node_join(root, &listed.flag()));

            // Only origin.json says which TPM the files are for. Had this TPM lost its approval, it would wait for one.
            let on_clone = server.node_join("tpm-listed", &approved.flag()).run().exits(0);
            assert_has!(on_clone, format!("this disk has the credentials of {hash}"));
            assert_has!(on_clone, "already-joined");
        }
    }
}
