//! The benchmarks of this server with other kinds of caller: lone, slow and hostile ones.

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use crate::Lab;
use crate::measure::{self, Row};
use crate::ours::{p256, start, storm, storm_of};
use crate::support::aws::OTHER_KEY;
use crate::support::double::RUNTIME;
use crate::support::fleet::Member;
use crate::support::storm::Target;
use crate::support::*;

/// 2,000 clients that each pause for up to three seconds between the handshake and the request.
pub fn slow(lab: &Lab, balancer: Option<&str>) -> Row {
    let mut changes = p256(lab).1;
    if let Some(address) = balancer {
        changes["rules"] = json!([with(&lab.world.config["rules"][0], json!({"sourceAddress": address}))]);
    }
    let server = start(lab, changes);
    let target = Target::new(&server.url, &lab.world.ca);
    let join = async |it: &Member, _| {
        let mut connection = target.connect(balancer.unwrap_or(&it.instance.address)).await?;
        let last_byte: u64 = it.instance.address.rsplit('.').next().unwrap().parse().unwrap();
        tokio::time::sleep(Duration::from_millis(12 * last_byte)).await;
        connection.post("/v1/join", "", &it.request).await
    };
    let name = format!("node-authorizer, slow clients{}", balancer.map_or("", |_| " behind one balancer"));
    Row { is_detail: true, ..storm_of(lab, &server, &name, &lab.fleet[..2000], join) }
}

pub fn lone_joins(lab: &Lab) -> Vec<Row> {
    let server = start(lab, p256(lab).1);
    let target = Target::new(&server.url, &lab.world.ca);
    let join = |it: &Member| {
        std::thread::sleep(Duration::from_millis(250));
        let start = Instant::now();
        RUNTIME.block_on(target.join(&it.instance.address, &it.request)).unwrap();
        start.elapsed()
    };
    let times: Vec<_> = lab.fleet[..40].iter().map(join).collect();
    let [median, longest] = [50, 100].map(|percent| measure::percentile(times.clone(), percent) - 100.0);
    let notes = vec![format!("{median:.1} ms more than EC2's 100 at the median, and {longest:.1} at most")];
    vec![Row {
        name: "node-authorizer, lone joins".into(),
        nodes: 40,
        joined: 40,
        notes,
        is_detail: true,
        ..Row::default()
    }]
}

/// Joins 500 nodes during a flood from ten addresses. Each keeps open 800 silent connections, 100 that have sent 60 KiB
/// of a body, and 10 that send forged proofs. That fills the queue.
pub fn under_a_flood(lab: &Lab) -> Row {
    let server = start(lab, p256(lab).1);
    let target = Target::new(&server.url, &lab.world.ca);
    let member = &lab.fleet[0];
    let forged = with(&member.request, json!({"proof": OTHER_KEY.sign(&member.instance.document())}));
    let hog = |index: usize| {
        let target = target.clone();
        let forged = forged.clone();
        let source = format!("127.66.0.{}", 1 + index % 10);
        let once = async move || -> std::io::Result<usize> {
            match index {
                ..8000 => target.tcp(&source).await?.read(&mut [0]).await,
                8000..9000 => {
                    let mut stream = target.tls(&source).await?;
                    let start = "POST /v1/join HTTP/1.1\r\nContent-Length: 65000\r\n\r\n";
                    stream.write_all(&[start.as_bytes(), &[b' '; 60 << 10]].concat()).await?;
                    stream.read(&mut [0]).await
                }
                _ => Ok(usize::from(target.join(&source, &forged).await.is_ok())),
            }
        };
        AbortOnDropHandle::new(RUNTIME.spawn(async move {
            loop {
                let _ = once.clone()().await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }))
    };
    let _hogs: Vec<_> = (0..9100).map(hog).collect();
    std::thread::sleep(Duration::from_secs(6));
    Row { is_detail: true, cpu_ms: None, ..storm(lab, &server, "node-authorizer, under a flood", &lab.fleet[..500]) }
}
