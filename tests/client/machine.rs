//! A machine for `node-join` alone: a mount namespace with its own `/etc`, `/var/lib` and `/run`, and doubles for systemd
//! and the kubelet. It runs the lines of the units that are installed on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::double::Double;
use crate::support::pki::{CLIENT, Pair, Spec, spec};
use crate::support::process::{Finished, NODE_JOIN, command};
use crate::support::*;

pub const SETTINGS: &str = "var/lib/node-authorizer/kubelet.conf.d/50-node-authorizer.conf";
pub const DROP_IN: &str = "etc/systemd/system/kubelet.service.d/20-node-join.conf";
const CURRENT: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";

/// A value of `maxPods` with which a kubelet does not start.
pub const BAD: i64 = -1;

/// `run/kubelet` holds what the running kubelet read when it started, and `run/unit` what systemd last read of its unit.
/// A job that is waited for could deadlock, so it is an error.
const SYSTEMCTL: &str = r#"#!/bin/sh
cd "${0%/run/bin/*}/"
case "$*" in
daemon-reload) cat etc/systemd/system/kubelet.service.d/20-node-join.conf >run/unit 2>&1 ;;
"try-restart --no-block kubelet.service" | start-kubelet)
    [ -e run/kubelet ] || [ "$1" = start-kubelet ] || exit 0
    printf ... >run/starting
    cd var/lib
    cat ../../run/unit node-authorizer/node.env node-authorizer/kubelet.env node-authorizer/kubelet.conf.d/* \
        kubelet/kubeconfig kubelet/pki/kubelet-client-current.pem kubelet/pki/kubelet.crt >../../run/kubelet 2>&1 ;;
*"start --no-block node-join.service"*) : >run/join-job ;;
*--no-block*) ;;
show*kubelet.service) cat run/kubelet-unit 2>/dev/null || echo SubState=running ;;
show*) ;;
*) echo "$*" >>run/blocking-jobs ;;
esac
exit 0
"#;

/// Each sleep ends at once, and moves the monotonic clock on by four times its length. Nothing waits for the disk.
const HASTE: &str = r#"
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long skipped_ms;
int nanosleep(const struct timespec *time, struct timespec *left) {
    skipped_ms += 4 * (time->tv_sec * 1000 + time->tv_nsec / 1000000);
    return 0;
}
int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    return nanosleep(time, left);
}
int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_MONOTONIC) time->tv_sec += skipped_ms / 1000;
    return result;
}
int fsync(int file) { return 0; }
"#;

/// The system calls that put a file in place, remove one, or start a program.
const EFFECTS: &str = "/^(rename|renameat2?|unlink|unlinkat|clone3?|v?fork)$";

/// The `nth` call of this name in the `run`th run of `node-join`.
#[derive(Clone, Debug)]
pub struct Call {
    run: usize,
    name: String,
    nth: usize,
    pub line: String,
}

#[derive(Default)]
enum Tracer {
    #[default]
    Off,
    Record(Vec<Call>),
    KillAt(Call),
}

pub struct Machine<'a> {
    pub server: &'a Server<'a>,
    pub name: RefCell<String>,
    tracer: RefCell<Tracer>,
    runs: Cell<usize>,
    /// What `node-join` has printed since the last [`Self::restore`].
    pub log: RefCell<String>,
}

/// Runs `test` on a new machine, whose server gives this `maxPods`.
pub fn with_machine(max_pods: i64, test: impl FnOnce(&Machine)) {
    let mut world = World::standalone();
    let run = world.path("machine/run");
    let health = Double::start("127.0.0.1", move |_, _| {
        // A kubelet takes three polls to start, and does not start before `node-join.service` has ended.
        let starting = fs::read_to_string(run.join("starting")).unwrap_or_default();
        write(run.join("starting"), starting.strip_prefix('.').unwrap_or_default());
        let is_up = starting.is_empty() && !run.join("joining").exists() && can_run(&run.join("kubelet"));
        (if is_up { 200 } else { 500 }, "")
    });
    let port: u16 = health.url.rsplit(':').next().unwrap().parse().unwrap();
    let kubelet = json!({"config": {"maxPods": max_pods, "healthzPort": port}});
    let server = world.rule(1, json!({"servingCertificate": true, "kubelet": kubelet})).start();
    let machine = Machine {
        server: &server,
        name: unique("node").into(),
        tracer: RefCell::default(),
        runs: Cell::new(0),
        log: RefCell::default(),
    };
    write(machine.path("etc/node-authorizer/ca.crt"), server.world.ca.pem());
    write(machine.path("run/bin/systemctl"), SYSTEMCTL);
    write(machine.path("haste.c"), HASTE);
    machine.shell(&format!(
        "mkdir -p var/lib run/systemd/system; chmod +x run/bin/systemctl; cc -shared -fPIC -o run/bin/haste.so haste.c
         ln {NODE_JOIN} run/bin || cp {NODE_JOIN} run/bin"
    ));
    machine.systemctl("daemon-reload");
    test(&machine);
}

fn can_run(kubelet: &Path) -> bool {
    let read = fs::read_to_string(kubelet).unwrap_or_default();
    ["NODE_NAME=node", "\"maxPods\"", "PRIVATE KEY"].iter().all(|it| read.contains(it))
        && !read.contains("kubelet-client-current.pem: No such file")
        && !read.contains(&format!("\"maxPods\": {BAD}"))
}

impl Machine<'_> {
    pub fn path(&self, path: &str) -> PathBuf {
        self.server.world.path("machine").join(path)
    }

    fn shell(&self, script: &str) {
        command("sh").current_dir(self.path("")).args(["-ec", script]).run().ok();
    }

    fn systemctl(&self, line: &str) {
        // Through `sh`, because another test's child may still have the new script open for writing.
        command("sh").arg(self.path("run/bin/systemctl")).words(line).run().ok();
    }

    fn flags(&self) -> String {
        let (url, name) = (&self.server.url, self.name.borrow());
        format!(
            "--server {url} --ca-file /etc/node-authorizer/ca.crt --authorizer alwaysallow --node-name {name} --timeout 30s"
        )
    }

    /// Runs a line of shell on the machine. `None` means that it was killed.
    fn run(&self, line: &str) -> Option<Finished> {
        let run = self.runs.replace(self.runs.get() + 1);
        let strace = match &*self.tracer.borrow() {
            Tracer::Record(_) => format!("strace -o /run/trace -e 'trace={EFFECTS}'"),
            Tracer::KillAt(Call { run: fatal, name, nth, .. }) if *fatal == run => {
                format!("strace -o /dev/null -e trace={name} -e inject={name}:signal=KILL:when={nth}")
            }
            _ => String::new(),
        };
        let script = format!(
            "for folder in etc var/lib run; do mount --no-mtab --bind $folder /$folder; done
             PATH=/run/bin:$PATH LD_PRELOAD=/run/bin/haste.so exec {strace} {line}"
        );
        let mut unshare = command("unshare");
        let finished = unshare.current_dir(self.path("")).words("--mount --map-root-user sh -ec").arg(script).run();
        *self.log.borrow_mut() += &format!("$ {line}\n{}", finished.stderr);
        if let Tracer::Record(calls) = &mut *self.tracer.borrow_mut() {
            let mut counts = BTreeMap::new();
            for line in read(self.path("run/trace")).lines() {
                let Some((name, _)) = line.split_once('(') else { continue };
                let nth = *counts.entry(name.to_owned()).and_modify(|count| *count += 1).or_insert(1);
                calls.push(Call { run, name: name.to_owned(), nth, line: line.to_owned() });
            }
        }
        finished.code.is_some().then_some(finished)
    }

    /// Runs `node-join` by hand.
    pub fn node_join(&self, arguments: &str) -> Option<Finished> {
        self.run(&format!("/run/bin/node-join {arguments} {}", self.flags()))
    }

    /// Runs a unit's commands until one fails, and returns the last one's status.
    fn start(&self, unit: &str) -> Option<i32> {
        let text = fs::read_to_string(self.path("etc/systemd/system").join(unit)).unwrap_or_default();
        let mut lines = text.lines().filter_map(|line| line.strip_prefix("ExecStart="));
        lines.try_fold(0, |status, line| {
            let environment = read(self.path("etc/node-authorizer/node-join.env"));
            let line = line.replace("$NODE_JOIN_FLAGS", environment.split('"').nth(1).unwrap());
            if status == 0 { self.run(&line)?.code } else { Some(status) }
        })
    }

    /// Starts `node-join.service`, and then the units that it wants.
    fn start_join(&self) -> Option<()> {
        write(self.path("run/joining"), "");
        let status = self.start("node-join.service");
        fs::remove_file(self.path("run/joining")).unwrap();
        self.start_kubelet();
        status?;
        self.start("node-join-finish.service").map(drop)
    }

    /// Starts the kubelet unless it is running, as `Restart=always` does too.
    pub fn start_kubelet(&self) {
        if !can_run(&self.path("run/kubelet")) {
            self.systemctl("start-kubelet");
        }
    }

    pub fn install(&self, flags: &str) -> Option<()> {
        self.node_join(&format!("install --bin-dir /run/bin {flags}"))?.exits(0);
        fs::remove_file(self.path("run/join-job")).unwrap();
        self.start_join()
    }

    /// Whether a boot would run `node-join`.
    pub fn is_enabled(&self) -> bool {
        self.path("etc/systemd/system/multi-user.target.wants/node-join.service").is_symlink()
    }

    pub fn boot(&self) -> Option<()> {
        let _ = fs::remove_file(self.path("run/kubelet"));
        self.systemctl("daemon-reload");
        self.start_join()
    }

    /// Returns the status of the timer's service.
    pub fn timer(&self) -> Option<i32> {
        let status = self.start("node-join-refresh.service")?;
        self.start("node-join-finish.service")?;
        Some(status)
    }

    /// Has the kubelet run on other settings than the server's.
    pub fn set_max_pods(&self, max_pods: i64) {
        let settings: Value = serde_json::from_str(&read(self.path(SETTINGS))).unwrap();
        write(self.path(SETTINGS), format!("{:#}\n", with(&settings, json!({"maxPods": max_pods}))));
        self.systemctl("start-kubelet");
        write(self.path("run/starting"), "");
    }

    pub fn max_pods(&self) -> Value {
        serde_json::from_str::<Value>(&read(self.path(SETTINGS))).unwrap()["maxPods"].take()
    }

    /// Gives the kubelet a certificate with this many of its 100 days left.
    pub fn age(&self, days_left: i64) {
        let subject = format!("/O=system:nodes/CN=system:node:{}", self.name.borrow());
        let valid = ((days_left - 100) * DAY, days_left * DAY);
        let pair = self.server.world.ca.issue(Spec { valid, ..spec(&subject, CLIENT) });
        write(self.path(CURRENT), pair.pem() + &read(&pair.key));
    }

    /// The kubelet is running, on the files that are on the disk now, and the server takes its certificate.
    #[track_caller]
    pub fn assert_sound(&self, case: &str) {
        let log = self.log.borrow();
        self.start_kubelet();
        assert!(can_run(&self.path("run/kubelet")), "{case}: the kubelet is down\n{log}");
        let running = read(self.path("run/kubelet"));
        self.systemctl("daemon-reload");
        self.systemctl("start-kubelet");
        assert!(running == read(self.path("run/kubelet")), "{case}: the kubelet runs on stale files\n{log}");
        assert!(!self.path("run/blocking-jobs").exists(), "{case}: {}", read(self.path("run/blocking-jobs")));
        let pair = Pair { cert: self.path(CURRENT), key: self.path(CURRENT) };
        assert_eq!(self.server.call("/v1/kubelet").identity(&pair).send().status, 200, "{case}\n{log}");
    }

    /// Every file and link on the disk, by its path.
    pub fn disk(&self) -> BTreeMap<String, String> {
        let mut files = BTreeMap::new();
        let mut folders = vec![self.path("etc"), self.path("var")];
        while let Some(folder) = folders.pop() {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                let name = path.strip_prefix(self.path("")).unwrap().display().to_string();
                match fs::read_link(&path) {
                    Ok(target) => _ = files.insert(name, target.display().to_string()),
                    Err(_) if path.is_dir() => folders.push(path),
                    Err(_) => _ = files.insert(name, read(&path)),
                }
            }
        }
        files
    }

    pub fn save(&self) {
        self.shell("mkdir -p saved/run; cp -a etc var saved; find run -maxdepth 1 -type f -exec cp {} saved/run ';'");
    }

    pub fn restore(&self) {
        self.shell("rm -rf etc var run/kubelet run/starting run/join-job; cp -a saved/. .");
        self.log.take();
    }

    /// Returns each call by which `event` has an effect.
    pub fn trace(&self, event: impl Fn() -> Option<()>) -> Vec<Call> {
        let Tracer::Record(calls) = self.with_tracer(Tracer::Record(Vec::new()), || event().unwrap()) else { panic!() };
        calls
    }

    /// Kills `node-join` as it is about to make this call.
    pub fn kill_at(&self, call: &Call, event: impl Fn() -> Option<()>) {
        self.with_tracer(Tracer::KillAt(call.clone()), || assert_eq!(event(), None, "{call:?} was not reached"));
    }

    fn with_tracer(&self, tracer: Tracer, work: impl FnOnce()) -> Tracer {
        self.runs.set(0);
        self.tracer.replace(tracer);
        work();
        self.tracer.take()
    }
}
