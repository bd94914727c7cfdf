//! What the ledger stores. Both stores hold the same JSON, and `charts/node-authorizer/crds/` is its schema.
//!
//! Every level keeps the fields that it does not know, so an older replica cannot erase a newer one's.

use std::borrow::Cow;

use jiff::Timestamp;
use k8s_openapi::ClusterResourceScope;
use kube::api::ObjectMeta;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::authorizers::Proven;
use crate::pki;
use crate::pki::sha256_hex;
use crate::wire::NodeName;

const TYPE: [(&str, &str); 2] = [("apiVersion", "nodeauthorizer.dev/v1"), ("kind", "NodeJoin")];

type Unknown = Map<String, Value>;

/// The record of one name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeJoin {
    #[serde(deserialize_with = "without_managed_fields")]
    pub metadata: ObjectMeta,
    pub spec: Record,
    /// `apiVersion` and `kind` are among these.
    #[serde(flatten)]
    rest: Unknown,
}

/// They are half of a record's size, and a write that leaves them out keeps them.
fn without_managed_fields<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    struct Metadata {
        #[serde(default, rename = "managedFields")]
        _managed_fields: IgnoredAny,
        #[serde(flatten)]
        rest: ObjectMeta,
    }
    Ok(Metadata::deserialize(from)?.rest)
}

impl NodeJoin {
    pub(super) fn new(name: &NodeName, spec: Record) -> Self {
        Self {
            metadata: ObjectMeta { name: Some(name.to_string()), ..ObjectMeta::default() },
            spec,
            rest: TYPE.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect(),
        }
    }

    pub fn has_our_kind(&self) -> bool {
        TYPE.iter().all(|(key, value)| self.rest.get(*key).and_then(Value::as_str) == Some(value))
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// The owner. Empty for a name that is only revoked or released, or that only keeps fingerprints.
    pub machine: String,
    /// Empty until an adopted node binds a secret.
    pub secret_hash: String,
    /// The owner joined with no secret, by the kops route, and has not used its token. It may ask again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_repeat: bool,
    /// The hashes of secrets that the admin has declared stolen.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub voided_secrets: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub joined_at: Option<Timestamp>,
    /// The object's generation at which this owner took the name over, if it had an earlier life.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owned_since_generation: Option<i64>,
    /// While this is set, a certificate for the name that we have never seen counts as the owner's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adopted_at: Option<Timestamp>,

    // These describe the latest join.
    pub authorizer: String,
    pub rule: String,
    pub provider_id: String,
    pub source_address: String,
    pub credential: String,
    pub proven: Proven,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_join_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub absent_since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gone_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked: Option<Change>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_until: Option<Timestamp>,

    /// Every certificate of the owner's that had not expired by the latest join.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub certificates: Vec<CertificateEntry>,
    /// The client certificates of earlier owners, and of earlier secrets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cut_off: Vec<CertificateEntry>,
    /// An earlier owner's certificates were never seen, so until then any certificate that is not on record may be its.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unknown_cut_off_until: Option<Timestamp>,
    /// The one token that may still be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<TokenEntry>,
    /// Kept until they expire, so that their Secrets are removed without our ever reading or listing Secrets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replaced_tokens: Vec<TokenEntry>,

    /// The admin's latest changes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Change>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Change {
    pub at: Timestamp,
    pub action: String,
    pub by: String,
    pub note: String,
    /// In the revocation of a name with no owner: its Node's provider ID.
    #[serde(rename = "providerId", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateEntry {
    /// `client`, `serving`, or `foreign` for one that another node of the name got.
    pub usage: String,
    /// Of the DER, as the API server reports it.
    pub sha256: String,
    pub serial: String,
    /// Instead of those two: the key of a certificate that has been approved, and may not be signed yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_from: Option<Timestamp>,
    pub expires_at: Timestamp,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl CertificateEntry {
    pub fn is_client(&self) -> bool {
        self.usage == "client"
    }

    pub fn of(der: &[u8], usage: &str) -> anyhow::Result<Self> {
        let certificate = pki::parse(der)?;
        let (serial, (valid_from, expires_at)) =
            (hex::encode(certificate.serial.to_bytes_be()), pki::validity(&certificate));
        Ok(Self {
            usage: usage.to_owned(),
            sha256: sha256_hex(der),
            serial,
            valid_from: Some(valid_from),
            expires_at,
            ..Self::default()
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenEntry {
    /// The public half, before the dot.
    pub id: String,
    pub expires_at: Timestamp,
    /// The one public key that this token may have certified, once a CSR has named it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_sha256: Option<String>,
    /// The Node's heartbeat when the key was pinned. Another one shows that the kubelet has its certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier_heartbeat: Option<Timestamp>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl kube::Resource for NodeJoin {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "NodeJoin".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "nodeauthorizer.dev".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "nodejoins".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
