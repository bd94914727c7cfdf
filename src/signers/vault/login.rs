//! Gets a Vault token. Neither way needs Kubernetes, so both work while its API server is down.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Api, LoginRefusal, VaultPath};
use crate::cloud::cache::Cache;
use crate::settings::{ConfigPath, Folder};
use crate::system::files;
use crate::wire::Secret;

/// The least time between two logins with one secret. Vault keeps a token for each.
const PAUSE: Duration = Duration::from_secs(2);

/// By default, Vault locks a role out for every replica after five refused logins that are less than 15 minutes apart.
/// However the tries of up to four replicas fall within this time, two of them are far enough apart to reset that count.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_mins(61);

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AppRole {
    role_id: String,
    secret_id_file: ConfigPath,
    /// Where the method is mounted. It is `approle` by default.
    mount: Option<VaultPath>,
}

pub struct Login {
    /// The token, or with AppRole the secret ID. It is read at each login, so replacing it needs no reload.
    secret_file: PathBuf,
    /// The role's ID, and the path at which to log in.
    app_role: Option<(String, String)>,
    cache: Cache<LoginAttempt>,
}

#[derive(Clone)]
struct LoginAttempt {
    secret: Secret,
    outcome: Result<Secret, String>,
    /// The same secret is not sent again for this long.
    pause: Duration,
}

impl Login {
    pub fn new(token_file: Option<&ConfigPath>, app_role: Option<&AppRole>, folder: &Folder) -> Result<Self> {
        let (secret_file, app_role) = match (token_file, app_role) {
            (Some(file), None) => (file, None),
            (None, Some(AppRole { role_id, secret_id_file, mount })) => {
                let path = format!("auth/{}/login", mount.as_ref().map_or("approle", VaultPath::as_str));
                (secret_id_file, Some((role_id.clone(), path)))
            }
            _ => bail!("give one of tokenFile and appRole"),
        };
        Ok(Self { secret_file: secret_file.unwatched(folder), app_role, cache: Cache::new(Duration::ZERO) })
    }

    /// The latest token, or a new one if that is the one that Vault has `refused`.
    pub async fn token(&self, api: &Arc<Api>, refused: Option<&Secret>) -> Result<Secret> {
        if let Some(LoginAttempt { outcome: Ok(token), .. }) = self.cache.latest()
            && refused.is_none_or(|refused| refused.expose() != token.expose())
        {
            return Ok(token);
        }
        let secret = read_secret(&self.secret_file)?;
        let stands = |latest: &LoginAttempt, age| latest.secret.expose() == secret.expose() && age < latest.pause;
        let start = || attempt(Arc::clone(api), self.app_role.clone(), secret.clone());
        self.cache.get(stands, start).await.outcome.map_err(|cause| anyhow!(cause))
    }
}

async fn attempt(api: Arc<Api>, app_role: Option<(String, String)>, secret: Secret) -> LoginAttempt {
    let log_in = async {
        let Some((role_id, path)) = &app_role else { return Ok(secret.clone()) };
        let reply = api.post(path, None, &json!({ "role_id": role_id, "secret_id": secret })).await?;
        let token = reply.pointer("/auth/client_token").and_then(Value::as_str).context("its reply has no token")?;
        anyhow::Ok(token.to_owned().into())
    };
    let outcome = log_in.await;
    let (pause, advice) = match &outcome {
        Err(error) if error.is::<LoginRefusal>() => {
            (PAUSE_AFTER_REFUSAL, "; it is tried again in an hour, or once its file changes or the server restarts")
        }
        _ => (PAUSE, ""),
    };
    LoginAttempt { secret, outcome: outcome.map_err(|error| format!("cannot log in: {error:#}{advice}")), pause }
}

fn read_secret(path: &Path) -> Result<Secret> {
    let text = files::read_text(path)?;
    let secret = text.trim();
    let is_one_word = !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_one_word, "{} must hold the secret and nothing else", path.display());
    Ok(secret.to_owned().into())
}
