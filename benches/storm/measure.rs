//! Runs one storm, and reads what it cost from `/proc`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::support::cluster::Cluster;
use crate::support::fleet::Member;
use crate::support::process::Daemon;
use crate::support::storm::{AttemptError, Storm, Target};
use crate::support::*;

const WEBHOOK_PAUSE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Row {
    pub name: String,
    pub nodes: usize,
    pub joined: usize,
    pub seconds: f64,
    pub retries: usize,
    /// The server's processor time for each node.
    pub cpu_ms: Option<f64>,
    pub peak_mib: Option<f64>,
    pub notes: Vec<String>,
    /// Whether the row is left out of the chart.
    pub is_detail: bool,
}

impl Row {
    pub fn rate(&self) -> f64 {
        self.joined as f64 / self.seconds
    }
}

pub fn storm(
    name: &str,
    fleet: &[Member],
    at_once: usize,
    server: Option<&Daemon>,
    attempt: impl AsyncFn(&Member, usize) -> Result<Value, AttemptError>,
) -> Row {
    let storm = Storm::new(at_once, Duration::ZERO);
    let before = server.map(cpu_ms);
    let others_before = cpu_by_program();
    let progress = || eprint!("\r{name}: {} of {}  ", storm.done(), fleet.len());
    let (outcomes, _) = beside(|| storm.run(fleet, attempt), Duration::from_millis(500), progress);
    eprint!("\r");
    let retries = storm.retries.lock().unwrap();
    let failures = outcomes.iter().filter_map(|(outcome, _)| outcome.as_ref().err());
    let mut whys = BTreeMap::<&str, usize>::new();
    retries.iter().chain(failures).for_each(|why| *whys.entry(&why[..why.floor_char_boundary(160)]).or_default() += 1);
    eprintln!("{name}: failed attempts: {whys:?}");
    Row {
        name: name.to_owned(),
        nodes: fleet.len(),
        joined: outcomes.iter().filter(|(outcome, _)| outcome.is_ok()).count(),
        seconds: outcomes.iter().map(|(_, at)| at.as_secs_f64()).fold(0.0, f64::max),
        retries: retries.len(),
        cpu_ms: server.zip(before).map(|(server, before)| (cpu_ms(server) - before) / fleet.len() as f64),
        peak_mib: server.map(|server| memory_mib(server.child.id(), "VmHWM").unwrap()),
        notes: server.map(file_note).into_iter().chain([cpu_since(&others_before, fleet.len())]).collect(),
        ..Row::default()
    }
}

/// Runs `work`, and meanwhile `sample` again and again on another thread.
pub fn beside<T, S: Send>(
    work: impl FnOnce() -> T,
    pause: Duration,
    mut sample: impl FnMut() -> S + Send,
) -> (T, Vec<S>) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut samples = Vec::new();
            while !is_done.load(Ordering::Relaxed) {
                samples.push(sample());
                std::thread::sleep(pause);
            }
            samples
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Ordering::Relaxed);
        (outcome.unwrap(), sampler.join().unwrap())
    })
}

/// Runs `work` while calling the webhook as an API server does, and says how long the answers took.
pub fn with_webhook<T>(target: &Target, node: &str, work: impl FnOnce() -> T) -> (T, String) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut connection = runtime.block_on(target.connect("127.0.0.1")).unwrap();
    let review = json!({"spec": {"user": format!("system:node:{node}")}});
    let (outcome, times) = beside(work, WEBHOOK_PAUSE, || {
        let start = Instant::now();
        runtime.block_on(async {
            while connection.post("/v1/webhook/authorize", "", &review).await.is_err() {
                connection = target.connect("127.0.0.1").await.unwrap();
            }
        });
        start.elapsed()
    });
    // Count a stall once for each call that would have been made while it lasted.
    let due = |took: Duration| std::iter::successors(Some(took), |left| left.checked_sub(WEBHOOK_PAUSE));
    let times: Vec<_> = times.into_iter().flat_map(due).collect();
    let [p99, longest] = [99, 100].map(|percent| percentile(times.clone(), percent));
    (outcome, format!("webhook p99 {p99:.1} ms, at most {longest:.0}"))
}

pub fn percentile(mut times: Vec<Duration>, percent: usize) -> f64 {
    times.sort();
    times[(times.len() - 1) * percent / 100].as_secs_f64() * 1000.0
}

/// The API server's count of requests, by verb and resource.
pub fn api_calls(cluster: &Cluster) -> BTreeMap<String, i64> {
    let mut calls = BTreeMap::new();
    for line in cluster.call("/metrics").send().body.lines().filter(|line| line.starts_with("apiserver_request_total{"))
    {
        let label = |name: &str| line.split_once(&format!(",{name}=\"")).unwrap().1.split('"').next().unwrap();
        let count: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
        if ["nodejoins", "nodes", "events", "secrets", "decisionlogs", "certificatesigningrequests"]
            .contains(&label("resource"))
            && label("verb") != "WATCH"
        {
            *calls.entry(format!("{} {}", label("verb"), label("resource"))).or_default() += count as i64;
        }
    }
    calls
}

/// Waits until the machine has finished with whatever came before.
pub fn until_idle() {
    let idle = || read("/proc/stat").split_whitespace().nth(4).unwrap().parse::<usize>().unwrap();
    let start = Instant::now();
    let cores = std::thread::available_parallelism().unwrap().get();
    while start.elapsed() < Duration::from_secs(10) {
        let before = idle();
        std::thread::sleep(Duration::from_millis(500));
        if idle() - before >= 40 * cores {
            return;
        }
    }
    eprintln!("The machine is not idle, so the figures will be low");
}

fn cpu_ms(daemon: &Daemon) -> f64 {
    name_and_cpu_ms(&daemon.child.id().to_string()).unwrap().1
}

/// A process's name, and the processor time that it has used. The kernel counts that in hundredths of a second.
fn name_and_cpu_ms(process: &str) -> Option<(String, f64)> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let (start, fields) = stat.rsplit_once(") ")?;
    let ticks: f64 = fields.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    Some((start.split_once('(')?.1.to_owned(), 10.0 * ticks))
}

/// The processor time of the programs that share the machine with the server under test.
pub fn cpu_by_program() -> BTreeMap<String, f64> {
    let mut all = BTreeMap::from([("load generator".to_owned(), name_and_cpu_ms("self").unwrap().1)]);
    for entry in std::fs::read_dir("/proc").unwrap() {
        let found = name_and_cpu_ms(&entry.unwrap().file_name().to_string_lossy());
        if let Some((name, ms)) = found.filter(|(name, _)| name == "etcd" || name.starts_with("kube-")) {
            *all.entry(name).or_default() += ms;
        }
    }
    all
}

pub fn cpu_since(before: &BTreeMap<String, f64>, nodes: usize) -> String {
    let each =
        cpu_by_program().into_iter().map(|(name, ms)| ((ms - before.get(&name).unwrap_or(&0.0)) / nodes as f64, name));
    let parts: Vec<_> = each.filter(|(ms, _)| *ms >= 0.1).map(|(ms, name)| format!("{name} {ms:.1}")).collect();
    format!("ms each: {}", parts.join(", "))
}

/// A field of a process's status, such as `VmHWM`. A process that has ended has none.
pub fn memory_mib(process: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(status.split_once(&format!("{field}:"))?.1.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

/// How much of a server's memory is its program's own file, which the kernel can take back.
fn file_note(server: &Daemon) -> String {
    format!("{:.0} MiB of files", memory_mib(server.child.id(), "RssFile").unwrap())
}
