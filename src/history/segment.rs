//! The stored form of the history: numbered objects, each with up to a thousand compressed entries.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::system::files;

/// The open segment is written whole at each change, so it is kept small.
const MOST_ENTRIES: usize = 1000;
const MOST_TEXT: usize = 400 << 10;

/// A segment whose text is longer than this is not one of ours.
const LONGEST_TEXT: u64 = 4 << 20;

const LEVEL: i32 = 3;

/// A part of the history. Read it with `node-authorizer nodes history`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema, kube::CustomResource)]
#[kube(group = "nodeauthorizer.dev", version = "v1", kind = "NodeHistory", plural = "nodehistories")]
#[kube(doc = "A part of the history of joins and admins' actions. See `node-authorizer nodes history`.")]
#[kube(printcolumn = r#"{"name": "Since", "type": "date", "jsonPath": ".spec.since"}"#)]
#[kube(printcolumn = r#"{"name": "Until", "type": "date", "jsonPath": ".spec.until"}"#)]
#[serde(default, rename_all = "camelCase")]
pub struct Segment {
    /// When it was begun. For an import, the time since which the export was complete.
    pub since: Timestamp,
    /// When it was last written. For an import, the time of the export.
    pub until: Timestamp,
    /// The user who imported it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub imported_by: String,
    /// One JSON object a line, compressed with zstd, in base64.
    pub entries: String,
}

/// The segments that are numbered, and limited, together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Series {
    Actions,
    Joins,
    Imported,
}

impl Series {
    pub const ALL: [Self; 3] = [Self::Actions, Self::Joins, Self::Imported];

    pub fn of(entry: &Entry) -> Self {
        if entry.is_of_a_machine() { Self::Joins } else { Self::Actions }
    }

    /// The names sort in the order of their numbers.
    pub fn name(self, number: u64) -> String {
        format!("{}-{number:08}", self.prefix())
    }

    pub fn parse(name: &str) -> Option<(Self, u64)> {
        let (prefix, number) = name.split_once('-')?;
        Some((Self::ALL.into_iter().find(|series| series.prefix() == prefix)?, number.parse().ok()?))
    }

    pub fn prefix(self) -> &'static str {
        match self {
            Self::Actions => "actions",
            Self::Joins => "joins",
            Self::Imported => "imported",
        }
    }
}

impl Segment {
    pub fn read(&self) -> Result<Vec<Entry>> {
        let entry = |line: &str| {
            let entry: Entry = serde_json::from_str(line)?;
            Ok(if self.imported_by.is_empty() {
                entry
            } else {
                Entry { imported_by: self.imported_by.clone(), ..entry }
            })
        };
        self.text()?.lines().map(entry).collect()
    }

    /// Adds the first of these entries that fit, and returns how many. The lines that it has stay as they are.
    pub fn append(&mut self, entries: &[Entry]) -> Result<usize> {
        let mut text = self.text()?;
        let mut added = 0;
        for entry in entries.iter().take(MOST_ENTRIES.saturating_sub(text.lines().count())) {
            if text.len() >= MOST_TEXT {
                break;
            }
            text += &(serde_json::to_string(entry)? + "\n");
            added += 1;
        }
        self.entries = BASE64_STANDARD.encode(zstd::bulk::compress(text.as_bytes(), LEVEL)?);
        Ok(added)
    }

    fn text(&self) -> Result<String> {
        if self.entries.is_empty() {
            return Ok(String::new());
        }
        let packed = BASE64_STANDARD.decode(&self.entries).context("its entries are not base64")?;
        files::to_text(files::read_at_most(zstd::Decoder::with_buffer(packed.as_slice())?, LONGEST_TEXT)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::sha256_hex;

    #[test]
    fn ninety_days_of_a_thousand_joins_take_under_half_of_16_mib() {
        let join = |number: i64| {
            let id = format!("i-{:.17}", sha256_hex(&number.to_be_bytes()));
            let detail = format!("from 10.{}.{}.{}", number % 7, number * 31 % 256, number * 97 % 251);
            let at = Timestamp::from_second(1_800_000_000 + number * 86).unwrap();
            let machine = format!("aws:111122223333:eu-west-1:{id}");
            Entry { machine, node: id, rule: "workers".into(), ..Entry::new(at, "join", detail) }
        };
        let day: Vec<Entry> = (0..1200).map(join).collect();
        let mut segment = Segment::default();
        assert_eq!([segment.append(&day[..10]).unwrap(), segment.append(&day[10..]).unwrap()], [10, 990]);
        assert_eq!(segment.read().unwrap(), day[..1000]);
        assert!(90 * segment.entries.len() < 8 << 20, "{}", segment.entries.len());
    }

    #[test]
    fn the_charts_crd_is_current() {
        crate::kube::definitions::assert_current::<NodeHistory>("nodehistories.yaml");
    }
}
