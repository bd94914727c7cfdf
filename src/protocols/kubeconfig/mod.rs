//! `POST /v1/kubeconfig/{authorizer}`: for curl. The body is the proof, and the reply is a bootstrap kubeconfig.

use anyhow::Context;
use async_trait::async_trait;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::pipeline::{Pipeline, unwritable};
use super::protocol::{Call, Protocol};
use super::v1::join_secret;
use crate::wire::{CredentialKind, JoinReply, JoinRequest, Refusal, kubeconfig};

pub struct Kubeconfig;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Parameters {
    node_name: Option<String>,
}

#[async_trait]
impl Protocol for Kubeconfig {
    fn path(&self) -> &'static str {
        "/v1/kubeconfig/{authorizer}"
    }

    async fn serve(&self, call: Call, pipeline: &mut Pipeline<'_>) -> Result<Response, Refusal> {
        let request = read(call)?;
        write(&pipeline.join(request).await?).map_err(unwritable)
    }
}

pub fn read(Call { head, body, .. }: Call) -> Result<JoinRequest, Refusal> {
    let Query(parameters): Query<Parameters> =
        Query::try_from_uri(&head.uri).map_err(|_| Refusal::malformed("The query may give `nodeName` once."))?;
    let secret = head.headers.get("join-secret").map(|value| str::from_utf8(value.as_bytes())).transpose();
    let secret = secret.map_err(|_| Refusal::malformed("The header Join-Secret is not UTF-8 text."))?;
    Ok(JoinRequest {
        authorizer: head.uri.path().rsplit('/').next().unwrap_or_default().to_owned(),
        proof: Some(body.into()),
        node_name: parameters.node_name,
        credential: CredentialKind::Token,
        join_secret: Some(join_secret("The header Join-Secret", secret)?),
        ..JoinRequest::default()
    })
}

fn write(reply: &JoinReply) -> anyhow::Result<Response> {
    let token = reply.token.as_ref().context("no token was issued")?;
    let taints = reply.kubelet.iter().flat_map(|kubelet| &kubelet.taints);
    let taints: Vec<_> = taints.map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect)).collect();
    let headers = [
        ("content-type", "application/yaml"),
        ("node-name", reply.node_name.as_str()),
        ("provider-id", reply.provider_id.as_str()),
        ("node-taints", &taints.join(",")),
    ];
    Ok((headers, kubeconfig::with_token(&reply.api_server, &reply.ca_bundle, token)?).into_response())
}
