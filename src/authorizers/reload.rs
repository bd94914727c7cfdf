//! Caches and rate limits that outlast a reload of the config.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;

/// The latest value of each type, with the settings that it was built from.
#[derive(Default)]
pub struct ReloadCache(Mutex<HashMap<TypeId, Entry>>);

struct Entry {
    settings: String,
    value: Arc<dyn Any + Send + Sync>,
}

impl ReloadCache {
    /// The value that was built last time, unless its settings have changed since.
    pub fn get_or_build<T: Any + Send + Sync>(
        &self,
        settings: &impl Debug,
        build: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<Arc<T>> {
        let settings = format!("{settings:?}");
        let mut entries = self.0.lock();
        let same = entries.get(&TypeId::of::<T>()).filter(|entry| entry.settings == settings);
        if let Some(value) = same.and_then(|entry| Arc::clone(&entry.value).downcast().ok()) {
            return Ok(value);
        }
        let value = Arc::new(build()?);
        entries.insert(TypeId::of::<T>(), Entry { settings, value: Arc::clone(&value) as _ });
        Ok(value)
    }
}
