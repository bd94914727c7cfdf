//! Parsers that refuse what another program could read differently. Requests and replies both use them.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// The contents of a text that is one PEM block with this label.
pub fn only_block(text: &str, label: &str) -> Option<Vec<u8>> {
    let block = pem::parse(text).ok().filter(|block| block.tag() == label)?;
    (text.matches("-----BEGIN").count() == 1).then(|| block.into_contents())
}

/// A JSON object of strings, in which no key is repeated.
pub struct UniqueKeys<K>(pub BTreeMap<K, String>);

impl<'de, K: Deserialize<'de> + Ord> Deserialize<'de> for UniqueKeys<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(UniqueKeysVisitor(PhantomData))
    }
}

struct UniqueKeysVisitor<K>(PhantomData<K>);

impl<'de, K: Deserialize<'de> + Ord> Visitor<'de> for UniqueKeysVisitor<K> {
    type Value = UniqueKeys<K>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut map = BTreeMap::new();
        while let Some((key, value)) = entries.next_entry()? {
            if map.insert(key, value).is_some() {
                return Err(A::Error::custom("a key is repeated"));
            }
        }
        Ok(UniqueKeys(map))
    }
}
