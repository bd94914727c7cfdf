//! The Unix socket through which the admin's commands reach a standalone server, which keeps its ledger file locked.
//!
//! Each call is an HTTP POST, with JSON both ways. Only the server's own user can open the socket, and that user could
//! already change the ledger file.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use futures::StreamExt;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use reqwest::{Client, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::{UnixListener, UnixStream};

use super::store::StoreError;

/// The route that gives the server's recent decisions and its status.
pub const LOG: &str = "/v1/log";
/// The route that gives the text of the config that is in use.
pub const CONFIG: &str = "/v1/config";

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const CALLS_AT_ONCE: usize = 16;

/// How long a server has to show that it speaks HTTP at all.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

const OTHER_VERSION: &str = "use the program of the server's own version";

/// It is several times the size of a record that lists as many certificates as it may.
const LARGEST_REQUEST: usize = 8 << 20;

/// The longest path that a socket's address holds on Linux.
const LONGEST_ADDRESS: usize = 107;

/// A client of a server's socket.
#[derive(Clone)]
pub struct AdminSocket {
    path: PathBuf,
    client: Client,
    _address: Arc<Address>,
}

/// A socket that is open. It is removed when this is dropped.
pub struct Listener {
    listener: UnixListener,
    path: PathBuf,
}

impl AdminSocket {
    /// Connects to the server that has this ledger file, if one is running.
    pub async fn connect(ledger_file: &Path) -> Result<Option<Self>> {
        let path = socket_of(ledger_file);
        let reach = async {
            let address = Address::of(&path)?;
            UnixStream::connect(&address.path).await.map(|_| address)
        };
        let address = match reach.await {
            Ok(address) => address,
            // A server that was killed leaves a socket that refuses connections.
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            Err(error) => bail!("cannot open {}: {error}; run this as the server's user", path.display()),
        };
        // With no CAs, the client does not load the system's.
        let client = Client::builder().unix_socket(address.path.as_path()).tls_certs_only([]);
        let client = client.timeout(CALL_TIMEOUT).build()?;
        client.get("http://server/").timeout(FIRST_ANSWER_TIMEOUT).send().await.map_err(|_| {
            anyhow!(
                "the server at {} gave no answer in HTTP; if it is of another version, {OTHER_VERSION}",
                path.display()
            )
        })?;
        Ok(Some(Self { path, client, _address: Arc::new(address) }))
    }

    pub async fn call<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T, StoreError> {
        let request = self.client.post(format!("http://server{route}")).json(body);
        let exchange = async {
            let reply = request.send().await?;
            match reply.status() {
                StatusCode::OK => serde_json::from_slice(&reply.bytes().await?)
                    .map_err(|error| anyhow!("its answer cannot be read ({error}); {OTHER_VERSION}")),
                StatusCode::CONFLICT => bail!(StoreError::Conflict),
                StatusCode::NOT_FOUND | StatusCode::UNPROCESSABLE_ENTITY => {
                    bail!("it does not know this call; {OTHER_VERSION}")
                }
                _ => bail!(reply.text().await?),
            }
        };
        let failure = |error| StoreError::Unavailable(format!("the server at {}: {error:#}", self.path.display()));
        exchange.await.map_err(|error| error.downcast().unwrap_or_else(failure))
    }
}

impl Listener {
    /// Opens the socket, in place of any that an earlier run left. The caller must hold the ledger file's lock.
    pub fn beside(ledger_file: &Path) -> Result<Self> {
        let path = socket_of(ledger_file);
        let listen = || -> Result<UnixListener> {
            let is_other_file = path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket());
            ensure!(!is_other_file, "a file of that name is in the way");
            // It is made in a private folder, so that no one can connect before its mode is set.
            let mut folder = tempfile::Builder::new();
            let folder = folder.permissions(Permissions::from_mode(0o700)).tempdir_in(folder_of(&path))?;
            let unfinished = folder.path().join("socket");
            let listener = UnixListener::bind(&Address::of(&unfinished)?.path)?;
            fs::set_permissions(&unfinished, Permissions::from_mode(0o600))?;
            fs::rename(&unfinished, &path)?;
            Ok(listener)
        };
        Ok(Self { listener: listen().with_context(|| format!("cannot open {}", path.display()))?, path })
    }

    /// Answers calls until it is dropped. `axum::serve` would limit neither the connections nor their time.
    pub async fn serve(&self, routes: Router) {
        let service = TowerToHyperService::new(routes.layer(DefaultBodyLimit::max(LARGEST_REQUEST)));
        let connections = futures::stream::repeat(()).then(|()| self.listener.accept());
        let calls = connections.for_each_concurrent(CALLS_AT_ONCE, async |accepted| match accepted {
            Ok((stream, _)) => {
                let call = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), &service);
                // A failure here is the caller's to report.
                let _ = tokio::time::timeout(CALL_TIMEOUT, call).await;
            }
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

fn socket_of(ledger_file: &Path) -> PathBuf {
    ledger_file.with_added_extension("sock")
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
