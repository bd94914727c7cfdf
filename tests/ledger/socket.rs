//! The admin's socket of a standalone server.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use crate::support::process::command;
use crate::support::*;

#[test]
fn a_command_says_when_the_server_is_of_another_version() {
    for reply in ["HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n", r#"{"Err":"unknown"}"#] {
        let world = World::standalone();
        let listener = UnixListener::bind(world.path("ledger.redb.sock")).unwrap();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                let _ = stream.write_all(reply.as_bytes());
            }
        });
        assert_has!(world.nodes("list").exits(1), "use the program of the server's own version");
    }
}

#[test]
fn a_request_may_have_up_to_8_mib() {
    let world = World::standalone();
    let _server = world.start();
    for (size, status) in [(7 << 20, "200"), (9 << 20, "413")] {
        write(world.path("body.json"), format!("{}\"a\"", " ".repeat(size)));
        let mut curl = command("curl");
        curl.current_dir(world.path(""))
            .words("--silent --unix-socket ledger.redb.sock --json @body.json -o /dev/null");
        assert_eq!(curl.words("--write-out %{http_code} http://localhost/v1/records/get").run().stdout, status);
    }
}

#[test]
fn a_list_has_every_record_however_many_calls_it_takes() {
    let world = World::standalone();
    let names: Vec<String> = (0..401).map(|number| format!("node-{number:03}")).collect();
    let record = |name: &String| {
        let spec = json!({"machine": format!("alwaysallow:{name}")});
        json!({"apiVersion": "nodeauthorizer.dev/v1", "kind": "NodeJoin", "metadata": {"name": name}, "spec": spec})
    };
    write(world.path("export.json"), json!({"items": names.iter().map(record).collect::<Value>()}).to_string());
    world.nodes("import export.json").ok();
    let _server = world.start();
    assert_eq!(world.nodes("list -o name").ok().lines().collect::<Vec<_>>(), names);
}
