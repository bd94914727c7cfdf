//! The envelope of the proofs that kops's nodeup sends: a scheme, a space, and JSON in base64.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;

pub const AWS_HEADERS: &str = "x-aws-sts";
pub const AWS_URL: &str = "x-aws-sts-v2";
pub const GCE_TPM: &str = "x-gce-tpm";

/// Each scheme, and the authorizer that verifies it.
pub const SCHEMES: [(&str, &str); 3] = [(AWS_HEADERS, "aws-sts"), (AWS_URL, "aws-sts"), (GCE_TPM, "gce")];

/// Reads an `Authorization` header of this scheme. `T` must deny unknown fields, because kops-controller reads the same
/// token and matches its keys regardless of case.
pub fn decode<T: DeserializeOwned>(header: &str, scheme: &str) -> Option<T> {
    serde_json::from_slice(&BASE64_STANDARD.decode(header.strip_prefix(scheme)?.strip_prefix(' ')?).ok()?).ok()
}
