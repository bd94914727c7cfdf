//! Reads kubeconfigs as kubectl does. The library is stricter in a few ways that people's files run into.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use secrecy::ExposeSecret;

use crate::text::quoted;

/// Whether the user has a kubeconfig, or has said where one should be.
pub fn is_available() -> bool {
    std::env::var_os("KUBECONFIG").is_some() || default_paths().iter().any(|path| path.exists())
}

/// The connection of a context, or of the current one.
pub async fn load(path: Option<&Path>, context: Option<String>) -> Result<Config> {
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    let config = Config::from_custom_kubeconfig(read(path)?, &options).await?;
    let url = &config.cluster_url;
    ensure!(url.host().is_some_and(|host| !host.is_empty()), "its server {} has no host", quoted(&url.to_string()));
    Ok(config)
}

/// Reads one file, or else merges those of `KUBECONFIG` that exist.
pub fn read(path: Option<&Path>) -> Result<Kubeconfig> {
    let mut paths = path.map_or_else(default_paths, |path| vec![path.to_owned()]);
    // If none exists, the first is kept, so that the error names it.
    if paths.iter().any(|path| path.exists()) {
        paths.retain(|path| path.exists());
    }
    ensure!(!paths.is_empty(), "there is none");
    let mut merged = Kubeconfig::default();
    for path in paths {
        let file = Kubeconfig::read_from(&path).map_err(|error| match error {
            KubeconfigError::ReadConfig(error, _) => anyhow!("{error}"),
            // The parser quotes the lines around an error, and they can hold a token or a key.
            _ => anyhow!("it is not a valid kubeconfig; `kubectl config view` can say why"),
        });
        merged = file.and_then(|file| Ok(merged.merge(file)?)).with_context(|| path.display().to_string())?;
    }
    normalize(&mut merged);
    Ok(merged)
}

fn default_paths() -> Vec<PathBuf> {
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let mut paths: Vec<PathBuf> = std::env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect();
    if paths.is_empty() {
        paths.extend(std::env::home_dir().map(|home| home.join(".kube/config")));
    }
    paths
}

/// Joins base64 that is broken into lines, and gives a server with no scheme `https://`.
fn normalize(config: &mut Kubeconfig) {
    let joined = |base64: &str| base64.split_whitespace().collect::<String>();
    for cluster in config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.certificate_authority_data = cluster.certificate_authority_data.as_deref().map(joined);
        if let Some(server) = cluster.server.as_mut().filter(|server| !server.contains("://")) {
            server.insert_str(0, "https://");
        }
    }
    for user in config.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        user.client_certificate_data = user.client_certificate_data.as_deref().map(joined);
        user.client_key_data = user.client_key_data.as_ref().map(|key| joined(key.expose_secret()).into());
    }
}
