//! The wire format of the node-authorizer that kops shipped until 1.19.

use serde::{Deserialize, Serialize};

use crate::wire::Secret;

/// The caller's host name follows.
pub const PATH: &str = "/authorize";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Authorizer {
    Aws,
    Alwaysallow,
}

impl Authorizer {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Aws => "aws",
            Self::Alwaysallow => "alwaysallow",
        }
    }
}

/// The body for aws. For alwaysallow it is empty.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// The text served at `instance-identity/pkcs7`, in base64 once more.
    #[serde(rename = "Document", alias = "document")]
    pub document: Secret,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Registration {
    pub spec: Spec,
    pub status: Status,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Spec {
    pub node_name: String,
    pub remote_addr: String,
    /// The request's body, in base64.
    pub request: Option<Secret>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Status {
    pub allowed: bool,
    pub token: Secret,
    pub reason: String,
}
