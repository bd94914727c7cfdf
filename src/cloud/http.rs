//! Calls to clouds and other services that have no SDK here.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::header::HeaderMap;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, Response, StatusCode, Url};

use crate::pki;
use crate::telemetry::metrics::METRICS;
use crate::wire::is_loopback;

/// Starts to build an HTTP client that honours the proxy variables. It follows no redirect, because we trust an answer
/// only from the host that we asked.
pub fn client() -> ClientBuilder {
    Client::builder()
        .redirect(Policy::none())
        .timeout(Duration::from_secs(5))
        .user_agent(concat!("node-authorizer/", env!("CARGO_PKG_VERSION")))
}

/// Makes the client trust only the CAs in this file, if there is one.
pub fn trusting(client: ClientBuilder, ca_file: Option<&Path>) -> Result<ClientBuilder> {
    let Some(file) = ca_file else { return Ok(client) };
    trusting_only(client, &pki::read_certificates(file)?)
}

pub fn trusting_only(client: ClientBuilder, cas: &[pki::Certificate]) -> Result<ClientBuilder> {
    let cas: Result<Vec<_>, _> = cas.iter().map(|der| Certificate::from_der(der)).collect();
    Ok(client.tls_certs_only(cas?))
}

/// Whether keys or facts may be fetched from a URL: it is HTTPS, or never leaves this host.
pub fn is_trustworthy(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(is_loopback))
}

/// Makes a call to a cloud's `api`, and counts it in the metrics. The body may have up to `limit` bytes.
pub async fn call(api: &'static str, request: RequestBuilder, limit: usize) -> Result<(StatusCode, String)> {
    call_with_headers(api, request, limit).await.map(|(status, _, body)| (status, body))
}

pub async fn call_with_headers(
    api: &'static str,
    request: RequestBuilder,
    limit: usize,
) -> Result<(StatusCode, HeaderMap, String)> {
    let reply = async {
        let mut response = request.send().await?;
        anyhow::Ok((response.status(), std::mem::take(response.headers_mut()), text(response, limit).await?))
    };
    let reply = reply.await;
    METRICS.count_cloud_call(api, reply.as_ref().ok().map(|(status, _, body)| (status.as_u16(), body.as_bytes())));
    reply
}

/// The body as text, of at most `limit` bytes.
pub async fn text(response: Response, limit: usize) -> Result<String> {
    Ok(String::from_utf8_lossy(&bytes(response, limit).await?).into_owned())
}

pub async fn bytes(mut response: Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= limit, "the reply is larger than {limit} bytes");
    }
    Ok(body)
}
