//! The `server` flags of the node-authorizer that kops shipped until 1.19, turned into a config.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::config::Origin;
use crate::net::Listen;
use crate::protocols::kops_legacy::Authorizer;
use crate::text::duration;
use crate::text::quoted;

const FEATURES: [&str; 4] = ["verify-registration", "verify-ip", "verify-signature", "verify-iam-profile"];

// Every flag is plain text, and is parsed later. An environment variable that is meant for another program then cannot
// stop a server that has a config file.
#[derive(clap::Args)]
#[command(next_help_heading = "In place of --config, for the kops manifests")]
pub struct Flags {
    /// aws or alwaysallow
    #[arg(long, env, value_name = "NAME")]
    authorizer: Option<String>,

    /// The address and port
    #[arg(long, env, value_name = "ADDRESS", default_value = ":10443")]
    listen: String,

    /// The server's certificate; AWS's are in aws-certificates beside it
    #[arg(long, env, value_name = "FILE", default_value = "/certs/node-authorizer.pem")]
    tls_cert: String,

    /// The key of --tls-cert
    #[arg(long, env, value_name = "FILE", default_value = "/certs/node-authorizer-key.pem")]
    tls_private_key: String,

    /// The CA for mutual TLS
    #[arg(long, env, value_name = "FILE")]
    tls_client_ca: Option<String>,

    /// The common name that a client's certificate must have
    #[arg(long, env, value_name = "NAME", default_value = "node-authorizer-client")]
    client_common_name: String,

    /// The cluster's name
    #[arg(long, env, value_name = "NAME")]
    cluster_name: Option<String>,

    /// The tag that has the cluster's name
    #[arg(long, env, value_name = "KEY", default_value = "KubernetesCluster")]
    cluster_tag: String,

    /// A token's lifetime
    #[arg(long, env, value_name = "DURATION", default_value = "5m")]
    token_ttl: String,

    /// How long to wait for the TLS files
    #[arg(long, env, value_name = "DURATION", default_value = "1h")]
    certificate_ttl: String,

    /// How long a request may take
    #[arg(long, env, value_name = "DURATION", default_value = "15s")]
    authorization_timeout: String,

    /// verify-ip or verify-iam-profile; verify-registration and verify-signature are always on
    #[arg(long = "feature", value_name = "NAME[=BOOL]")]
    features: Vec<String>,
}

impl Flags {
    /// Waits for what the config depends on: the TLS files and, for aws, this server's own instance.
    pub async fn origin(&self) -> Result<Origin> {
        let authorizer =
            given(&self.authorizer).context("give --config FILE, or the kops flags, starting with --authorizer")?;
        let authorizer = <Authorizer as clap::ValueEnum>::from_str(authorizer, false).map_err(|_| {
            anyhow!("--authorizer: {} is not aws or alwaysallow; the others need --config", quoted(authorizer))
        })?;
        let cluster = given(&self.cluster_name).context("--cluster-name is required")?;
        Listen::try_from(self.listen.clone()).map_err(|why| anyhow!("--listen: {why}"))?;
        parse_duration("--token-ttl", &self.token_ttl)?;
        parse_duration("--authorization-timeout", &self.authorization_timeout)?;
        adopt_http_proxy()?;
        let features = self.features()?;

        let cert = absolute_path("--tls-cert", &self.tls_cert)?;
        let key = absolute_path("--tls-private-key", &self.tls_private_key)?;
        let client_ca = given(&self.tls_client_ca).map(|path| absolute_path("--tls-client-ca", path)).transpose()?;
        self.wait_for(&[&cert, &key].into_iter().chain(&client_ca).collect::<Vec<_>>()).await?;
        let tls = match &client_ca {
            Some(ca) => {
                json!({ "certFile": cert, "keyFile": key, "clientCaFile": ca, "clientCommonName": self.client_common_name })
            }
            None => json!({ "certFile": cert, "keyFile": key }),
        };
        let (settings, conditions, source) = match authorizer {
            Authorizer::Alwaysallow => (json!({}), json!({}), "any"),
            Authorizer::Aws => (
                json!({ "certificates": cert.with_file_name("aws-certificates") }),
                self.aws_conditions(cluster, features.contains(&"verify-iam-profile")).await?,
                if features.contains(&"verify-ip") { "instance" } else { "any" },
            ),
        };
        let name = authorizer.as_str();
        let config = json!({
            "apiVersion": "nodeauthorizer.dev/v1",
            "kind": "Config",
            // No kops route returns `apiServer` or `caFile`. The former still reserves kops' name for the API server.
            "cluster": { "name": cluster, "apiServer": format!("https://api.internal.{cluster}"), "caFile": client_ca.as_ref().unwrap_or(&cert) },
            "listen": self.listen,
            "tls": tls,
            "limits": { "joinTimeout": self.authorization_timeout },
            "kops": { "authorizer": name },
            "kubernetes": { "kubeconfig": kubeconfig() },
            "authorizers": { name: settings },
            "rules": [{ "name": "kops", "authorizer": name, "match": conditions, "sourceAddress": source, "tokenTtl": self.token_ttl }],
        });
        Ok(Origin::Generated(config.to_string()))
    }

    /// The features that are on. As in the original, the first mention of each counts.
    fn features(&self) -> Result<Vec<&str>> {
        let mut seen = Vec::new();
        let mut on = Vec::new();
        for feature in &self.features {
            let (name, value) = feature.split_once('=').unwrap_or((feature, "true"));
            ensure!(FEATURES.contains(&name), "--feature: {} is not one of {}", quoted(name), FEATURES.join(", "));
            let is_on = ["1", "t", "true"].contains(&value.to_ascii_lowercase().as_str());
            let is_off = ["0", "f", "false"].contains(&value.to_ascii_lowercase().as_str());
            ensure!(is_on || is_off, "--feature {name}: {} is not true or false", quoted(value));
            if is_off && matches!(name, "verify-signature" | "verify-registration") {
                tracing::warn!("--feature {name} cannot be turned off");
            }
            on.extend((is_on && !seen.contains(&name)).then_some(name));
            seen.push(name);
        }
        Ok(on)
    }

    async fn wait_for(&self, files: &[&PathBuf]) -> Result<()> {
        let is_zero = matches!(self.certificate_ttl.as_str(), "0" | "0s");
        let timeout =
            if is_zero { Duration::ZERO } else { parse_duration("--certificate-ttl", &self.certificate_ttl)? };
        let start = Instant::now();
        let mut has_warned = false;
        while let Some(missing) = files.iter().find(|file| !file.metadata().is_ok_and(|file| file.len() > 0)) {
            ensure!(
                start.elapsed() < timeout,
                "{} is still missing or empty after --certificate-ttl",
                missing.display()
            );
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(file = %missing.display(), "waiting for the TLS files");
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    #[cfg(feature = "aws")]
    async fn aws_conditions(&self, cluster: &str, checks_profile: bool) -> Result<Value> {
        let own = loop {
            match crate::protocols::kops_legacy::OwnInstance::find().await {
                Ok(own) => break own,
                Err(error) => {
                    tracing::warn!(cause = format!("{error:#}"), "waiting to learn this server's own instance")
                }
            }
            tokio::time::sleep(Duration::from_secs(3)).await;
        };
        let tags = json!({ &self.cluster_tag: cluster });
        let mut conditions = json!({ "account": own.account_id, "region": own.region, "vpc": own.vpc, "tags": tags });
        if let Some(conditions) = conditions.as_object_mut().filter(|_| checks_profile) {
            conditions.insert("instanceProfile".to_owned(), json!(format!("nodes.{cluster}")));
        }
        Ok(conditions)
    }

    #[cfg(not(feature = "aws"))]
    async fn aws_conditions(&self, _: &str, _: bool) -> Result<Value> {
        Err(anyhow!("this program was built without the feature `aws`"))
    }
}

/// Runs this program again with `HTTPS_PROXY` set, if only `http_proxy` is. The kops manifest sets just
/// `http_proxy=HOST:PORT`, which old versions of Go used for HTTPS too. The SDK reads the environment itself, and that
/// cannot be changed safely in a running process.
fn adopt_http_proxy() -> Result<()> {
    let set = |names: [&str; 2]| {
        names.into_iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    };
    let (Some(proxy), None) = (set(["http_proxy", "HTTP_PROXY"]), set(["https_proxy", "HTTPS_PROXY"])) else {
        return Ok(());
    };
    let proxy = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
    let mut again = std::process::Command::new(std::env::current_exe()?);
    Err(again.args(std::env::args_os().skip(1)).env("HTTPS_PROXY", proxy).exec())
        .context("cannot start again with HTTPS_PROXY")
}

fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

fn parse_duration(flag: &str, text: &str) -> Result<Duration> {
    duration::parse(text).map_err(|why| anyhow!("{flag}: {why}"))
}

fn absolute_path(flag: &str, path: &str) -> Result<PathBuf> {
    let path = std::path::absolute(Path::new(path)).with_context(|| flag.to_owned())?;
    ensure!(path.to_str().is_some(), "{flag}: the path is not UTF-8");
    Ok(path)
}

/// The first file in `KUBECONFIG`. If there is none, the server uses its pod's service account.
fn kubeconfig() -> Option<String> {
    std::env::var("KUBECONFIG").ok()?.split(':').find(|path| !path.is_empty()).map(str::to_owned)
}
