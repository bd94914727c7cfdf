//! Changes an object that the replicas and the admin's commands all write.

use std::fmt::Debug;

use anyhow::{Result, bail};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::kube::call;

const MANAGER: &str = "node-authorizer";

/// Every replica writes after the same change, so conflicts are usual.
const ATTEMPTS: usize = 10;

/// Stores what `change` makes of the object, in one conditional write if it differs. If the object does not exist, it is
/// first created as `empty`. `action` completes "cannot …".
pub async fn update<K>(action: &'static str, client: &Client, empty: &K, change: impl Fn(&K) -> Result<K>) -> Result<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + PartialEq + Serialize + DeserializeOwned,
{
    let (api, name) = (Api::<K>::all(client.clone()), empty.name_any());
    for _ in 0..ATTEMPTS {
        let written = match call(action, api.get_opt(&name)).await? {
            Some(current) => {
                let wanted = change(&current)?;
                if wanted == current {
                    return Ok(current);
                }
                let params = PostParams { dry_run: false, field_manager: Some(MANAGER.to_owned()) };
                call(action, api.replace(&name, &params, &wanted)).await.map(Some)
            }
            // RBAC can limit an apply to one name, which it cannot do for a plain create. The apply is not forced, so it
            // undoes nothing that another writer has stored meanwhile.
            None => {
                call(action, api.patch(&name, &PatchParams::apply(MANAGER), &Patch::Apply(empty))).await.map(|_| None)
            }
        };
        match written {
            Ok(Some(written)) => return Ok(written),
            Err(error) if !error.is_conflict() => return Err(error.into()),
            Ok(None) | Err(_) => {}
        }
    }
    bail!("cannot {action}: other writes keep coming first")
}
