//! The Unix socket through which the admin's commands reach a standalone server, which keeps its ledger file locked.
//!
//! A connection carries one call: a JSON request, and then a JSON reply. Only the server's own user can open the
//! socket, and that user could already change the ledger file.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const CALLS_AT_ONCE: usize = 16;

/// It is several times the size of a record that lists as many certificates as it may.
const LARGEST_REQUEST: u64 = 8 << 20;

/// The longest path that a socket's address holds on Linux.
const LONGEST_ADDRESS: usize = 107;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// A call to the ledger's storage.
    Store(Value),
    /// The server's recent decisions and its status.
    Log,
    /// The text of the config that is in use.
    Config,
}

/// The socket of the server that has this ledger file.
#[derive(Clone)]
pub struct AdminSocket(PathBuf);

/// A socket that is open. It is removed when this is dropped.
pub struct Listener {
    listener: UnixListener,
    path: PathBuf,
}

impl AdminSocket {
    pub fn beside(ledger_file: &Path) -> Self {
        Self(ledger_file.with_added_extension("sock"))
    }

    /// Whether a server is there. A server that was killed leaves a socket that refuses connections.
    pub async fn is_open(&self) -> Result<bool> {
        match self.connect().await {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                Ok(false)
            }
            Err(error) => Err(anyhow!("cannot open {}: {error}; run this as the server's user", self.0.display())),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let exchange = async {
            let mut stream = self.connect().await?;
            stream.write_all(&serde_json::to_vec(request)?).await?;
            stream.shutdown().await?;
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).await?;
            serde_json::from_slice::<Result<T, String>>(&reply)?.map_err(anyhow::Error::msg)
        };
        let reply = tokio::time::timeout(CALL_TIMEOUT, exchange).await.context("it gave no answer").flatten();
        reply.with_context(|| format!("the server at {}", self.0.display()))
    }

    /// Opens the socket, in place of any that an earlier run left. The caller must hold the ledger file's lock.
    pub fn listen(&self) -> Result<Listener> {
        let listen = || -> Result<UnixListener> {
            let is_other_file = self.0.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket());
            ensure!(!is_other_file, "a file of that name is in the way");
            // It is made in a private folder, so that no one can connect before its mode is set.
            let mut folder = tempfile::Builder::new();
            let folder = folder.permissions(Permissions::from_mode(0o700)).tempdir_in(folder_of(&self.0))?;
            let unfinished = folder.path().join("socket");
            let listener = UnixListener::bind(&Address::of(&unfinished)?.path)?;
            fs::set_permissions(&unfinished, Permissions::from_mode(0o600))?;
            fs::rename(&unfinished, &self.0)?;
            Ok(listener)
        };
        let listener = listen().with_context(|| format!("cannot open {}", self.0.display()))?;
        Ok(Listener { listener, path: self.0.clone() })
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(&Address::of(&self.0)?.path).await
    }
}

impl Listener {
    /// Answers calls until it is dropped.
    pub async fn serve(&self, answer: impl AsyncFn(Request) -> Result<Value>) {
        let serve_one = async |mut stream: UnixStream| -> Result<()> {
            let mut request = Vec::new();
            (&mut stream).take(LARGEST_REQUEST).read_to_end(&mut request).await?;
            let reply = match serde_json::from_slice(&request) {
                Ok(request) => answer(request).await.map_err(|error| format!("{error:#}")),
                Err(_) => Err("it does not know this call; use the program of the server's own version".to_owned()),
            };
            Ok(stream.write_all(&serde_json::to_vec(&reply)?).await?)
        };
        let connections = futures::stream::repeat(()).then(|()| self.listener.accept());
        let calls = connections.for_each_concurrent(CALLS_AT_ONCE, async |accepted| match accepted {
            // A failure here is the caller's to report.
            Ok((stream, _)) => _ = tokio::time::timeout(CALL_TIMEOUT, serve_one(stream)).await,
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        });
        calls.await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A path to a socket that is short enough for its address. A long one goes through an open handle of its folder.
struct Address {
    path: PathBuf,
    _folder: Option<File>,
}

impl Address {
    fn of(path: &Path) -> io::Result<Self> {
        if path.as_os_str().len() <= LONGEST_ADDRESS {
            return Ok(Self { path: path.to_owned(), _folder: None });
        }
        let folder = File::open(folder_of(path))?;
        let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string());
        Ok(Self { path: short.join(path.file_name().unwrap_or_default()), _folder: Some(folder) })
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
