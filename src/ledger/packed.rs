//! Records in the form in which many are held in memory: compressed JSON, which takes under half of the JSON's size
//! and far less than the parsed form. This form is never stored or sent.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use zstd::bulk::{Compressor, Decompressor};

use super::object::NodeJoin;

/// The text that most records share. Any text works here, and the nearer it is to a record, the smaller that gets.
const DICTIONARY: &str = concat!(
    r#""machine":"gce:","providerId":"gce://","names":{"instanceName":"","values":{"project":[""],"zone":["#,
    r#""cutOff":[{"usage":"client""history":[{"at":"","action":"adopt","by":"","note":""}],"adoptedAt":"","#,
    r#""token":{"id":"","keySha256":"","absentSince":"","labels":{"mayRepeat":true,{"usage":"shared","#,
    r#"{"metadata":{"creationTimestamp":"2027-01-01T00:00:00Z","generation":1,"#,
    r#""name":"ip-10-0-0-1.eu-west-1.compute.internal","resourceVersion":"","uid":""},"#,
    r#""spec":{"machine":"aws::us-east-1:i-0","secretHash":"sha256:","joinedAt":"","authorizer":"aws","#,
    r#""rule":"workers","providerId":"aws:///","sourceAddress":"10.","credential":"certificate","#,
    r#""proven":{"values":{"account":[""],"image":["ami-0"],"instanceType":[""],"region":[""],"#,
    r#""role":["aws:ec2-instance"],"zone":[""]},"names":{"instanceId":"i-0"}},"lastJoinAt":"","startedAt":"","#,
    r#""goneAt":"","certificates":[{"usage":"client","sha256":"","serial":"","validFrom":"","expiresAt":"Z"},"#,
    r#"{"usage":"serving","sha256":"Z"}]},"apiVersion":"nodeauthorizer.dev/v1","kind":"NodeJoin"}"#,
);

const LEVEL: i32 = 3;

/// It is costly to make. One is enough, since only the index's one writer packs records.
static COMPRESSOR: Mutex<Option<Compressor<'static>>> = Mutex::new(None);

thread_local! {
    // Each thread has its own, so that the webhook never waits for one.
    static DECOMPRESSOR: RefCell<Option<Decompressor<'static>>> = const { RefCell::new(None) };
}

#[derive(Clone, PartialEq, Eq)]
pub struct PackedRecord {
    name: Arc<str>,
    bytes: Arc<[u8]>,
    json_length: usize,
}

impl PackedRecord {
    pub fn new(record: &NodeJoin) -> io::Result<Self> {
        let json = serde_json::to_vec(record)?;
        let bytes = match &mut *COMPRESSOR.lock() {
            Some(compressor) => compressor.compress(&json),
            slot => slot.insert(Compressor::with_dictionary(LEVEL, DICTIONARY.as_bytes())?).compress(&json),
        }?;
        Ok(Self { name: record.name().into(), bytes: bytes.into(), json_length: json.len() })
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn unpack(&self) -> io::Result<Arc<NodeJoin>> {
        let decompress = |decompressor: &mut Decompressor<'_>| decompressor.decompress(&self.bytes, self.json_length);
        let json = DECOMPRESSOR.with_borrow_mut(|decompressor| match decompressor {
            Some(decompressor) => decompress(decompressor),
            None => decompress(decompressor.insert(Decompressor::with_dictionary(DICTIONARY.as_bytes())?)),
        });
        let record = json.and_then(|json| Ok(serde_json::from_slice(&json)?));
        record.map_err(|error| io::Error::other(format!("the record {}: {error}", self.name)))
    }
}

/// Every readable record as of one moment, in order of name.
pub struct Snapshot(pub(super) Vec<PackedRecord>);

impl Snapshot {
    /// Unpacks the records one at a time, so that a large ledger is never held in its parsed form.
    pub fn iter(&self) -> impl Iterator<Item = io::Result<Arc<NodeJoin>>> {
        self.0.iter().map(PackedRecord::unpack)
    }

    /// Keeps the records that `wanted` picks.
    pub fn filter(self, mut wanted: impl FnMut(&NodeJoin) -> bool) -> io::Result<Self> {
        let mut picked = Vec::new();
        for record in self.0 {
            if wanted(&*record.unpack()?) {
                picked.push(record);
            }
        }
        Ok(Self(picked))
    }

    pub fn unpack(&self) -> io::Result<Vec<Arc<NodeJoin>>> {
        self.iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn every_released_record_unpacks_whole_and_all_take_under_half_their_size() {
        let list: Value = serde_json::from_str(include_str!("../../tests/released/0fad2d5/nodejoins.json")).unwrap();
        let mut sizes = [0, 0];
        for item in list["items"].as_array().unwrap() {
            let record: NodeJoin = serde_json::from_value(item.clone()).unwrap();
            let packed = PackedRecord::new(&record).unwrap();
            assert_eq!(json!(packed.unpack().unwrap()), json!(record));
            sizes = [sizes[0] + packed.bytes.len(), sizes[1] + packed.json_length];
        }
        assert!(2 * sizes[0] < sizes[1], "{sizes:?}");
    }
}
