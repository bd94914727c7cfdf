//! The manual, against the programs. `docs/update` writes its generated parts anew.

mod cluster;
mod commands;
mod config;
mod links;
mod picture;

use std::path::{Path, PathBuf};

use crate::support::*;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn is_updating() -> bool {
    std::env::var_os("UPDATE_MANUAL").is_some()
}

/// Every file under a folder of the repository.
fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn pages() -> Vec<PathBuf> {
    let top = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"].map(|name| repository().join(name));
    files("docs".as_ref()).into_iter().filter(|path| path.extension().is_some_and(|it| it == "md")).chain(top).collect()
}

/// The contents of a page's code blocks in this language.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}
