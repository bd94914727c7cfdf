//! Bootstrap tokens, and the Secrets that make them real. We never read or list a Secret.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret as KubeSecret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, Resource};

use crate::kube::csr::TOKEN_GROUP;
use crate::kube::{CallError, call};
use crate::ledger::{Claim, TokenEntry};
use crate::pki::random;
use crate::system::time::now_to_the_second;
use crate::wire::Secret;

/// A token that has no Secret and is on no record yet.
pub struct NewToken {
    entry: TokenEntry,
    secret: Secret,
}

impl NewToken {
    pub fn generate(ttl: Duration) -> anyhow::Result<Self> {
        let entry = TokenEntry {
            id: random_text(6)?,
            expires_at: now_to_the_second().checked_add(Duration::from_secs(ttl.as_secs()))?,
            ..TokenEntry::default()
        };
        Ok(Self { entry, secret: random_text(16)?.into() })
    }

    pub fn entry(&self) -> &TokenEntry {
        &self.entry
    }
}

#[derive(Clone)]
pub struct TokenSecrets(Api<KubeSecret>);

impl TokenSecrets {
    pub fn new(client: &Client) -> Self {
        Self(Api::namespaced(client.clone(), "kube-system"))
    }

    /// Makes the token work, and returns it whole.
    pub(super) async fn create(&self, token: &NewToken, claim: &Claim) -> Result<Secret, CallError> {
        let TokenEntry { id, expires_at, .. } = &token.entry;
        let data = [
            ("token-id", id.clone()),
            ("token-secret", token.secret.expose().to_owned()),
            ("expiration", expires_at.to_string()),
            ("usage-bootstrap-authentication", "true".to_owned()),
            ("auth-extra-groups", TOKEN_GROUP.to_owned()),
            ("description", format!("node-authorizer: good for the node {} alone", claim.name())),
        ];
        // The garbage collector then removes the Secret of a record that the admin deletes.
        let owner: Option<OwnerReference> = claim.record().owner_ref(&());
        let secret = KubeSecret {
            metadata: ObjectMeta {
                name: Some(secret_name(id)),
                labels: Some(BTreeMap::from([(
                    "app.kubernetes.io/managed-by".to_owned(),
                    "node-authorizer".to_owned(),
                )])),
                owner_references: Some(owner.into_iter().collect()),
                ..ObjectMeta::default()
            },
            type_: Some("bootstrap.kubernetes.io/token".to_owned()),
            string_data: Some(data.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()),
            ..KubeSecret::default()
        };
        call("create a token's Secret", self.0.create(&PostParams::default(), &secret)).await?;
        Ok(format!("{id}.{}", token.secret.expose()).into())
    }

    pub async fn remove(&self, id: &str) -> Result<(), CallError> {
        match call("delete a token's Secret", self.0.delete(&secret_name(id), &DeleteParams::default())).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }
}

fn secret_name(id: &str) -> String {
    format!("bootstrap-token-{id}")
}

/// Returns text that is uniform over `[a-z0-9]`. Bytes that would favour some characters are thrown away.
fn random_text(length: usize) -> anyhow::Result<String> {
    let mut text = String::new();
    while text.len() < length {
        text.extend(random::<32>()?.into_iter().filter_map(|byte| char::from_digit(u32::from(byte % 64), 36)));
    }
    text.truncate(length);
    Ok(text)
}
