//! Kinds of value that recur in the config file, and errors that say which key they are about.

mod problem;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Read;
use std::marker::PhantomData;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ipnet::IpNet;
use parking_lot::Mutex;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use tempfile::TempDir;

pub(crate) use self::problem::ensure_at;
pub use self::problem::{AtKey, PathStep, SettingProblem};
use crate::pki::sha256_hex;
use crate::system::files;
use crate::text::duration;
use crate::text::quoted;

/// How much of a file is hashed to detect a change. It is more than any file that a config can use.
const LARGEST_COMPARED: u64 = 5 << 20;

/// A path that cannot be used without saying which folder a relative one starts at.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct ConfigPath(PathBuf);

impl ConfigPath {
    /// The path of a file that is about to be read, and whose change should cause a reload.
    pub fn at(&self, folder: &Folder) -> PathBuf {
        let path = self.unwatched(folder);
        folder.note(&path);
        path
    }

    pub fn unwatched(&self, folder: &Folder) -> PathBuf {
        let path = folder.path.join(&self.0);
        let copy = folder.copies.as_ref().map(|copies| copies.path().join(path.strip_prefix("/").unwrap_or(&path)));
        copy.filter(|copy| copy.exists()).unwrap_or(path)
    }
}

/// A config file's folder, and a hash of each file from just before it was read.
#[derive(Debug, Default)]
pub struct Folder {
    path: PathBuf,
    seen: Mutex<BTreeMap<PathBuf, String>>,
    /// If the config runs in a pod, this holds local copies of the pod's files that we know, under their paths in the
    /// pod.
    copies: Option<TempDir>,
}

impl Folder {
    pub fn of(config_file: &Path) -> Arc<Self> {
        let folder = Self { path: config_file.parent().unwrap_or(Path::new("")).to_owned(), ..Self::default() };
        folder.note(config_file);
        Arc::new(folder)
    }

    /// Stands in for the folder `path` in a pod. `pod_files` are the contents of the pod's files, by absolute path.
    pub fn in_pod(path: &str, pod_files: &BTreeMap<String, String>) -> anyhow::Result<Arc<Self>> {
        let copies = tempfile::tempdir().context("cannot make a temporary folder")?;
        for (path, contents) in pod_files {
            files::write(&copies.path().join(path.trim_start_matches('/')), contents, files::PRIVATE)?;
        }
        Ok(Arc::new(Self { path: path.into(), seen: Mutex::default(), copies: Some(copies) }))
    }

    /// Whether the config runs in a pod, whose keys and cloud credentials are not available here.
    pub fn is_in_pod(&self) -> bool {
        self.copies.is_some()
    }

    /// Puts the pod's paths in a message, in place of those of their copies.
    pub fn as_in_pod(&self, message: &str) -> String {
        self.copies.iter().fold(message.to_owned(), |message, it| message.replace(&*it.path().to_string_lossy(), ""))
    }

    pub fn has_changed(&self) -> bool {
        self.seen.lock().iter().any(|(path, seen)| digest(path, 2) != *seen)
    }

    fn note(&self, path: &Path) {
        self.seen.lock().entry(path.to_owned()).or_insert_with(|| digest(path, 2));
    }
}

/// Hashes a file's contents, or the PEM files in a folder down to `depth`. A pipe can be read only once, so it is not
/// hashed.
fn digest(path: &Path, depth: u8) -> String {
    if path.is_file() {
        let mut contents = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_COMPARED).read_to_end(&mut contents));
        return read.map(|_| sha256_hex(&contents)).unwrap_or_default();
    }
    let entries =
        std::fs::read_dir(path).into_iter().flatten().flatten().filter(|_| depth > 0).map(|entry| entry.path());
    let paths: BTreeSet<PathBuf> =
        entries.filter(|path| path.is_dir() || path.extension().is_some_and(|kind| kind == "pem")).collect();
    paths.iter().map(|path| format!("{}:{};", path.display(), digest(path, depth - 1))).collect()
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct GoDuration(pub Duration);

impl TryFrom<String> for GoDuration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        duration::parse(&text).map(Self)
    }
}

/// For `deserialize_with`: the key may be left out, but not left empty.
pub fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// For `deserialize_with`: a key that is left empty has its default.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// For `deserialize_with`: a list whose items may also be separated by commas, as in kubeadm's config and flags.
pub fn with_commas<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(
    deserializer: D,
) -> Result<List<T>, D::Error> {
    let texts = List::<String>::deserialize(deserializer)?;
    let items =
        texts.iter().flat_map(|text| text.split(',')).map(|item| item.trim().parse().map_err(de::Error::custom));
    items.collect::<Result<_, _>>().map(List)
}

/// The same, for ranges of addresses.
pub fn cidrs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<List<IpNet>, D::Error> {
    let parse = |text: &String| {
        let why = || format!("invalid IP address syntax: {} is not a range such as 10.96.0.0/12", quoted(text));
        text.parse().map_err(|_| de::Error::custom(why()))
    };
    with_commas(deserializer)?.iter().map(parse).collect::<Result<_, _>>().map(List)
}

/// A list in the config. A single value is accepted as a list of one.
#[derive(Clone, Debug)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("ListOf{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let one = generator.subschema_for::<T>();
        schemars::json_schema!({ "anyOf": [one, { "type": "array", "items": one }] })
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ListVisitor(PhantomData))
    }
}

pub struct ListVisitor<T>(pub PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // YAML has already dropped the spelling of `True` or `1.10`, so only quotes can keep it.
        f.write_str("a value or a list (put quotes around text that looks like a boolean or a fraction)")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<List<T>, E> {
        T::deserialize(text.into_deserializer()).map(|value| List(vec![value]))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<List<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<List<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<List<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(entries)).map(|value| List(vec![value]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<List<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(values)).map(List)
    }
}
