//! Holds this build to what each earlier release stored and offered. Every folder here is one release's fixtures.
//!
//! Most tests turn a fixture and this build's output into sets of one-line facts. A build may add facts, but must
//! not lose any.

pub mod approvals;
pub mod command_line;
pub mod config;
pub mod ledger;
pub mod machines;
pub mod metrics;
pub mod node_files;
pub mod nodeup;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::support::*;

pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

type Facts = BTreeSet<String>;

/// The folder of each release.
fn releases() -> Vec<PathBuf> {
    let mut folders = entries(&Path::new(REPOSITORY).join("tests/released"));
    folders.retain(|path| path.is_dir());
    assert!(!folders.is_empty(), "there are no fixtures");
    folders
}

/// This fixture of each release that has one. Earlier releases lack those of later features.
fn saved_as(path: &str) -> Vec<PathBuf> {
    let fixtures: Vec<_> = releases().iter().map(|release| release.join(path)).filter(|it| it.exists()).collect();
    assert!(!fixtures.is_empty(), "no release has {path}");
    fixtures
}

/// The paths in a folder, which must not be empty.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty(), "{} is empty", folder.display());
    paths.sort();
    paths
}

fn stem(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

fn read_json(path: &Path) -> Value {
    serde_json::from_str(&read(path)).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Asserts that every fact of a fixture still holds.
#[track_caller]
fn assert_kept(fixture: &Path, released: &Facts, current: &Facts) {
    assert!(!released.is_empty(), "nothing was read from {}", fixture.display());
    let lost: Vec<_> = released.difference(current).collect();
    assert!(lost.is_empty(), "this build has lost or changed these, from {}: {lost:#?}", fixture.display());
}

/// Whether a list may gain items at its end.
#[derive(Clone, Copy, PartialEq)]
enum Lists {
    MayGrow,
    Fixed,
}

/// The path and value of every field in a document.
fn fields(path: &str, value: &Value, lists: Lists) -> Facts {
    let mut facts = Facts::new();
    match value {
        Value::Object(map) => {
            facts.insert(format!("{path} is a map"));
            facts.extend(map.iter().flat_map(|(key, value)| fields(&format!("{path}.{key}"), value, lists)));
        }
        Value::Array(list) => {
            if lists == Lists::Fixed {
                facts.insert(format!("{path} has {} items", list.len()));
            }
            for (index, item) in list.iter().enumerate() {
                facts.extend(fields(&format!("{path}[{index}]"), item, lists));
            }
        }
        _ => {
            facts.insert(format!("{path} = {value}"));
        }
    }
    facts
}

#[test]
fn this_build_has_a_version_of_its_own_and_the_chart_has_the_same() {
    let own = env!("CARGO_PKG_VERSION");
    for release in releases() {
        assert_ne!(read(release.join("version")).trim(), own, "{} has this version, so raise it", release.display());
    }
    let chart: Value = serde_saphyr::from_str(include_str!("../../charts/node-authorizer/Chart.yaml")).unwrap();
    assert_eq!([&chart["version"], &chart["appVersion"]], [own; 2]);
}
