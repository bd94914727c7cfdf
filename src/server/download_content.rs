//! The slots and the bodies of downloads, and the compressed copy of each client.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use axum::body::{Body, Bytes};
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, VARY};
use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::stream::{self, BoxStream, StreamExt};
use tokio_util::io::ReaderStream;

use crate::limits::SharedSlots;
use crate::net::{Activity, Limits};
use crate::telemetry::metrics::METRICS;

const CHUNK_BYTES: usize = 32 << 10;

/// A download lets other work run after this many chunks, or a fast reader would hold a thread until its end. With fewer,
/// each download keeps its slot for longer, and more are told to wait.
const CHUNKS_IN_A_TURN: usize = 16;

/// A larger client is sent as it is, since the compressed one stays in memory.
const LARGEST_TO_COMPRESS: u64 = 32 << 20;

pub struct Downloads {
    pub slots: SharedSlots,
    /// Each client that has been asked for with gzip.
    compressed: tokio::sync::Mutex<HashMap<PathBuf, (FileVersion, Bytes)>>,
}

/// When a file was last changed, and its length.
type FileVersion = (SystemTime, u64);

pub struct Content {
    chunks: BoxStream<'static, io::Result<Bytes>>,
    length: u64,
    is_compressed: bool,
}

/// Counts a download when its body is dropped, which happens however it ends.
struct Progress {
    left: u64,
    activity: Activity,
}

impl Downloads {
    /// Downloads have slots of their own, half as many as the port has for everything else.
    pub fn new(limits: Limits) -> Self {
        Self {
            slots: SharedSlots::new(limits.max_connections.get().div_ceil(2).into()),
            compressed: Default::default(),
        }
    }

    pub async fn content(&self, path: &Path, accepts_gzip: bool) -> io::Result<Content> {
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
    pub fn into_response(self, activity: Activity) -> Response {
        let mut progress = Progress { left: self.length, activity };
        let chunks = self.chunks.inspect(move |chunk| progress.note(chunk.as_ref().map_or(0, Bytes::len)));
        let chunks = chunks.enumerate().then(async |(number, chunk)| {
            if (number + 1) % CHUNKS_IN_A_TURN == 0 {
                tokio::task::yield_now().await;
            }
            chunk
        });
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
