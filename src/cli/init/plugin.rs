//! `--plugin`: the values that a plug-in comes with, which declare its facts and its container.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::authorizers;
use crate::config;
use crate::machine::FactSchema;
use crate::system::files;

pub struct Plugin {
    /// The authorizer's block of the config.
    pub settings: Value,
    /// Absent if the plug-in runs somewhere else than in the server's pod.
    pub container: Option<Value>,
    pub schema: Arc<FactSchema>,
}

impl Plugin {
    pub fn read(path: &Path, authorizer: &str) -> Result<Self> {
        let values: Value = config::from_yaml(&files::read_text(path)?)?;
        let missing =
            || format!("it has no config.authorizers.{authorizer}; examples/hetzner/values.yaml shows the form");
        let settings = values.pointer(&format!("/config/authorizers/{authorizer}")).with_context(missing)?.clone();
        let all = authorizers::Settings::deserialize(serde_json::json!({ authorizer: settings }))?;
        let (_, schema) = all.enabled().catalog().find(authorizer).with_context(missing)?;
        Ok(Self { settings, container: values.get("plugin").cloned(), schema })
    }
}
