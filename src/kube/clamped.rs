//! Reads objects in which a kubelet may have written a time that we cannot hold, such as the last day of 9999.
//!
//! If its Node could not be read, a node could not be revoked.

use std::borrow::Cow;

use jiff::Timestamp;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The object, with the latest possible time in place of each that is out of range.
#[derive(Clone, Debug)]
pub struct Clamped<K>(pub K);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Clamped<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut object = Value::deserialize(from)?;
        clamp(&mut object);
        K::deserialize(object).map(Self).map_err(D::Error::custom)
    }
}

fn clamp(value: &mut Value) {
    value.as_array_mut().into_iter().flatten().for_each(clamp);
    for (key, inner) in value.as_object_mut().into_iter().flatten() {
        let is_time = key.ends_with("Time") || ["time", "timeAdded"].contains(&key.as_str());
        if is_time && inner.as_str().is_some_and(|text| text.parse::<Timestamp>().is_err()) {
            *inner = Timestamp::MAX.to_string().into();
        } else if !["labels", "annotations"].contains(&key.as_str()) {
            clamp(inner);
        }
    }
}

impl<K: Resource> Resource for Clamped<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(of: &K::DynamicType) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &K::DynamicType) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &K::DynamicType) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &K::DynamicType) -> Cow<'_, str> {
        K::plural(of)
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}
