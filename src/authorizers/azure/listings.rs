//! Lists of resources that many joins share, so that the calls to ARM do not grow with the number of machines.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::arm::Arm;
use crate::cloud::cache::Cache;
use crate::wire::Refusal;

/// How long a list is used for the resources that are in it.
const LIFETIME: Duration = Duration::from_secs(30);

/// The least time between two readings of one list. ARM allows five lists of VMs a second.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct Entry<T> {
    id: String,
    #[serde(flatten)]
    resource: T,
}

/// The resources of one list, by their IDs in lower case.
type Listing<T> = Result<Arc<HashMap<String, Arc<T>>>, Refusal>;

/// The lists of one kind of resource, by their paths in lower case.
pub struct Listings<T> {
    arm: Arc<Arm>,
    lists: Mutex<HashMap<String, Arc<Cache<Listing<T>>>>>,
}

impl<T: DeserializeOwned + Send + Sync + 'static> Listings<T> {
    pub fn new(arm: &Arc<Arm>) -> Self {
        Self { arm: Arc::clone(arm), lists: Mutex::default() }
    }

    /// The resource with this ID in the list at `path`. Unless a recent list has it and `is_enough` accepts it, the
    /// answer comes from the next reading.
    pub async fn find(
        &self,
        path: &str,
        version: &'static str,
        id: &str,
        is_enough: impl Fn(&T) -> bool,
    ) -> Result<Option<Arc<T>>, Refusal> {
        let id = id.to_ascii_lowercase();
        let is_usable = |listing: &Listing<T>, age| {
            age < LIFETIME && listing.as_ref().is_ok_and(|all| all.get(&id).is_some_and(|found| is_enough(found)))
        };
        let start = || read(Arc::clone(&self.arm), path.to_owned(), version);
        Ok(self.cache_of(path).get(is_usable, start).await?.get(&id).cloned())
    }

    fn cache_of(&self, path: &str) -> Arc<Cache<Listing<T>>> {
        let mut lists = self.lists.lock();
        lists.retain(|_, list| !list.has_been_idle_for(LIFETIME));
        Arc::clone(lists.entry(path.to_ascii_lowercase()).or_insert_with(|| Arc::new(Cache::new(PAUSE))))
    }
}

async fn read<T: DeserializeOwned>(arm: Arc<Arm>, path: String, version: &'static str) -> Listing<T> {
    let entries = arm.list::<Entry<T>>(&path, version).await?.into_iter().flatten();
    Ok(Arc::new(entries.map(|entry| (entry.id.to_ascii_lowercase(), Arc::new(entry.resource))).collect()))
}
