//! Reads a join request off the wire. No error repeats a value, since it might be a secret in the wrong place.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Query;
use axum::http::request::Parts;
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::wire::{CredentialKind, JoinRequest, JoinSecret, Reason, Refusal};

const LARGEST_BODY: usize = 64 << 10;

pub async fn body(body: Body, patience: Duration) -> Result<String, Refusal> {
    let too_large = || Refusal::new(Reason::TooLarge, "The body is larger than 64 KiB.");
    if body.size_hint().lower() > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let cut_short = || Refusal::new(Reason::RequestTimeout, "The body did not arrive whole and in time. Try again.");
    let read = async {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| cut_short().because(error))?;
            if bytes.len() + chunk.len() > LARGEST_BODY {
                return Err(too_large());
            }
            bytes.extend_from_slice(&chunk);
        }
        String::from_utf8(bytes).map_err(|_| Refusal::malformed("The body is not UTF-8 text."))
    };
    tokio::time::timeout(patience, read).await.map_err(|_| cut_short())?
}

/// `POST /v1/join`. Unknown fields are ignored, because nodes and servers are upgraded at different times.
pub fn from_json(body: &str) -> Result<JoinRequest, Refusal> {
    let mut text = fields(body)?;
    Ok(JoinRequest {
        authorizer: text("authorizer")?.ok_or_else(|| Refusal::malformed("`authorizer` is required."))?,
        proof: text("proof")?.map(Into::into),
        node_name: text("nodeName")?,
        credential: match text("credential")?.as_deref() {
            None | Some("certificate") => CredentialKind::Certificate,
            Some("token") => CredentialKind::Token,
            Some(_) => return Err(Refusal::malformed("`credential` must be \"certificate\" or \"token\".")),
        },
        client_csr: text("clientCsr")?,
        serving_csr: text("servingCsr")?,
        join_secret: Some(join_secret("`joinSecret`", text("joinSecret")?.as_deref())?),
    })
}

/// `POST /v1/bind`.
pub fn secret_from_json(body: &str) -> Result<JoinSecret, Refusal> {
    join_secret("`joinSecret`", fields(body)?("joinSecret")?.as_deref())
}

/// Takes the string fields of a JSON object by name.
fn fields(body: &str) -> Result<impl FnMut(&str) -> Result<Option<String>, Refusal>, Refusal> {
    let mut fields: Map<String, Value> =
        serde_json::from_str(body.trim_start_matches('\u{feff}')).map_err(|error| {
            Refusal::malformed(format!(
                "The body is not a JSON object: see line {}, column {}.",
                error.line(),
                error.column()
            ))
        })?;
    Ok(move |name: &str| match fields.remove(name) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text).filter(|text| !text.is_empty())),
        Some(_) => Err(Refusal::malformed(format!("`{name}` must be a string."))),
    })
}

/// `POST /v1/kubeconfig/{authorizer}`.
pub fn from_parts(head: &Parts, body: &str) -> Result<JoinRequest, Refusal> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Parameters {
        node_name: Option<String>,
    }

    let Query(parameters): Query<Parameters> =
        Query::try_from_uri(&head.uri).map_err(|_| Refusal::malformed("The query may give `nodeName` once."))?;
    let secret = head.headers.get("join-secret").map(|value| str::from_utf8(value.as_bytes())).transpose();
    let secret = secret.map_err(|_| Refusal::malformed("The header Join-Secret is not UTF-8 text."))?;
    Ok(JoinRequest {
        authorizer: head.uri.path().rsplit('/').next().unwrap_or_default().to_owned(),
        proof: Some(body.to_owned().into()),
        node_name: parameters.node_name,
        credential: CredentialKind::Token,
        client_csr: None,
        serving_csr: None,
        join_secret: Some(join_secret("The header Join-Secret", secret)?),
    })
}

fn join_secret(place: &str, text: Option<&str>) -> Result<JoinSecret, Refusal> {
    let missing =
        || Refusal::malformed(format!("{place} is required: 16 to 256 random characters, saved before you ask."));
    text.ok_or_else(missing)?.parse().map_err(|why| Refusal::malformed(format!("{place}: {why}.")))
}
