//! The connection to the API server.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use kube::{Client, Config};

use super::kubeconfig;

/// A watch is renewed this often, which bounds how long a dead connection goes unnoticed.
pub const WATCH_SECONDS: u32 = 50;

/// The server's connection: a kubeconfig's, or that of the pod's service account.
pub async fn server_config(kubeconfig: Option<&Path>) -> anyhow::Result<Config> {
    match kubeconfig {
        Some(path) => load(path).await.context("kubernetes.kubeconfig"),
        None => Config::incluster().context("outside a pod, set kubernetes.kubeconfig or standalone.ledgerFile"),
    }
}

/// Makes a client from a kubeconfig's current context.
pub async fn connect_with(path: &Path) -> anyhow::Result<Client> {
    client(load(path).await?)
}

async fn load(path: &Path) -> anyhow::Result<Config> {
    kubeconfig::load(Some(path), None).await.with_context(|| format!("cannot use {}", path.display()))
}

/// The connection that kubectl would use.
pub async fn user_config(kubeconfig: Option<&Path>, context: Option<String>) -> anyhow::Result<Config> {
    match Config::incluster() {
        Ok(config) if kubeconfig.is_none() && !kubeconfig::is_available() => Ok(config),
        _ => kubeconfig::load(kubeconfig, context).await.context("cannot use the kubeconfig"),
    }
}

pub fn client(mut config: Config) -> anyhow::Result<Client> {
    // A create that is retried behind our back can conflict with itself.
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(5));
    config.read_timeout = Some(Duration::from_secs(u64::from(WATCH_SECONDS) + 10));
    Client::try_from(config).context("cannot set up the Kubernetes client")
}
