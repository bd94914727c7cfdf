//! `GET /v1/node-join/{arch}`: hands out the client, so that a node needs no other download host.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, VARY};
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::stream::{self, BoxStream, StreamExt};
use tokio_util::io::ReaderStream;

use super::app::App;
use super::problem::problem;
use crate::limits::SharedSlots;
use crate::net::{Activity, Limits, Peer};
use crate::telemetry::audit::request_id;
use crate::telemetry::metrics::METRICS;
use crate::wire::{Reason, Refusal};

/// Each architecture as Go names it, and as `uname -m` and Rust do.
const ARCHITECTURES: [(&str, &str); 5] =
    [("amd64", "x86_64"), ("arm64", "aarch64"), ("ppc64le", "ppc64le"), ("riscv64", "riscv64"), ("s390x", "s390x")];

const CHUNK_BYTES: usize = 32 << 10;

/// A larger client is sent as it is, since the compressed one stays in memory.
const LARGEST_TO_COMPRESS: u64 = 32 << 20;

pub struct Downloads {
    slots: SharedSlots,
    /// Each client that has been asked for with gzip.
    compressed: tokio::sync::Mutex<HashMap<PathBuf, (FileVersion, Bytes)>>,
}

/// When a file was last changed, and its length.
type FileVersion = (SystemTime, u64);

struct Content {
    chunks: BoxStream<'static, io::Result<Bytes>>,
    length: u64,
    is_compressed: bool,
}

/// Counts a download when its body is dropped, which happens however it ends.
struct Progress {
    left: u64,
    activity: Activity,
}

pub async fn node_join(
    State(app): State<Arc<App>>,
    Extension(peer): Extension<Peer>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let refuse = |result: &'static str, refusal: &Refusal| {
        METRICS.count_download(result);
        problem(refusal, request_id())
    };
    let wanted = uri.path().rsplit('/').next().unwrap_or_default();
    let Some(names) = ARCHITECTURES.into_iter().find(|(go_name, uname)| [*go_name, *uname].contains(&wanted)) else {
        return refuse("unknown", &not_found("that architecture"));
    };
    let Some(path) = find_client(names) else { return refuse("missing", &not_found(wanted)) };
    let downloads = &app.process.downloads;
    let Some(slot) = downloads.slots.take(peer.address) else {
        return refuse("busy", &Refusal::new(Reason::RateLimited, "Too many downloads are in progress. Try again."));
    };
    peer.begin_download(slot);
    let response = match peer.activity.during(downloads.content(&path, accepts_gzip(&headers))).await {
        Ok(content) => content.into_response(peer.activity),
        Err(error) => {
            tracing::error!(file = %path.display(), %error, "cannot read the client");
            refuse("missing", &Refusal::new(Reason::ServerError, "The server cannot read its node-join."))
        }
    };
    ([(CONNECTION, "close")], response).into_response()
}

impl Downloads {
    /// Downloads have slots of their own, half as many as the port has for everything else.
    pub fn new(limits: Limits) -> Self {
        Self {
            slots: SharedSlots::new(limits.max_connections.get().div_ceil(2).into()),
            compressed: Default::default(),
        }
    }

    async fn content(&self, path: &Path, accepts_gzip: bool) -> io::Result<Content> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if !accepts_gzip || metadata.len() > LARGEST_TO_COMPRESS {
            let chunks = ReaderStream::with_capacity(tokio::fs::File::from(file), CHUNK_BYTES).boxed();
            return Ok(Content { chunks, length: metadata.len(), is_compressed: false });
        }
        let mut rest = self.compress(path, file, &metadata).await?;
        let length = rest.len() as u64;
        let chunks =
            std::iter::from_fn(move || (!rest.is_empty()).then(|| Ok(rest.split_to(rest.len().min(CHUNK_BYTES)))));
        Ok(Content { chunks: stream::iter(chunks).boxed(), length, is_compressed: true })
    }

    async fn compress(&self, path: &Path, mut file: File, metadata: &Metadata) -> io::Result<Bytes> {
        let version = (metadata.modified()?, metadata.len());
        let mut compressed = self.compressed.lock().await;
        if let Some((_, bytes)) = compressed.get(path).filter(|(known, _)| *known == version) {
            return Ok(bytes.clone());
        }
        let work = tokio::task::spawn_blocking(move || {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
            io::copy(&mut file, &mut encoder).and_then(|_| encoder.finish())
        });
        let bytes = Bytes::from(work.await??.into_boxed_slice());
        compressed.insert(path.to_owned(), (version, bytes.clone()));
        Ok(bytes)
    }
}

impl Content {
    fn into_response(self, activity: Activity) -> Response {
        let mut progress = Progress { left: self.length, activity };
        let chunks = self.chunks.inspect(move |chunk| progress.note(chunk.as_ref().map_or(0, Bytes::len)));
        let headers = [(CONTENT_TYPE, "application/octet-stream"), (VARY, "accept-encoding")];
        let encoding = self.is_compressed.then_some([(CONTENT_ENCODING, "gzip")]);
        (headers, encoding, [(CONTENT_LENGTH, self.length)], Body::from_stream(chunks)).into_response()
    }
}

impl Progress {
    fn note(&mut self, bytes: usize) {
        self.left = self.left.saturating_sub(bytes as u64);
        self.activity.restart();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        METRICS.count_download(if self.left == 0 { "ok" } else { "abandoned" });
    }
}

/// The plain file is always a right answer, so gzip with a weight counts as not accepted.
fn accepts_gzip(headers: &HeaderMap) -> bool {
    let lists = headers.get_all(ACCEPT_ENCODING).iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|coding| coding.trim().eq_ignore_ascii_case("gzip"))
}

/// Looks beside the server's own program for `node-join-linux-ARCH` or, for the server's own architecture, `node-join`.
fn find_client((go_name, uname): (&str, &str)) -> Option<PathBuf> {
    let own = (uname == std::env::consts::ARCH).then(|| "node-join".to_owned());
    let server = std::env::current_exe().ok()?;
    let names = [format!("node-join-linux-{go_name}")].into_iter().chain(own);
    names.map(|name| server.with_file_name(name)).find(|path| path.is_file())
}

fn not_found(wanted: &str) -> Refusal {
    let held: Vec<&str> =
        ARCHITECTURES.into_iter().filter(|names| find_client(*names).is_some()).map(|(name, _)| name).collect();
    let held = if held.is_empty() { "none".to_owned() } else { held.join(", ") };
    let detail = format!(
        "This server has no node-join for {wanted}; it has {held}. The admin adds node-join-linux-ARCH to its image, \
         beside the server's own program."
    );
    Refusal::new(Reason::NotFound, detail)
}
