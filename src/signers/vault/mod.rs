//! The `vault` signer: a CA whose key stays in Vault's transit engine.

mod api;
mod login;

use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use self::api::{Api, TokenRefusal, VaultPath};
use self::login::{AppRole, Login};
use super::remote::{self, KeyService, Scheme};
use super::signer::{KeyOutage, OwnCa, Signer, SignerSettings};
use crate::settings::{ConfigPath, Folder};
use crate::text::printable;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "VaultSettings")]
pub struct Settings {
    /// The key's certificate, and then any others up to the bundle.
    cert_file: ConfigPath,
    address: String,
    /// The CA of Vault's own TLS certificate, in place of the system's.
    ca_file: Option<ConfigPath>,
    namespace: Option<VaultPath>,
    /// Where the transit engine is mounted. It is `transit` by default.
    mount: Option<VaultPath>,
    key: VaultPath,
    /// The version that the certificate is for. It is 1 by default, so that rotating the key changes nothing here.
    key_version: Option<NonZeroU32>,
    /// A file with a token, which something else keeps valid.
    token_file: Option<ConfigPath>,
    app_role: Option<AppRole>,
}

struct TransitKey {
    api: Arc<Api>,
    login: Login,
    path: String,
    version: u32,
}

impl Settings {
    fn signer(&self, folder: &Folder) -> Result<Signer> {
        let ca_file = self.ca_file.as_ref().map(|file| file.at(folder));
        let key = TransitKey {
            api: Api::new(&self.address, ca_file.as_deref(), self.namespace.clone())?.into(),
            login: Login::new(self.token_file.as_ref(), self.app_role.as_ref(), folder)?,
            path: format!("{}/sign/{}", self.mount.as_ref().map_or("transit", VaultPath::as_str), self.key.as_str()),
            version: self.key_version.map_or(1, NonZeroU32::get),
        };
        remote::signer(&self.cert_file.at(folder), &format!("{}, in version {},", self.key.as_str(), key.version), key)
    }
}

#[async_trait]
impl SignerSettings for Settings {
    async fn build(&self, folder: &Folder, _: Option<&kube::Client>) -> Result<Signer> {
        self.signer(folder)
    }

    fn check(&self, folder: &Folder) -> Result<Option<OwnCa>> {
        self.signer(folder).map(|_| None)
    }

    fn cert_file(&self) -> Option<&ConfigPath> {
        Some(&self.cert_file)
    }
}

#[async_trait]
impl KeyService for TransitKey {
    async fn sign(&self, scheme: Scheme, message: &[u8]) -> Result<Vec<u8>, KeyOutage> {
        self.try_sign(scheme, message).await.map_err(|error| KeyOutage(printable(&format!("Vault: {error:#}"))))
    }
}

impl TransitKey {
    async fn try_sign(&self, scheme: Scheme, message: &[u8]) -> Result<Vec<u8>> {
        let request = json!({
            "input": BASE64_STANDARD.encode(message),
            "key_version": self.version,
            "hash_algorithm": if matches!(scheme, Scheme::P384Sha384) { "sha2-384" } else { "sha2-256" },
            // Vault's default for RSA is PSS. It ignores this for other keys.
            "signature_algorithm": "pkcs1v15",
        });
        let token = self.login.token(&self.api, None).await?;
        let reply = match self.api.post(&self.path, Some(&token), &request).await {
            // Vault gives the same answer for an expired token as for a missing permission.
            Err(error) if error.is::<TokenRefusal>() => {
                let token = self.login.token(&self.api, Some(&token)).await?;
                self.api.post(&self.path, Some(&token), &request).await
            }
            reply => reply,
        }?;
        // It has the form vault:VERSION:BASE64.
        let text = reply.pointer("/data/signature").and_then(Value::as_str).and_then(|text| text.rsplit(':').next());
        text.and_then(|text| BASE64_STANDARD.decode(text).ok()).context("its reply has no signature")
    }
}
