//! Writes log lines from a thread of their own, so that a pipe that nobody reads or a disk that hangs holds up no join.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use super::metrics::METRICS;
use crate::text::escape_controls;

/// While the log works, a line is written before its request is answered. This is how long that may take.
const WRITE_TIMEOUT: Duration = Duration::from_millis(500);

/// Lines that may wait while the log is stuck. Later ones are lost, and counted.
const MOST_WAITING: usize = 1024;

struct Line {
    bytes: Vec<u8>,
    /// Dropped once the line has been written.
    _done: SyncSender<()>,
}

pub struct LogWriter {
    lines: SyncSender<Line>,
    /// While this is set, no caller waits for its line.
    is_stuck: Arc<AtomicBool>,
}

impl LogWriter {
    pub fn start(mut target: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let (lines, waiting) = mpsc::sync_channel::<Line>(MOST_WAITING);
        let is_stuck = Arc::new(AtomicBool::new(false));
        let writer = Self { lines, is_stuck: Arc::clone(&is_stuck) };
        std::thread::Builder::new().name("log".to_owned()).spawn(move || {
            let mut rest = Vec::new();
            while let Ok(first) = waiting.recv() {
                for line in [first].into_iter().chain(waiting.try_iter()) {
                    if !write_whole(&mut target, &line.bytes, &mut rest) {
                        METRICS.lost_log_lines.inc();
                    }
                }
                is_stuck.store(false, Ordering::Relaxed);
            }
        })?;
        Ok(Arc::new(writer))
    }
}

/// Returns false if the line is lost. A full disk can take part of a line. The `rest` of it is then kept, and goes before
/// any later line, so that each line is whole once there is room again.
fn write_whole(target: &mut impl Write, line: &[u8], rest: &mut Vec<u8>) -> bool {
    let mut write_some = |mut bytes: &[u8]| {
        while !bytes.is_empty() {
            match target.write(bytes) {
                Ok(count @ 1..) => bytes = bytes.get(count..).unwrap_or_default(),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => break,
            }
        }
        bytes.to_vec()
    };
    *rest = write_some(rest);
    if !rest.is_empty() {
        return false;
    }
    let unwritten = write_some(line);
    let has_begun = unwritten.len() < line.len();
    if has_begun {
        *rest = unwritten;
    }
    has_begun
}

/// Each write is one whole line.
impl Write for &LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (done, written) = mpsc::sync_channel(0);
        let line = escape_controls(&String::from_utf8_lossy(bytes)).into_owned();
        if self.lines.try_send(Line { bytes: line.into_bytes(), _done: done }).is_err() {
            METRICS.lost_log_lines.inc();
        } else if !self.is_stuck.load(Ordering::Relaxed)
            && written.recv_timeout(WRITE_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            self.is_stuck.store(true, Ordering::Relaxed);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_whole_after_a_disk_has_been_full() {
        let (mut full, mut freed, mut rest) = ([0; 6], Vec::new(), Vec::new());
        let mut disk = full.as_mut_slice();
        let kept = [b"one\n", b"two\n", b"six\n"].map(|line| write_whole(&mut disk, line, &mut rest));
        assert_eq!(kept, [true, true, false]);
        assert!(write_whole(&mut freed, b"ten\n", &mut rest));
        assert_eq!([full.as_slice(), &freed].concat(), b"one\ntwo\nten\n");
    }
}
