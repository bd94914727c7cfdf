//! A proxy in front of the real API server, which misbehaves when it is told to.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::double::RUNTIME;
use super::{Value, World, json, read};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Each call takes longer than the server waits.
    Slow,
    /// Each call takes a second and a half.
    Sluggish,
    TooManyRequests,
    /// Each write is committed, and its connection is then cut.
    DropsReplies,
    /// Each watch ends as one does whose resource version is too old.
    ExpiresWatches,
    /// The watch of records stays open, and delivers nothing until the fault ends.
    HoldsRecords,
    /// No reply has a date that can be read, so the server cannot tell that its clock is wrong.
    HidesDate,
}

pub struct FaultyApi {
    pub fault: watch::Sender<Fault>,
    /// The `METHOD PATH` of each call, except for watches and dry runs.
    pub calls: Arc<Mutex<Vec<String>>>,
    _task: AbortOnDropHandle<()>,
}

impl FaultyApi {
    /// Puts itself between the world's servers and its cluster.
    pub fn serve(world: &mut World) -> Self {
        let cluster = world.cluster();
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let own: Value = serde_json::from_str(&read(cluster.server_kubeconfig())).unwrap();
        let path = world.path("faulty.conf");
        cluster.write_kubeconfig(
            &path,
            &format!("http://{}", listener.local_addr().unwrap()),
            own["users"][0]["user"].clone(),
        );
        let root = reqwest::Certificate::from_pem(cluster.ca.pem().as_bytes()).unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([root]).build().unwrap();
        let url = cluster.url.clone();
        let (fault, faults) = watch::channel(Fault::None);
        let calls = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&calls);
        let router = Router::new().fallback(async move |request: Request| {
            if !request.uri().query().is_some_and(|query| query.contains("watch=true") || query.contains("dryRun")) {
                seen.lock().unwrap().push(format!("{} {}", request.method(), request.uri().path()));
            }
            forward(&client, &url, request, faults).await
        });
        world.configure(json!({"kubernetes": {"kubeconfig": path}}));
        Self {
            fault,
            calls,
            _task: AbortOnDropHandle::new(RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() })),
        }
    }
}

async fn forward(client: &reqwest::Client, url: &str, request: Request, faults: watch::Receiver<Fault>) -> Response {
    let (head, body) = request.into_parts();
    let fault = *faults.borrow();
    let is_write = head.method != Method::GET;
    let is_watch = head.uri.to_string().contains("watch=true");
    let is_for_records = head.uri.path().ends_with("nodejoins");
    if fault == Fault::TooManyRequests {
        return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")], "Too many requests, please try again later.")
            .into_response();
    }
    let call = client.request(head.method, format!("{url}{}", head.uri)).headers(head.headers);
    let Ok(reply) = call.body(axum::body::to_bytes(body, usize::MAX).await.unwrap()).send().await else {
        return StatusCode::BAD_GATEWAY.into_response();
    };
    match fault {
        Fault::Slow => tokio::time::sleep(Duration::from_secs(9)).await,
        Fault::Sluggish => tokio::time::sleep(Duration::from_millis(1500)).await,
        _ => {}
    }
    let status = reply.status();
    let mut headers = reply.headers().clone();
    if fault == Fault::HidesDate {
        headers.insert("date", "hidden".parse().unwrap());
    }
    let chunks = futures::stream::unfold(Some((reply, faults)), move |state| async move {
        let (mut reply, mut faults) = state?;
        if fault == Fault::DropsReplies && is_write {
            return Some((Err(std::io::Error::other("cut")), None));
        }
        let expired = json!({"type": "ERROR", "object": {"kind": "Status", "status": "Failure", "reason": "Expired", "code": 410, "message": "too old"}});
        let chunk = tokio::select! {
            chunk = reply.chunk() => chunk.ok()??,
            _ = faults.wait_for(|fault| is_watch && *fault == Fault::ExpiresWatches) => return Some((Ok(Bytes::from(format!("{expired}\n"))), None)),
        };
        drop(faults.wait_for(|fault| !(is_watch && is_for_records) || *fault != Fault::HoldsRecords).await);
        Some((Ok(chunk), Some((reply, faults))))
    });
    (status, headers, Body::from_stream(chunks)).into_response()
}
