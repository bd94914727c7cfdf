//! Where the admin's commands get the server's config: from a file, or from the cluster in which it runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use serde_json::json;

use super::cluster::Cluster;
use crate::config::helm::{AWS_FORMS, CONFIG_MAP};
use crate::config::{self, Config};
use crate::kube::call;

#[derive(clap::Args)]
pub struct Installation {
    #[command(flatten)]
    pub cluster: Cluster,

    // Other namespaces are not searched, since whoever may write to one could plant rules there.
    /// Where the chart is installed, for its ConfigMap
    #[arg(long, short, value_name = "NAME", global = true, default_value = "kube-system")]
    namespace: String,
}

/// A config in any of its forms.
pub struct Source {
    /// The source's name in messages.
    pub name: String,
    pub text: String,
    /// The file's path, or empty if the source is not a file.
    path: PathBuf,
}

impl Source {
    pub fn config(&self) -> Result<Config> {
        Config::from_any_form(&self.text, &self.path).with_context(|| self.name.clone())
    }
}

impl Installation {
    pub async fn config(&self, file: Option<&Path>) -> Result<Config> {
        self.read(file).await?.config()
    }

    /// Reads the file, or standard input for `-`. If no file is given, it reads the chart's ConfigMaps.
    pub async fn read(&self, file: Option<&Path>) -> Result<Source> {
        let (name, text) = match file {
            Some(path) if path != Path::new("-") => {
                let text = config::read_file(path)?;
                return Ok(Source { name: path.display().to_string(), text, path: path.to_owned() });
            }
            Some(_) => {
                let text = config::read(std::io::stdin()).context("cannot read standard input")?;
                ("standard input".to_owned(), text)
            }
            None => {
                let advice = "no config file is given, and the live one cannot be read (name a file, or give --config)";
                (format!("configmap {}/{CONFIG_MAP}", self.namespace), self.manifests().await.context(advice)?)
            }
        };
        Ok(Source { name, text, path: PathBuf::new() })
    }

    async fn manifests(&self) -> Result<String> {
        let api: Api<ConfigMap> = Api::namespaced(self.cluster.connect().await?, &self.namespace);
        let mut items = Vec::from_iter(call("get the chart's ConfigMap", api.get_opt(CONFIG_MAP)).await?);
        ensure!(
            items.iter().flat_map(|item| &item.data).any(|data| data.contains_key("config.yaml")),
            "{} has no ConfigMap {CONFIG_MAP} with a config.yaml; if the chart is elsewhere, give --namespace",
            self.namespace
        );
        for name in AWS_FORMS.map(|form| format!("{CONFIG_MAP}-aws-{form}")) {
            items.extend(call("get the AWS certificates' ConfigMap", api.get_opt(&name)).await?);
        }
        Ok(json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string())
    }
}

/// Reads a config file, the chart's values or its manifests.
pub fn read_config(path: &Path) -> Result<Config> {
    Config::from_any_form(&config::read_file(path)?, path).with_context(|| path.display().to_string())
}
