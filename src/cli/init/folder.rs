//! Writes `init`'s files. It replaces a file only with `--force`, or if the user agrees.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::questions::Questions;
use crate::cli::output::warn;
use crate::system::files::{self, PUBLIC};

pub const CLUSTER_API_FILE: &str = "kubeadm-config-template.yaml";
pub const KARPENTER_FILE: &str = "karpenter.yaml";
pub const KOPS_SPEC_FILE: &str = "kops-spec.yaml";
pub const KOPS_WEBHOOK_FILE: &str = "kops-webhook.yaml";
pub const AUTHORIZATION_FILE: &str = "webhook/authorization-config.yaml";
pub const PATCH_FILE: &str = "kubeadm-patch.yaml";

/// The files that only some runs write.
const OPTIONAL: [&str; 8] = [
    "main.tf",
    "user-data.yaml",
    CLUSTER_API_FILE,
    KARPENTER_FILE,
    KOPS_SPEC_FILE,
    KOPS_WEBHOOK_FILE,
    AUTHORIZATION_FILE,
    PATCH_FILE,
];

pub struct File {
    pub name: String,
    /// The file's line in the printed summary. A file with an empty description is not listed.
    pub description: String,
    pub contents: String,
}

impl File {
    pub fn new(name: &str, description: &str, contents: String) -> Self {
        Self { name: name.to_owned(), description: description.to_owned(), contents }
    }
}

/// Writes all the files, or none if one of them may not be replaced.
pub fn write(folder: &Path, all: &[File], force: bool, questions: &mut Questions) -> Result<()> {
    let differs = |file: &&File| {
        let path = folder.join(&file.name);
        path.symlink_metadata().is_ok() && !std::fs::read(path).is_ok_and(|old| old == file.contents.as_bytes())
    };
    let names: Vec<&str> = all.iter().filter(differs).map(|file| file.name.as_str()).collect();
    let problem = format!("{} has other contents in {}", folder.display(), names.join(", "));
    ensure!(
        names.is_empty() || force || questions.confirm(&format!("{problem}. Replace them?"))?,
        "{problem}; nothing was written. Give --upgrade to replace only the chart and the modules, \
         another --out, or --force. To add a pool, add a rule to values.yaml, as docs/tasks/change-rules.md shows"
    );
    for name in OPTIONAL.into_iter().filter(|name| all.iter().all(|file| file.name != *name)) {
        if folder.join(name).exists() {
            warn(format_args!("{} is left from before, and may not fit the new files", folder.join(name).display()));
        }
    }
    for name in names.iter().filter(|name| !name.starts_with("chart/") && !name.starts_with("modules/")) {
        keep(&folder.join(name))?;
    }
    all.iter().try_for_each(|file| files::update(&folder.join(&file.name), &file.contents, PUBLIC).map(drop))
}

/// Renames a file that the user may have edited, to a name that is free.
fn keep(path: &Path) -> Result<()> {
    let mut kept = path.with_added_extension("old");
    while kept.symlink_metadata().is_ok() {
        kept.add_extension("old");
    }
    std::fs::rename(path, &kept).with_context(|| format!("cannot keep {}", path.display()))?;
    warn(format_args!("the earlier file is kept as {}", kept.display()));
    Ok(())
}
