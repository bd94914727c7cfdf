//! What `/metrics` says, and that whatever reads it names metrics that exist.

use std::collections::BTreeSet;

use crate::support::*;

fn names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("node_authorizer_"))
        .collect()
}

#[test]
fn counts_steps_cloud_calls_and_expiry_under_the_names_that_are_used() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    world.ec2.state().failure = Some(ec2::error(503, "RequestLimitExceeded", ""));
    server.join_as(&instance).send().problem("503 cloud-unavailable");
    assert_has!(server.metrics(), "cloud_calls_total{api=\"ec2\",result=\"throttled\"} 2\n");
    server.join_with(&instance, json!({"authorizer": "made-up"})).send().problem("400 malformed-request");
    write(world.path("aws/rsa2048/us-east-1.pem"), &aws::OTHER_KEY.certificate);
    let metrics = eventually("a reload", || Some(server.metrics()).filter(|text| text.contains("reloads_total")));
    let expiry = pki::validity(&world.ca.pem())[1].as_second();
    for line in [
        r#"cloud_calls_total{api="ec2",result="ok"} 1"#,
        r#"step_seconds_count{step="cloud"} 2"#,
        r#"step_seconds_count{step="claim"} 1"#,
        r#"step_seconds_count{step="whole"} 3"#,
        &format!(r#"certificate_expiry_timestamp_seconds{{certificate="signer"}} {expiry}"#),
        "ledger_ready 1",
    ] {
        assert_has!(metrics, format!("node_authorizer_{line}\n"));
    }
    assert!(!metrics.contains("made-up"));

    let samples: String = metrics.lines().filter(|line| !line.starts_with('#')).flat_map(|line| [line, "\n"]).collect();
    for file in ["alerts.yaml", "dashboard.json"] {
        let used = read(format!("{}/charts/node-authorizer/files/{file}", env!("CARGO_MANIFEST_DIR")));
        assert!(names(&used).len() > 5);
        assert_eq!(names(&used).difference(&names(&samples)).collect::<Vec<_>>(), [] as [&&str; 0], "{file}");
    }
    for family in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert_has!(include_str!("../../docs/reference/monitoring.md"), family);
    }
}
