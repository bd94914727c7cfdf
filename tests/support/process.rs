//! Runs programs, and keeps their output.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use super::{eventually, read, serial};

pub const NODE_AUTHORIZER: &str = env!("CARGO_BIN_EXE_node-authorizer");
pub const NODE_JOIN: &str = env!("CARGO_BIN_EXE_node-join");

/// A port at which nothing listens.
pub const NOWHERE: &str = "http://127.0.0.1:9";

/// A command that inherits no credentials or proxy, and whose every cloud endpoint is on loopback.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", "/nonexistent");
    // tests/run sets this, to make the Go programs collect their garbage less often.
    command.envs(std::env::var_os("GOGC").map(|percent| ("GOGC", percent)));
    command.envs([("AWS_ENDPOINT_URL", NOWHERE), ("AWS_EC2_METADATA_SERVICE_ENDPOINT", NOWHERE)]);
    command
        .envs(["GCE_METADATA_HOST", "AZURE_METADATA_HOST"].map(|name| (name, NOWHERE.trim_start_matches("http://"))));
    command
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts the exit status, and returns stderr.
    #[track_caller]
    pub fn exits(self, code: i32) -> String {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self.stderr
    }
}

pub trait Run {
    fn feed(&mut self, input: impl AsRef<[u8]>) -> Finished;

    fn run(&mut self) -> Finished {
        self.feed("")
    }

    /// Adds the words of a line as arguments.
    fn words(&mut self, line: &str) -> &mut Self;
}

impl Run for Command {
    fn feed(&mut self, input: impl AsRef<[u8]>) -> Finished {
        let child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.get_program()));
        let _ = child.stdin.take().unwrap().write_all(input.as_ref());
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Finished { code: output.status.code(), stdout, stderr }
    }

    fn words(&mut self, line: &str) -> &mut Self {
        self.args(line.split_whitespace())
    }
}

/// A background process that ends with its test, and shows its log if the test fails.
pub struct Daemon {
    pub child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command, folder: &Path) -> Self {
        let program = Path::new(command.get_program()).file_name().unwrap().display().to_string();
        let log = folder.join(format!("{program}-{}.log", serial()));
        let file = File::create(&log).unwrap();
        let child = command.stdin(Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {program}: {error}")), log }
    }

    /// Wraps a process that the test has started itself. Its log stays empty.
    pub fn adopt(child: Child, folder: &Path) -> Self {
        let log = folder.join(format!("empty-{}.log", serial()));
        File::create(&log).unwrap();
        Self { child, log }
    }

    pub fn log(&self) -> String {
        read(&self.log)
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, name: &str) {
        command("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).run().ok();
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("a process to exit", || self.child.try_wait().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            show_tail(&self.log);
        }
    }
}

pub fn show_tail(path: &Path) {
    let log = std::fs::read_to_string(path).unwrap_or_default();
    let lines: Vec<&str> = log.lines().collect();
    eprintln!("--- {}\n{}", path.display(), lines[lines.len().saturating_sub(8)..].join("\n"));
}

/// Finds a free port, for a program that cannot take port 0. The port is below the ephemeral range, so no outgoing
/// connection takes it first.
pub fn free_port() -> u16 {
    let candidates = std::iter::repeat_with(|| (10_000 + (std::process::id() * 97 + serial()) % 20_000) as u16);
    candidates.take(1000).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
