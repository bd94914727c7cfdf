//! Where a server's config comes from, and how to load it again.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::file::Config;
use super::helm::HelmConfig;
use super::source::read_file;
use crate::settings::Folder;

pub enum Origin {
    File(PathBuf),
    /// The text of a config that was made from flags. Its paths are absolute.
    Generated(String),
}

impl Origin {
    pub fn folder(&self) -> Arc<Folder> {
        match self {
            Self::File(path) => Folder::of(path),
            Self::Generated(_) => Arc::default(),
        }
    }

    /// `folder` notes every file that is read for this config, even if it turns out to be bad.
    pub fn load(&self, folder: &Arc<Folder>) -> Result<Config> {
        let mut config = match self {
            Self::File(path) => {
                let text = read_file(path)?;
                let config = Config::parse(&text).map_err(|error| match HelmConfig::find_in(&text) {
                    Ok(None) => error,
                    _ => anyhow!("it holds the chart's values or manifests, and this command needs a config file"),
                });
                config.with_context(|| path.display().to_string())
            }
            Self::Generated(text) => Config::parse(text),
        }?;
        config.folder = Arc::clone(folder);
        config.is_generated = matches!(self, Self::Generated(_));
        Ok(config)
    }
}
