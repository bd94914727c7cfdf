//! The proof's format. `docs/reference/no-cloud.md` shows how to make one with openssl.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Proof {
    /// An ECDSA P-256 key: its SubjectPublicKeyInfo, in base64.
    pub public_key: String,
    /// That key's signature over the request's binding: DER, in base64.
    pub signature: String,
    #[serde(default)]
    pub description: String,
}
