//! Reads the two tokens with which kops's nodeup proves itself on AWS.
//!
//! kops-controller sends a token's headers or URL to STS as they are, and we build our own call from its parts. The two
//! calls are the same only if the token has nothing else in it, so any other header or parameter is refused.

use std::collections::BTreeMap;

use axum::extract::Query;
use axum::http::Uri;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::call::{ALGORITHM, Call, Form, NODEUP_CONTENT_TYPE, NODEUP_PRESIGNED, NODEUP_SIGNED};
use super::signed_call::Proof;
use crate::authorizers::nodeup_token::{self, AWS_HEADERS, AWS_URL};
use crate::wire::Refusal;

/// The headers of a signed POST.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Headers {
    #[serde(rename = "Authorization")]
    authorization: [String; 1],
    #[serde(rename = "Content-Type")]
    content_type: [String; 1],
    #[serde(rename = "X-Amz-Date")]
    date: [String; 1],
    #[serde(rename = "X-Amz-Security-Token")]
    session_token: [String; 1],
    /// We hash the body ourselves, and STS checks the signature over that.
    #[serde(rename = "X-Kops-Request-Sha")]
    _body_hash: [IgnoredAny; 1],
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PresignedCall {
    url: String,
    method: String,
    headers: PresignedHeaders,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PresignedHeaders {
    #[serde(rename = "Host")]
    host: [String; 1],
    #[serde(rename = "X-Kops-Request-Sha")]
    _body_hash: [IgnoredAny; 1],
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameters {
    #[serde(rename = "Action")]
    action: String,
    #[serde(rename = "Version")]
    version: String,
    #[serde(rename = "X-Amz-Algorithm")]
    algorithm: String,
    #[serde(rename = "X-Amz-Credential")]
    credential: String,
    #[serde(rename = "X-Amz-Date")]
    date: String,
    #[serde(rename = "X-Amz-Expires")]
    expires: Option<u32>,
    #[serde(rename = "X-Amz-Security-Token")]
    session_token: String,
    #[serde(rename = "X-Amz-SignedHeaders")]
    signed_headers: String,
    #[serde(rename = "X-Amz-Signature")]
    signature: String,
}

/// `header` is the whole value of the request's `Authorization`.
pub fn read(header: &str) -> Result<Call, Refusal> {
    let read = nodeup_token::decode(header, AWS_HEADERS)
        .and_then(from_headers)
        .or_else(|| nodeup_token::decode(header, AWS_URL).and_then(from_url));
    let why = "it is not the GetCallerIdentity call that nodeup signs with an instance's role";
    let (proof, form) = read.ok_or_else(|| Refusal::invalid_proof(why))?;
    Call::new(proof, form)
}

fn from_headers(headers: Headers) -> Option<(Proof, Form)> {
    let Headers { authorization: [authorization], date: [date], session_token: [session_token], .. } = headers;
    let parts = authorization.strip_prefix(ALGORITHM)?.strip_prefix(" Credential=")?;
    let (credential, signature) = parts.split_once(&format!(", SignedHeaders={NODEUP_SIGNED}, Signature="))?;
    let mut proof = unsigned_proof(credential, date, session_token)?;
    // This token does not name the host that it was signed for. kops-controller sends it to the usual one.
    let [usual_host, _] = proof.endpoints().1;
    proof.signatures.insert(usual_host, signature.to_owned().into());
    (headers.content_type == [NODEUP_CONTENT_TYPE]).then_some((proof, Form::NodeupPost))
}

fn from_url(PresignedCall { url, method, headers }: PresignedCall) -> Option<(Proof, Form)> {
    let [host] = headers.host;
    let Query::<Parameters>(given) = Query::try_from_uri(&url.parse::<Uri>().ok()?).ok()?;
    let is_expected = method == "GET"
        && url.starts_with(&format!("https://{host}/?"))
        && given.action == "GetCallerIdentity"
        && given.version == "2011-06-15"
        && given.algorithm == ALGORITHM
        && given.signed_headers == NODEUP_PRESIGNED;
    let mut proof = unsigned_proof(&given.credential, given.date, given.session_token)?;
    proof.signatures.insert(host, given.signature.into());
    is_expected.then_some((proof, Form::NodeupPresigned { expires: given.expires }))
}

/// `credential` is the access key's ID and its scope, as in `KEY/20260101/eu-west-1/sts/aws4_request`.
fn unsigned_proof(credential: &str, date: String, session_token: String) -> Option<Proof> {
    let (key, scope) = credential.split_once('/')?;
    let proof = Proof {
        region: scope.split('/').nth(1)?.to_owned(),
        access_key_id: key.to_owned(),
        session_token: session_token.into(),
        date,
        signatures: BTreeMap::new(),
    };
    (proof.scope().join("/") == scope).then_some(proof)
}
