//! The files that a release's `node-join` left on a node. Each fixture is named `LAYOUT.CREDENTIAL.json`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;
use crate::support::pki::{CLIENT, Pair, spec};
use crate::support::process::{NODE_JOIN, command};

pub const JOIN_SECRET: &str = "var/lib/node-authorizer/join-secret";
pub const ORIGIN: &str = "var/lib/node-authorizer/origin.json";

#[test]
fn node_join_accepts_the_files_with_no_call_and_changes_none() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    for fixture in fixtures() {
        let world = World::standalone();
        let name = stem(&fixture);
        let root = restore(&world, &fixture);
        if name.ends_with(".token") {
            bootstrap_kubelet(&world, name);
        }
        let before = snapshot(&root);
        let mut node_join = command(NODE_JOIN);
        node_join.args(["--server", &url, "--ca-file"]).arg(root.join("var/lib/node-authorizer/ca.crt"));
        node_join.arg("--root").arg(&root).words(&flags(name)).words("--timeout 2s").run().exits(0);
        assert!(listener.accept().is_err(), "node-join made a call, with {}", fixture.display());
        // It may add a note of which machine the files are for.
        let after = with(&snapshot(&root), json!({ ORIGIN: before[ORIGIN] }));
        assert!(before == after, "node-join changed the files of {}", fixture.display());
    }
}

#[test]
fn node_join_still_trusts_the_ca_that_it_learnt() {
    let world = World::standalone();
    let server = world.start();
    for fixture in fixtures() {
        let root = restore(&world, &fixture);
        let state = root.join("var/lib/node-authorizer");
        // The node was given the released CA. This server's CA stands in for one that it learnt in a rotation.
        let learnt = read(state.join("server-ca.crt")).replace(&read(state.join("ca.crt")), &world.ca.pem());
        write(state.join("server-ca.crt"), learnt);
        let mut check = command(NODE_JOIN);
        check.args(["check", "--server", &server.url, "--ca-file"]).arg(state.join("ca.crt"));
        check.arg("--root").arg(&root).run().exits(0);
        fs::remove_dir_all(root).unwrap();
    }
}

/// The flags with which the node of a name such as `kubeadm.token` joins.
pub fn flags(name: &str) -> String {
    let (layout, credential) = name.split_once('.').unwrap();
    format!("--authorizer alwaysallow --node-name {name} --layout {layout} --credential {credential}")
}

/// Every file and link under `root`, by its path. This is JSON because git does not keep a file's mode.
pub fn snapshot(root: &Path) -> Value {
    let mut files = json!({});
    for path in command("find").current_dir(root).words(". ! -type d").run().ok().lines() {
        let path = path.trim_start_matches("./");
        let file = root.join(path);
        files[path] = match fs::read_link(&file) {
            Ok(target) => json!({"link": target}),
            Err(_) => {
                let mode = file.metadata().unwrap().permissions().mode() & 0o777;
                json!({"mode": format!("{mode:o}"), "text": read(&file)})
            }
        };
    }
    files
}

fn fixtures() -> Vec<PathBuf> {
    releases().iter().flat_map(|release| entries(&release.join("nodes"))).collect()
}

/// Writes a fixture's files, with new pairs for its placeholders, and returns their root.
pub fn restore(world: &World, fixture: &Path) -> PathBuf {
    let root = world.path(stem(fixture));
    for (path, file) in read_json(fixture).as_object().unwrap() {
        let path = root.join(path);
        if let Some(target) = file["link"].as_str() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            symlink(target, path).unwrap();
            continue;
        }
        let mut contents = text(&file["text"]).to_owned();
        if contents.contains("<private key>") {
            let pair = node_pair(world, stem(fixture));
            contents = contents.replace("<certificate>\n", &pair.pem()).replace("<private key>\n", &read(&pair.key));
        }
        write(&path, contents);
        let mode = u32::from_str_radix(text(&file["mode"]), 8).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }
    root
}

fn node_pair(world: &World, name: &str) -> Pair {
    world.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{name}"), CLIENT))
}

/// Adds what a kubelet writes once it has used its token. Until then, every run of `node-join` asks for a new one.
fn bootstrap_kubelet(world: &World, name: &str) {
    let root = world.path(name);
    let pair = node_pair(world, name);
    let pair_file = root.join("var/lib/kubelet/pki/kubelet-client-current.pem");
    write(&pair_file, pair.pem() + &read(&pair.key));
    let kubeconfig = json!({
        "clusters": [{"cluster": {"server": "https://api.test"}}],
        "users": [{"user": {"client-certificate": pair_file, "client-key": pair_file}}],
    });
    let path = if name.starts_with("kops.") { "var/lib/kubelet/kubeconfig" } else { "etc/kubernetes/kubelet.conf" };
    write(root.join(path), kubeconfig.to_string());
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn node_join_gets_back_in_with_the_saved_secret_and_writes_the_same_paths() {
        for release in releases() {
            let mut world = ledger::world_with_objects(&release);
            world.rule(1, json!({"servingCertificate": true}));
            let server = world.start();
            for fixture in entries(&release.join("nodes")) {
                let name = stem(&fixture);
                let root = restore(&world, &fixture);
                let secret = read(root.join(JOIN_SECRET));
                server.node_join(name, &flags(name)).arg("--force").run().exits(0);
                assert_eq!(read(root.join(JOIN_SECRET)), secret);

                fs::remove_dir_all(&root).unwrap();
                write(root.join(JOIN_SECRET), secret);
                server.node_join(name, &flags(name)).run().exits(0);
                assert_kept(&fixture, &paths(&read_json(&fixture)), &paths(&snapshot(&root)));
            }
        }
    }

    /// A pair's own file is named after the time of its join, so only the link to it counts.
    fn paths(files: &Value) -> Facts {
        files.as_object().unwrap().keys().filter(|path| !path.ends_with("-join.pem")).cloned().collect()
    }
}
