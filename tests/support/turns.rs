//! Starts more tests than there are cores, but only while the cores have time to spare.
//!
//! Many tests mostly wait, for a timer or for a kubelet, so `tests/run` gives the harness several threads for each core.
//! Were all of those busy at once, the tests that have a deadline would miss it.

use std::cell::OnceCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

/// How long the cores are watched before one more test starts. The previous test has got going by then.
const WINDOW: Duration = Duration::from_millis(200);

/// How much of that time must have been idle, in the kernel's hundredths of a second. This is a quarter of one core.
const IDLE_TICKS: u64 = 5;

static QUEUE: Mutex<()> = Mutex::new(());
static RUNNING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Each test has a thread of its own, so its turn ends when it does.
    static TURN: OnceCell<Turn> = const { OnceCell::new() };
}

struct Turn;

/// Waits until the calling test may start its programs. Only its first call waits.
pub fn wait_for_turn() {
    // The harness names a thread after its test. Any other thread works for a test that has its turn.
    if thread::current().name().is_some_and(|name| name.contains("::")) {
        TURN.with(|turn| {
            turn.get_or_init(Turn::take);
        });
    }
}

impl Turn {
    fn take() -> Self {
        let _first_in_queue = QUEUE.lock().unwrap();
        let cores = thread::available_parallelism().unwrap().get();
        let has_own_core = || RUNNING.load(Ordering::Relaxed) < cores;
        while !has_own_core() {
            let before = idle_ticks();
            for _ in (0..10).take_while(|_| !has_own_core()) {
                thread::sleep(WINDOW / 10);
            }
            if idle_ticks() >= before + IDLE_TICKS {
                break;
            }
        }
        RUNNING.fetch_add(1, Ordering::Relaxed);
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The time that all cores have spent idle or waiting for a disk. Without Linux's `/proc`, it stays at zero.
fn idle_ticks() -> u64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    stat.split_whitespace().skip(4).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}
