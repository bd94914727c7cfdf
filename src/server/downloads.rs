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

use super::app::App;
use super::problem::problem;
use super::process::Process;
use crate::limits::Permit;
use crate::net::Peer;
use crate::telemetry::audit::request_id;
use crate::telemetry::metrics::METRICS;
use crate::wire::{Reason, Refusal};

/// Each architecture as Go names it, and as `uname -m` and Rust do.
const ARCHITECTURES: [(&str, &str); 5] =
    [("amd64", "x86_64"), ("arm64", "aarch64"), ("ppc64le", "ppc64le"), ("riscv64", "riscv64"), ("s390x", "s390x")];

/// Downloads may take one in this many of the connections that are served at once. The rest are for joins.
const SHARE_OF_CONNECTIONS: usize = 8;

const CHUNK_BYTES: u64 = 32 << 10;

pub async fn node_join(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, uri: Uri) -> Response {
    let refuse = |result: &'static str, refusal: &Refusal| {
        METRICS.count_download(result);
        problem(refusal, request_id())
    };
    let wanted = uri.path().rsplit('/').next().unwrap_or_default();
    let Some(names) = ARCHITECTURES.into_iter().find(|(go_name, uname)| [*go_name, *uname].contains(&wanted)) else {
        return refuse("unknown", &not_found("that architecture"));
    };
    let Some(path) = find_client(names) else { return refuse("missing", &not_found(wanted)) };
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
        let Some(_slot) = take_slot(&app.process, &peer) else { return };
        let _ = has_slot.send(());
        let sent = peer.activity.during(send(file, &chunks, app.process.limits.read_timeout.0)).await;
        METRICS.count_download(if sent.is_some() { "ok" } else { "abandoned" });
    });
    if slot_given.await.is_err() {
        return refuse("busy", &Refusal::new(Reason::RateLimited, "Too many downloads are in progress. Try again."));
    }
    let headers = [(CONTENT_TYPE, "application/octet-stream".to_owned()), (CONTENT_LENGTH, length.to_string())];
    (headers, Body::from_stream(futures::stream::poll_fn(move |context| body.poll_recv(context)))).into_response()
}

/// One address gets a quarter of the slots at most, so that it cannot keep other machines from booting.
fn take_slot<'a>(process: &'a Process, peer: &Peer) -> Option<[Permit<'a>; 2]> {
    let slots = usize::from(process.limits.max_connections.get()).div_ceil(SHARE_OF_CONNECTIONS);
    let own = process.downloads_in_progress.take(&peer.address.to_string(), slots.div_ceil(4))?;
    Some([own, process.downloads_in_progress.take("all", slots)?])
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

async fn open(path: &Path) -> io::Result<(File, u64)> {
    let file = File::open(path).await?;
    let length = file.metadata().await?.len();
    Ok((file, length))
}

/// `None` if the caller hangs up, or takes no chunk for `timeout`. It then sees a body shorter than its length.
async fn send(mut file: File, chunks: &mpsc::Sender<io::Result<Vec<u8>>>, timeout: Duration) -> Option<()> {
    loop {
        let mut chunk = Vec::with_capacity(usize::try_from(CHUNK_BYTES).ok()?);
        if (&mut file).take(CHUNK_BYTES).read_to_end(&mut chunk).await.ok()? == 0 {
            // The last chunks are still on their way.
            return tokio::time::timeout(timeout, chunks.closed()).await.ok();
        }
        chunks.send_timeout(Ok(chunk), timeout).await.ok()?;
    }
}
