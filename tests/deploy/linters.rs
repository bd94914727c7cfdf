//! The files that other programs read, checked by those programs.

use crate::support::process::{NODE_JOIN, command};
use crate::support::*;

fn run(line: &str) -> String {
    command("sh").current_dir(env!("CARGO_MANIFEST_DIR")).args(["-ec", line]).run().ok()
}

#[test]
#[ignore = "needs promtool: use tests/run"]
fn each_alert_fires_when_it_should_and_not_before() {
    let rules = include_str!("../../charts/node-authorizer/files/alerts.yaml");
    let tests = include_str!("alerts.yaml");
    for name in rules.lines().filter_map(|line| line.split_once("- alert: ")) {
        assert_has!(tests, name.1);
    }
    assert_has!(run("promtool test rules tests/deploy/alerts.yaml"), "SUCCESS");
}

#[test]
#[ignore = "needs promtool: use tests/run"]
fn the_dashboards_queries_parse() {
    let dashboard: Value =
        serde_json::from_str(include_str!("../../charts/node-authorizer/files/dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules =
        targets.map(|target| json!({"record": "r", "expr": text(&target["expr"]).replace("$__rate_interval", "5m")}));
    let file = tempfile::NamedTempFile::new().unwrap();
    write(&file, json!({"groups": [{"name": "all", "rules": rules.collect::<Vec<_>>()}]}).to_string());
    assert_has!(run(&format!("promtool check rules --lint none {}", file.path().display())), "SUCCESS");
}

#[test]
#[ignore = "needs actionlint: use tests/run"]
fn every_workflow_passes_actionlint() {
    assert_eq!(run("actionlint .github/workflows/*.yaml"), "");
}

#[test]
#[ignore = "needs shellcheck: use tests/run"]
fn every_script_passes_shellcheck() {
    assert_eq!(run("shellcheck .ci/* benches/run docs/update fuzz/run tests/run tests/boot tests/support/*.sh"), "");
}

#[test]
#[ignore = "needs systemd-analyze: use tests/run"]
fn the_units_pass_systemd_analyze() {
    let folder = tempfile::tempdir().unwrap();
    // The programs must exist, so the units are pointed at one that does.
    let script = format!(
        "cp -r deploy/systemd/. deploy/kops/. {0}; cd {0}
         printf '[Service]\\nExecStart=/usr/bin/kubelet\\n' >kubelet.service
         sed -i -E 's#/usr/(local/bin/node-join|bin/kubelet)#{NODE_JOIN}#' *.service */*.conf
         systemd-analyze verify --man=no ./*.service ./*.timer 2>&1",
        folder.path().display()
    );
    assert_eq!(run(&script), "");
}

#[test]
#[ignore = "needs musl-gcc: use tests/run"]
fn the_static_programs_c_file_links_against_musl_as_well() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().display();
    // For a musl target, rustc compiles it with the host's compiler and headers.
    run(&format!(
        "cc -c -o {out}/lookup.o .cargo/host-lookup.c
         echo 'int main(void) {{ return 0; }}' | musl-gcc -static -o {out}/program {out}/lookup.o -x c -
         {out}/program"
    ));
}

#[test]
fn a_release_takes_only_the_tag_of_its_version() {
    let check = |tag: &str| command(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/release")).args(["check", tag]).run();
    check(concat!("v", env!("CARGO_PKG_VERSION"))).ok();
    assert_has!(check("v0.0.1").exits(1), "The tag is v0.0.1");
}
