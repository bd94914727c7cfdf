//! Where the segments are kept: in the cluster, or for a standalone server, in a folder beside its ledger file.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kube::api::{DeleteParams, PartialObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

use super::segment::{NodeHistory, Segment, Series};
use crate::kube::{call, list_in_pages};
use crate::system::files::{self, PRIVATE};

#[derive(Clone)]
pub enum HistoryStore {
    Cluster(Client),
    Folder(PathBuf),
}

/// A segment's series and number.
pub type Key = (Series, u64);

impl HistoryStore {
    pub fn beside(ledger_file: &Path) -> Self {
        Self::Folder(ledger_file.with_added_extension("history"))
    }

    /// Every segment, with a text that changes whenever it does.
    pub(super) async fn list(&self) -> Result<BTreeMap<Key, String>> {
        match self {
            Self::Cluster(client) => {
                let keep =
                    |it: PartialObjectMeta<NodeHistory>| Series::parse(&it.name_any()).zip(it.resource_version());
                match list_in_pages("list the history", &Api::all(client.clone()), keep).await {
                    Err(error) if error.is_not_found() => bail!(
                        "the NodeHistory resource is not defined; run `kubectl apply -f charts/node-authorizer/crds/`"
                    ),
                    listed => Ok(listed?.into_iter().collect()),
                }
            }
            Self::Folder(folder) => {
                let entries = match fs::read_dir(folder) {
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeMap::new()),
                    entries => entries.with_context(|| format!("cannot read {}", folder.display()))?,
                };
                let keep = |it: fs::DirEntry| Series::parse(it.file_name().to_str()?).zip(version_of(&it.path()));
                Ok(entries.flatten().filter_map(keep).collect())
            }
        }
    }

    /// A segment with its version, if it exists.
    pub(super) async fn get(&self, (series, number): Key) -> Result<Option<(Segment, String)>> {
        let name = series.name(number);
        match self {
            Self::Cluster(client) => {
                let object = call("read the history", api(client).get_opt(&name)).await?;
                Ok(object.and_then(|object| Some((object.spec, object.metadata.resource_version?))))
            }
            Self::Folder(folder) => {
                let path = folder.join(name);
                let Some(version) = version_of(&path) else { return Ok(None) };
                // A file that is damaged counts as a segment whose entries cannot be read, which is reported as a gap.
                let damaged = |_| Segment { entries: "?".to_owned(), ..Segment::default() };
                let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
                Ok(Some((serde_json::from_slice(&bytes).unwrap_or_else(damaged), version)))
            }
        }
    }

    /// Replaces this version, or with none, creates the segment. Returns the new version, or `None` if another write came
    /// first.
    pub(super) async fn put(
        &self,
        (series, number): Key,
        segment: &Segment,
        version: Option<String>,
    ) -> Result<Option<String>> {
        let name = series.name(number);
        match self {
            Self::Cluster(client) => {
                let (api, params) = (api(client), PostParams::default());
                let mut object = NodeHistory::new(&name, segment.clone());
                object.metadata.resource_version = version;
                let written = match object.metadata.resource_version {
                    Some(_) => call("write the history", api.replace(&name, &params, &object)).await,
                    None => call("write the history", api.create(&params, &object)).await,
                };
                match written {
                    Err(error) if error.is_conflict() => Ok(None),
                    written => Ok(written?.metadata.resource_version),
                }
            }
            Self::Folder(folder) => {
                let (path, text) = (folder.join(name), serde_json::to_string(segment)?);
                tokio::task::spawn_blocking(move || {
                    if version_of(&path) != version {
                        return Ok(None);
                    }
                    files::write(&path, &text, PRIVATE).map(|()| version_of(&path))
                })
                .await?
            }
        }
    }

    pub(super) async fn delete(&self, (series, number): Key) -> Result<()> {
        let name = series.name(number);
        match self {
            Self::Cluster(client) => {
                match call("drop old history", api(client).delete(&name, &DeleteParams::default())).await {
                    Err(error) if !error.is_not_found() => Err(error.into()),
                    _ => Ok(()),
                }
            }
            Self::Folder(folder) => files::remove(&folder.join(name)).map(drop),
        }
    }
}

fn api(client: &Client) -> Api<NodeHistory> {
    Api::all(client.clone())
}

fn version_of(path: &Path) -> Option<String> {
    let file = path.metadata().ok()?;
    Some(format!("{} {:?}", file.len(), file.modified().ok()?))
}
