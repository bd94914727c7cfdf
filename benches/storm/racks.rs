//! Enrolled machines that boot at once, the enrolment of a large file, and a query of a long history.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::Lab;
use crate::measure::{self, Row};
use crate::memory::command;
use crate::ours::{grant_rights, p256};
use crate::support::aws::Instance;
use crate::support::fleet::Member;
use crate::support::storm::{AttemptError, Target};
use crate::support::*;
use crate::tpm::Tpm;

const MACHINES: usize = 2000;

/// The same storm by `aws`, `approval` and `tpm`, each against three replicas.
pub fn storms(lab: &Lab) -> Vec<Row> {
    write(lab.world.path("challenge.key"), SECRET.repeat(2));
    let rule = |name: &str| json!({"name": name, "authorizer": name, "sourceAddress": "127.0.0.0/8"});
    let changes = json!({
        "authorizers": {"approval": {}, "tpm": {"challengeKeyFile": "challenge.key"}},
        "rules": [lab.world.config["rules"][0], rule("approval"), rule("tpm")],
    });
    grant_rights(lab, &lab.world.config);
    let config = with(&with(&lab.world.config, p256(lab).1), changes);
    let fleet = &lab.fleet[..MACHINES];
    let plain = async |target: &Target, it: &Member| target.join(&it.instance.address, &it.request).await;
    let aws = storm(lab, &config, "aws", None, fleet, plain);

    let (members, file) = rack::launch(MACHINES);
    let approval = storm(lab, &config, "approval", Some(file), &members, plain);

    let tpms: HashMap<&str, Tpm> = fleet.iter().map(|it| (it.instance.id.as_str(), Tpm::new())).collect();
    let file = rack::file(tpms.iter().map(|(name, tpm)| (*name, tpm.hash.as_str())));
    let tpm = storm(lab, &config, "tpm", Some(file), fleet, async |target, it| {
        tpms[it.instance.id.as_str()].join(target, &it.instance.address).await
    });
    vec![aws, approval, tpm]
}

fn storm(
    lab: &Lab,
    config: &Value,
    authorizer: &str,
    file: Option<String>,
    fleet: &[Member],
    join: impl AsyncFn(&Target, &Member) -> Result<Value, AttemptError>,
) -> Row {
    lab.clear_ledger();
    if let Some(file) = file {
        write(lab.world.path("rack.csv"), file);
        // A replica of its own puts the enrolment in the history, so that the storm does not share the cores with its Events.
        let earlier = lab.world.start_from(&config.to_string());
        lab.world.admin("nodes enroll rack.csv").ok();
        until("the audit lines", || earlier.daemon.log().matches("\"enroll\"").count() >= fleet.len());
    }
    let servers = at_once(0..3, |_| lab.world.start_from(&config.to_string()));
    until("the replicas", || servers.iter().all(Server::is_ready));
    measure::until_idle();
    let targets: Vec<_> = servers.iter().map(|it| Target::new(&it.url, &lab.world.ca)).collect();
    let name = format!("Three replicas, {authorizer}");
    let mut row = measure::storm(&name, fleet, usize::MAX, Some(&servers[0].daemon), async |it, tries| {
        let own: usize = it.instance.address.rsplit('.').next().unwrap().parse().unwrap();
        join(&targets[(own + tries) % 3], it).await
    });
    let left = lab.world.admin("nodes list --state approved -o name").ok().lines().count();
    row.notes.push(format!("{left} approvals left"));
    Row { is_detail: true, ..row }
}

pub fn enrolment(lab: &Lab) -> Vec<Row> {
    let enroll = |rows: usize| {
        lab.clear_ledger();
        write(lab.world.path("rack.csv"), rack::launch(rows).1);
        command(lab, "nodes enroll rack.csv", rows)
    };
    let rows = vec![enroll(2500), enroll(10_000), command(lab, "nodes enroll rack.csv --reason again", 10_000)];
    lab.clear_ledger();
    rows
}

/// The history of a fleet that replaces 1,000 machines a day, for 90 days.
pub fn history(lab: &Lab) -> Vec<Row> {
    lab.clear_ledger();
    let segment = |day: i64| {
        let join = |number: i64| {
            let Instance { dns_name, address, .. } = Instance::new();
            let id = hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, dns_name.as_bytes()));
            let entry = json!({
                "at": minutes_ago((day * 1000 + number) * 1440 / 1000), "action": "join", "node": dns_name, "rule": "workers",
                "machine": format!("aws:{}:{}:i-{id:.17}", aws::ACCOUNT, aws::REGION), "detail": format!("from {address}"),
            });
            format!("{entry}\n")
        };
        let text: String = (0..1000).map(join).collect();
        json!({"entries": BASE64_STANDARD.encode(zstd::bulk::compress(text.as_bytes(), 3).unwrap())})
    };
    let export = json!({"items": [], "history": {"segments": (0..90).map(segment).collect::<Vec<_>>()}});
    write(lab.world.path("export.json"), export.to_string());
    lab.world.admin("nodes import export.json").ok();
    let stored = lab.world.cluster().call("/apis/nodeauthorizer.dev/v1/nodehistories").send().body.len();
    let lines = ["nodes history --since 90d -o csv", "nodes history", "nodes history one-node"];
    let mut rows = Vec::from(lines.map(|line| command(lab, line, 90_000)));
    rows[0].notes.push(format!("{:.1} MiB stored", stored as f64 / f64::from(1 << 20)));
    lab.clear_ledger();
    rows
}
