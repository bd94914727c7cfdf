//! `GET /v1/node-join/{arch}`: hands out the client, so that a node needs no other download host.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::header::{ACCEPT_ENCODING, CONNECTION};
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};

use super::app::App;
use super::problem::problem;
use crate::net::Peer;
use crate::telemetry::audit::request_id;
use crate::telemetry::metrics::METRICS;
use crate::wire::{Reason, Refusal};

/// Each architecture as Go names it, and as `uname -m` and Rust do.
const ARCHITECTURES: [(&str, &str); 5] =
    [("amd64", "x86_64"), ("arm64", "aarch64"), ("ppc64le", "ppc64le"), ("riscv64", "riscv64"), ("s390x", "s390x")];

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
