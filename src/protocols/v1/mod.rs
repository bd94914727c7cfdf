//! `POST /v1/join`: our own protocol, in JSON. `docs/reference/protocol.md` is its contract.

use async_trait::async_trait;
use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value};

use super::pipeline::Pipeline;
use super::protocol::{Call, Protocol};
use crate::text::without_bom;
use crate::wire::{CredentialKind, JOIN_PATH, JoinRequest, JoinSecret, Refusal};

pub struct V1;

#[async_trait]
impl Protocol for V1 {
    fn path(&self) -> &'static str {
        JOIN_PATH
    }

    async fn serve(&self, call: Call, pipeline: &mut Pipeline<'_>) -> Result<Response, Refusal> {
        let request = read(call)?;
        Ok(Json(pipeline.join(request).await?).into_response())
    }
}

/// Unknown fields are ignored, because nodes and servers are upgraded at different times.
pub fn read(call: Call) -> Result<JoinRequest, Refusal> {
    let mut text = fields(&call.body)?;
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
        challenge_state: text("challengeState")?,
    })
}

/// Reads the body of `POST /v1/bind`.
pub fn secret_from_json(body: &str) -> Result<JoinSecret, Refusal> {
    join_secret("`joinSecret`", fields(body)?("joinSecret")?.as_deref())
}

/// Takes the string fields of a JSON object by name.
fn fields(body: &str) -> Result<impl FnMut(&str) -> Result<Option<String>, Refusal>, Refusal> {
    let mut fields: Map<String, Value> = serde_json::from_str(without_bom(body)).map_err(|error| {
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

/// `place` says where in the request the secret belongs.
pub(super) fn join_secret(place: &str, text: Option<&str>) -> Result<JoinSecret, Refusal> {
    let missing =
        || Refusal::malformed(format!("{place} is required: 16 to 256 random characters, saved before you ask."));
    text.ok_or_else(missing)?.parse().map_err(|why| Refusal::malformed(format!("{place}: {why}.")))
}
