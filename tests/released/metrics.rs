//! The names, types and labels of the metrics.

use std::net::TcpStream;

use super::*;

/// Scrapes a server after giving every metric a sample. The kops route's metric needs a cluster.
pub fn scrape(world: &mut World) -> String {
    world.configure(json!({"kops": {"authorizer": "alwaysallow"}, "limits": {"readTimeout": "5s"}}));
    let server = world.start();
    let _silent = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})).send().problem("403 already-joined");
    write(world.path("aws/rsa2048/us-east-1.pem"), &aws::OTHER_KEY.certificate);
    for sample in ["node_authorizer_reloads_total{", "node_authorizer_connections_dropped_total{"] {
        until(sample, || server.metrics().contains(sample));
    }
    server.metrics()
}

/// A histogram's bucket bounds are left out, so that they can be tuned.
fn metric_facts(scrape: &str) -> Facts {
    let mut facts: Facts = scrape.lines().filter(|line| line.starts_with("# TYPE ")).map(str::to_owned).collect();
    for sample in scrape.lines().filter(|line| !line.starts_with('#')) {
        let mut parts = sample.rsplit_once(' ').unwrap().0.split(['{', ',', '}']);
        let name = parts.next().unwrap();
        let labels = parts.filter(|label| !label.is_empty() && !label.starts_with("le="));
        facts.extend(labels.map(|label| format!("{name} has {label}")));
        facts.insert(name.to_owned());
    }
    facts
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn keeps_every_name_type_and_label() {
        let current = metric_facts(&scrape(&mut World::in_shared_cluster()));
        for fixture in releases().iter().map(|release| release.join("metrics.txt")) {
            assert_kept(&fixture, &metric_facts(&read(&fixture)), &current);
        }
    }
}
