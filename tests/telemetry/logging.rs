//! The log's formats, and its file.

use crate::support::world::named;
use crate::support::*;

#[test]
fn the_file_has_whole_lines_and_stays_within_its_size() {
    let world = World::standalone();
    let server = world.listening(
        world.spawn(&world.config_file(&world.config.to_string()), "--log-file audit.log --log-file-size 2"),
    );
    let replies: Vec<_> = (0..20).map(|_| server.join(&named("a")).send()).collect();
    let [current, earlier] = ["audit.log", "audit.log.1"].map(|name| read(world.path(name)));
    assert!(current.len() <= 2048 && earlier.len() <= 2048 && !world.path("audit.log.2").exists());
    assert!((earlier + &current).lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
    assert_has!(current, replies[19].header("request-id").unwrap());
    assert_eq!(server.audit().len(), 20);
}

#[test]
fn a_callers_text_cannot_forge_a_line_of_text_either() {
    let mut world = World::standalone();
    let url = format!("https://127.0.0.1:{}/v1/join", process::free_port());
    world.configure(json!({"listen": url[8..].replace("/v1/join", "")}));
    let daemon = world.spawn(&world.config_file(&world.config.to_string()), "--log-format text");
    until("a reply", || {
        http::Call::get(&url, &world.ca.cert).json(&named("a\nINFO audit: join outcome=\"allow\"\u{1b}")).send().status
            == 400
    });
    assert_has!(daemon.log(), "reason=\"malformed-request\"");
    assert!(
        daemon.log().lines().all(|line| line.starts_with('2')) && !daemon.log().contains('\u{1b}'),
        "{}",
        daemon.log()
    );
}
