//! Reads kubeconfigs as kubectl does. The library is stricter in a few ways that people's files run into.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig, KubeconfigError, NamedCluster};
use secrecy::ExposeSecret;

use crate::pki;
use crate::system::files;
use crate::text::{odd_space, quoted};
use crate::wire::is_loopback;

/// Whether the user has a kubeconfig, or has said where one should be.
pub fn is_available() -> bool {
    std::env::var_os("KUBECONFIG").is_some() || default_paths().iter().any(|path| path.exists())
}

/// The connection of a context, or of the current one.
pub async fn load(path: Option<&Path>, context: Option<String>) -> Result<Config> {
    let file = read(path)?;
    let names_proxy =
        current_cluster(&file, context.as_deref()).and_then(|it| it.cluster.as_ref()?.proxy_url.as_ref()).is_some();
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    let mut config = Config::from_custom_kubeconfig(file, &options).await?;
    // A proxy from the environment cannot reach this host's loopback.
    if !names_proxy && config.cluster_url.host().is_some_and(is_loopback) {
        config.proxy_url = None;
    }
    check_client_certificate(&config.auth_info)?;
    let url = &config.cluster_url;
    ensure!(url.host().is_some_and(|host| !host.is_empty()), "its server {} has no host", quoted(&url.to_string()));
    Ok(config)
}

/// The cluster of a context, or of the current one.
pub fn current_cluster<'a>(file: &'a Kubeconfig, context: Option<&str>) -> Option<&'a NamedCluster> {
    let wanted = context.or(file.current_context.as_deref())?;
    let name = &file.contexts.iter().find(|context| context.name == wanted)?.context.as_ref()?.cluster;
    file.clusters.iter().find(|cluster| cluster.name == *name)
}

/// Names what rustls refuses in a certificate that kubectl takes. The library reports a file that cannot be read.
fn check_client_certificate(user: &AuthInfo) -> Result<()> {
    let chain = match (&user.client_certificate_data, &user.client_certificate) {
        (Some(data), _) => BASE64_STANDARD.decode(data).ok().and_then(|pem| pki::certificates(pem).ok()),
        (None, file) => file.as_ref().and_then(|file| pki::read_certificates(Path::new(file)).ok()),
    };
    chain.map_or(Ok(()), |chain| pki::check_version(&chain).context("its client certificate"))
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
            _ => {
                let why = files::read_text(&path)
                    .map_or_else(|error| Some(error.root_cause().to_string()), |it| odd_space(&it));
                anyhow!(
                    "it is not a valid kubeconfig; {}",
                    why.as_deref().unwrap_or("`kubectl config view` can say why")
                )
            }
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
        cluster.proxy_url.take_if(|url| url.is_empty());
        if let Some(server) = cluster.server.as_mut().filter(|server| !server.contains("://")) {
            server.insert_str(0, "https://");
        }
    }
    for user in config.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        user.client_certificate_data = user.client_certificate_data.as_deref().map(joined);
        user.client_key_data = user.client_key_data.as_ref().map(|key| joined(key.expose_secret()).into());
    }
}
