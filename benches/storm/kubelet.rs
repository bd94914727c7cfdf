//! What a machine does besides its join: it downloads the client, and its kubelet files CSRs and registers a Node.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use axum::http::Request;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;

use crate::full_sized_node;
use crate::measure::Row;
use crate::support::cluster::CSRS;
use crate::support::fleet::{self, Member};
use crate::support::storm::{AttemptError, Connection, Target};
use crate::support::*;

static KEY: LazyLock<Arc<dyn SigningKey>> = LazyLock::new(|| {
    let key = PrivateKeyDer::try_from(fleet::KEY.serialize_der()).unwrap();
    rustls::crypto::aws_lc_rs::sign::any_supported_type(&key).unwrap()
});

/// A Node as a kubelet registers it, before it has listed its images.
static NEW_NODE: LazyLock<Value> = LazyLock::new(|| with(&full_sized_node(0), json!({"status": {"images": null}})));

/// Why each step failed that a machine then repeated by itself.
#[derive(Default)]
pub struct Repeats(Mutex<Vec<String>>);

impl Repeats {
    /// Repeats the step after a fixed pause, until it works or is refused for good.
    pub async fn until_done<T>(
        &self,
        pause: u64,
        step: impl AsyncFn() -> Result<T, AttemptError>,
    ) -> Result<T, AttemptError> {
        for _ in 0..100 {
            match step().await {
                Err(AttemptError::Retry(why, _)) => self.0.lock().unwrap().push(why),
                outcome => return outcome,
            }
            tokio::time::sleep(Duration::from_secs(pause)).await;
        }
        Err(AttemptError::Final("a step failed 100 times".to_owned()))
    }

    /// Counts them among the row's retries, and says why in its notes.
    pub fn add_to(&self, row: &mut Row) {
        let mut counts = std::collections::BTreeMap::<String, usize>::new();
        self.0.lock().unwrap().iter().for_each(|why| *counts.entry(why.chars().take(60).collect()).or_default() += 1);
        row.retries += counts.values().sum::<usize>();
        row.notes.extend(counts.into_iter().map(|(why, count)| format!("{count} times {why}")));
    }
}

/// Downloads `node-join` as the user data's curl does, at this many bytes a second at most.
pub async fn download(server: &Target, source: &str, speed: Option<f64>) -> Result<(), AttemptError> {
    let request = Request::get(format!("/v1/node-join/{}", std::env::consts::ARCH)).header("accept-encoding", "gzip");
    let mut connection = server.connect(source).await?;
    let reply = connection.send(request, "", String::new()).await?;
    match reply.status().as_u16() {
        200 => {}
        429 => return Err(AttemptError::Retry("a download was told to wait".to_owned(), Duration::ZERO)),
        status => return Err(AttemptError::Final(format!("a download got {status}"))),
    }
    let (start, mut bytes) = (tokio::time::Instant::now(), 0);
    let mut chunks = reply.into_body().into_data_stream();
    while let Some(chunk) = chunks.next().await {
        bytes += chunk.map_err(|_| AttemptError::Final("a download was cut".to_owned()))?.len();
        if let Some(speed) = speed {
            tokio::time::sleep_until(start + Duration::from_secs_f64(bytes as f64 / speed)).await;
        }
    }
    Ok(())
}

pub async fn connect(api: &Target, it: &Member, certificate: &str) -> Result<Connection, AttemptError> {
    api.presenting(certificate, KEY.clone()).connect(&it.instance.address).await
}

pub async fn register(api: &Target, it: &Member, certificate: &str) -> Result<Value, AttemptError> {
    let own = json!({"metadata": {"name": it.instance.dns_name}, "spec": {"providerID": it.instance.provider_id()}});
    connect(api, it, certificate).await?.post("/api/v1/nodes", "", &with(&NEW_NODE, own)).await
}

/// Files a CSR for a client certificate, and watches it until it is approved and signed.
pub async fn request_certificate(mut connection: Connection, it: &Member, token: &str) -> Result<String, AttemptError> {
    let spec = json!({
        "request": BASE64_STANDARD.encode(text(&it.request["clientCsr"])), "usages": ["digital signature", "client auth"],
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
    });
    let filed = connection.post(CSRS, token, &json!({"metadata": {"generateName": "csr-"}, "spec": spec})).await?;
    let name = text(&filed["metadata"]["name"]);
    // A kubelet too watches the same request again after a break.
    for _ in 0..100 {
        let watch = format!("{CSRS}?watch=true&fieldSelector=metadata.name%3D{name}&resourceVersion=0");
        let mut chunks = connection.open(&watch, token, String::new()).await?.into_body().into_data_stream();
        let mut seen = String::new();
        while let Some(chunk) = chunks.next().await {
            seen += &String::from_utf8_lossy(&chunk?);
            while let Some(end) = seen.find('\n') {
                let line: String = seen.drain(..=end).collect();
                if line.contains("\"Denied\"") {
                    return Err(AttemptError::Final("the CSR was denied".to_owned()));
                } else if line.contains("\"Approved\"") && line.contains("\"certificate\":") {
                    let event: Value = serde_json::from_str(&line).unwrap();
                    let pem = BASE64_STANDARD.decode(text(&event["object"]["status"]["certificate"])).unwrap();
                    return Ok(String::from_utf8(pem).unwrap());
                }
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Err(AttemptError::Final("the watch kept ending".to_owned()))
}
