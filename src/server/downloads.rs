//! `GET /v1/node-join/{arch}`: hands out the client, so that a node needs no other download host.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::Uri;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use tokio::fs::File;
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, oneshot};

use super::connections::Peer;
use super::routes::problem;
use super::{App, audit};
use crate::config::Limits;
use crate::limits::{ConcurrencyLimiter, Permit};
use crate::wire::{Reason, Refusal};

/// Each architecture as Go names it, and as `uname -m` and Rust do.
const ARCHITECTURES: [(&str, &str); 5] =
    [("amd64", "x86_64"), ("arm64", "aarch64"), ("ppc64le", "ppc64le"), ("riscv64", "riscv64"), ("s390x", "s390x")];

/// Downloads may take one in this many of the connections that are served at once. The rest are for joins.
const SHARE_OF_CONNECTIONS: usize = 8;

const CHUNK_BYTES: u64 = 32 << 10;

/// Bounds the downloads in progress: all of them, and those of each source address.
pub struct Downloads {
    /// The folder of the server's own program. Absent if the system cannot tell.
    folder: Option<PathBuf>,
    most: usize,
    in_progress: ConcurrencyLimiter,
}

impl Downloads {
    pub fn new(limits: &Limits) -> Self {
        Self {
            folder: std::env::current_exe().ok().and_then(|program| program.parent().map(Path::to_owned)),
            most: usize::from(limits.max_connections.get()).div_ceil(SHARE_OF_CONNECTIONS),
            in_progress: ConcurrencyLimiter::default(),
        }
    }

    /// One address gets a quarter of the slots at most, so that it cannot keep other machines from booting.
    fn slot(&self, peer: &Peer) -> Option<[Permit<'_>; 2]> {
        let own = self.in_progress.take(&peer.address.to_string(), self.most.div_ceil(4))?;
        Some([own, self.in_progress.take("all", self.most)?])
    }

    /// `node-join-linux-ARCH`, or for the server's own architecture `node-join`.
    fn path(&self, (go_name, uname): (&str, &str)) -> Option<PathBuf> {
        let own = (uname == std::env::consts::ARCH).then(|| "node-join".to_owned());
        let folder = self.folder.as_ref()?;
        let names = [format!("node-join-linux-{go_name}")].into_iter().chain(own);
        names.map(|name| folder.join(name)).find(|path| path.is_file())
    }

    fn not_found(&self, wanted: &str) -> Refusal {
        let held: Vec<&str> =
            ARCHITECTURES.into_iter().filter(|names| self.path(*names).is_some()).map(|(name, _)| name).collect();
        let held = if held.is_empty() { "none".to_owned() } else { held.join(", ") };
        let detail = format!(
            "This server has no node-join for {wanted}; it has {held}. The admin adds node-join-linux-ARCH to its \
             image, beside the server's own program."
        );
        Refusal::new(Reason::NotFound, detail)
    }
}

pub async fn node_join(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, uri: Uri) -> Response {
    let fixed = Arc::clone(&app.fixed);
    let refuse = |result: &'static str, refusal: &Refusal| {
        app.fixed.metrics.count_download(result);
        problem(refusal, audit::request_id())
    };
    let wanted = uri.path().rsplit('/').next().unwrap_or_default();
    let Some(names) = ARCHITECTURES.into_iter().find(|(go_name, uname)| [*go_name, *uname].contains(&wanted)) else {
        return refuse("unknown", &fixed.downloads.not_found("that architecture"));
    };
    let Some(path) = fixed.downloads.path(names) else { return refuse("missing", &fixed.downloads.not_found(wanted)) };
    let (file, length) = match open(&path).await {
        Ok(opened) => opened,
        Err(error) => {
            tracing::error!(file = %path.display(), %error, "cannot read the client");
            return refuse("missing", &Refusal::new(Reason::ServerError, "The server cannot read its node-join."));
        }
    };

    // A task feeds the body, because a body is not polled while its reader stalls, and so cannot time itself out.
    let (chunks, mut body) = mpsc::channel(1);
    let (has_slot, slot_given) = oneshot::channel();
    tokio::spawn(async move {
        let Some(_slot) = fixed.downloads.slot(&peer) else { return };
        let _ = has_slot.send(());
        let sent = peer.activity.during(send(file, &chunks, fixed.limits.read_timeout.0)).await;
        fixed.metrics.count_download(if sent.is_some() { "ok" } else { "abandoned" });
    });
    if slot_given.await.is_err() {
        return refuse("busy", &Refusal::new(Reason::RateLimited, "Too many downloads are in progress. Try again."));
    }
    let headers = [(CONTENT_TYPE, "application/octet-stream".to_owned()), (CONTENT_LENGTH, length.to_string())];
    (headers, Body::from_stream(futures::stream::poll_fn(move |context| body.poll_recv(context)))).into_response()
}

async fn open(path: &Path) -> io::Result<(File, u64)> {
    let file = File::open(path).await?;
    let length = file.metadata().await?.len();
    Ok((file, length))
}

/// `None` if the caller hangs up, or takes no chunk for `patience`. It then sees a body shorter than its length.
async fn send(mut file: File, chunks: &mpsc::Sender<io::Result<Vec<u8>>>, patience: Duration) -> Option<()> {
    loop {
        let mut chunk = Vec::with_capacity(usize::try_from(CHUNK_BYTES).ok()?);
        if (&mut file).take(CHUNK_BYTES).read_to_end(&mut chunk).await.ok()? == 0 {
            return Some(());
        }
        chunks.send_timeout(Ok(chunk), patience).await.ok()?;
    }
}
