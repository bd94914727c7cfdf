//! What the tests share: doubles, real control planes, and small helpers.

pub mod aws;
pub mod azure;
pub mod busy_ec2;
pub mod clock;
pub mod cluster;
pub mod control_plane;
pub mod double;
pub mod ec2;
pub mod faulty_api;
pub mod fleet;
pub mod gce;
pub mod guest;
pub mod http;
pub mod kops_controller;
pub mod kubeadm;
pub mod moto;
pub mod node;
pub mod nodeup;
pub mod pki;
pub mod process;
pub mod provisioners;
pub mod rack;
pub mod relay;
pub mod storm;
pub mod sts;
pub mod swtpm;
pub mod tofu;
pub mod turns;
pub mod world;

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use jiff::Timestamp;
pub use serde_json::{Value, json};

pub use self::process::Run;
pub use self::world::{Server, World};

pub const DAY: i64 = 86_400;
pub const SECRET: &str = "the-rightful-join-secret";
pub const OTHER_SECRET: &str = "somebody-elses-join-secret";

/// Defines a test that runs once on each ledger.
macro_rules! on_both_ledgers {
    ($(fn $name:ident($world:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            #[allow(unused_mut)]
            fn run(mut $world: World) $body

            #[test]
            fn file() {
                run(World::standalone());
            }

            mod cluster {
                #[test]
                #[ignore = "needs a control plane: use tests/run"]
                fn objects() {
                    super::run(super::World::in_shared_cluster());
                }
            }
        }
    )*};
}

/// Asserts that a text has a part, and shows the text if not.
macro_rules! assert_has {
    ($text:expr, $part:expr) => {{
        let text = $text.to_string();
        let part = $part.to_string();
        assert!(text.contains(&part), "expected {part:?} in:\n{text}");
    }};
}

/// A number that no other test in this run has.
pub fn serial() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{}", serial())
}

/// Polls until there is a value. The limit only ends a hang; no test measures time with it.
#[track_caller]
pub fn eventually<T>(what: &str, poll: impl FnMut() -> Option<T>) -> T {
    within(Duration::from_secs(120), what, poll)
}

/// Like [`eventually`], but with a limit of the caller's choice, for something that is slow by nature.
#[track_caller]
pub fn within<T>(limit: Duration, what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < limit, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20) + start.elapsed().min(Duration::from_secs(5)) / 10);
    }
}

#[track_caller]
pub fn until(what: &str, mut poll: impl FnMut() -> bool) {
    eventually(what, || poll().then_some(()));
}

/// Runs `work` on every item at once.
pub fn at_once<I: Send, T: Send>(items: impl IntoIterator<Item = I>, work: impl Fn(I) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(path, contents).unwrap();
}

/// `base` with `changes` merged in, as RFC 7386 has it: null removes a key.
pub fn with(base: &Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { return changes };
    let mut merged = base.as_object().cloned().unwrap_or_default();
    for (key, change) in changes {
        let old = merged.remove(&key).unwrap_or_default();
        if !change.is_null() {
            merged.insert(key, with(&old, change));
        }
    }
    merged.into()
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

/// The shell block of a page that has `marker` in it.
pub fn block<'a>(page: &'a str, marker: &str) -> &'a str {
    page.split("```").filter_map(|block| block.strip_prefix("sh\n")).find(|block| block.contains(marker)).unwrap()
}

/// The binding for a request to `cluster`, worked out as the manual describes.
pub fn binding(cluster: &str, request: &Value) -> String {
    let fields = ["clientCsr", "servingCsr", "joinSecret"].map(|field| request[field].as_str().unwrap_or(""));
    let parts = [request["credential"].as_str().unwrap_or("certificate")].into_iter().chain(fields);
    let netstrings: String = parts.map(|part| format!("{}:{part},", part.len())).collect();
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, netstrings.as_bytes());
    format!("node-authorizer:v1:{cluster}:{}", hex::encode(hash))
}

pub fn minutes_ago(minutes: i64) -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() - 60 * minutes).unwrap()
}
