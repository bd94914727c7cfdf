//! Writes the kubeconfigs that a kubelet starts with.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::secret::Secret;
use super::url::HttpsUrl;

/// A kubeconfig with which a kubelet asks for its first certificate.
pub fn with_token(api_server: &HttpsUrl, ca_bundle: &str, token: &Secret) -> Result<String> {
    render(api_server, ca_bundle, json!({ "token": token }))
}

/// A kubeconfig that follows the kubelet's rotation, given the path of `kubelet-client-current.pem`.
pub fn with_certificate(api_server: &HttpsUrl, ca_bundle: &str, path: &str) -> Result<String> {
    render(api_server, ca_bundle, json!({ "client-certificate": path, "client-key": path }))
}

fn render(api_server: &HttpsUrl, ca_bundle: &str, user: Value) -> Result<String> {
    let cluster = json!({ "server": api_server, "certificate-authority-data": BASE64_STANDARD.encode(ca_bundle) });
    Ok(serde_saphyr::to_string(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "cluster", "cluster": cluster }],
        "users": [{ "name": "kubelet", "user": user }],
        "contexts": [{ "name": "kubelet", "context": { "cluster": "cluster", "user": "kubelet" } }],
        "current-context": "kubelet",
    }))?)
}
