//! Changes several files as one. The edits are saved first, so the next run can complete a change that was cut short.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::files::under;
use crate::system::files::{self, PRIVATE};
use crate::text::report;

/// This is a stored format: a later release may find the journal of this one.
#[derive(Serialize, Deserialize)]
pub struct Change {
    pub summary: String,
    pub edits: Vec<(String, Edit)>,
}

#[derive(Serialize, Deserialize)]
pub enum Edit {
    /// The text and the mode.
    Write(String, u32),
    Link(String),
    /// Adds `.old` to the name.
    MoveAside,
    Remove,
}

impl Edit {
    pub fn is_done(&self, path: &Path) -> bool {
        match self {
            Self::Write(text, _) => fs::read(path).is_ok_and(|old| old == text.as_bytes()),
            Self::Link(target) => fs::read_link(path).is_ok_and(|old| old == Path::new(target)),
            Self::MoveAside | Self::Remove => path.symlink_metadata().is_err(),
        }
    }
}

impl Change {
    pub fn commit(&self, root: &Path, journal: &str) -> Result<()> {
        files::write(&under(root, journal), &serde_json::to_string(self)?, PRIVATE)?;
        self.apply(root, journal)
    }

    /// Completes the change in `journal`, if there is one.
    pub fn resume(root: &Path, journal: &str) -> Result<()> {
        let path = under(root, journal);
        let Ok(json) = fs::read(&path) else { return Ok(()) };
        // Drop the parser's error, because it could quote a key.
        let change: Self =
            serde_json::from_slice(&json).ok().with_context(|| format!("{} is damaged; remove it", path.display()))?;
        for (path, _) in &change.edits {
            under(root, path).parent().into_iter().for_each(files::remove_unfinished);
        }
        change.apply(root, journal).context("cannot complete what an earlier run began")?;
        report(format_args!("node-join: completed what an earlier run began: {}", change.summary));
        Ok(())
    }

    fn apply(&self, root: &Path, journal: &str) -> Result<()> {
        for (path, edit) in self.edits.iter().map(|(path, edit)| (under(root, path), edit)) {
            match edit {
                _ if edit.is_done(&path) => {}
                Edit::Write(text, mode) => files::write(&path, text, *mode)?,
                Edit::Link(target) => files::link(&path, target)?,
                Edit::Remove => _ = files::remove(&path)?,
                Edit::MoveAside => fs::rename(&path, path.with_added_extension("old"))
                    .with_context(|| format!("cannot move {}", path.display()))?,
            }
        }
        files::remove(&under(root, journal)).map(drop)
    }
}
