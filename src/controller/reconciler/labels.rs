//! Keeps each recorded node's labels as its rule gives them, since a kubelet may not set a role label for itself.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::admission::Admission;
use crate::judge::{Judge, terms_of};
use crate::kube::{Clamped, call};
use crate::ledger::NodeJoin;
use crate::machine::marks_control_plane;
use crate::policy::Policy;

const MANAGER: &str = "node-authorizer";

/// How long labels that another replica has changed are left alone. It is far longer than a new config takes to reach
/// every replica, and doubles each time, in case two replicas stay different.
const GIVE_WAY_FOR: Duration = Duration::from_mins(15);

pub(super) type Meta = Clamped<PartialObjectMeta<Node>>;
type Labels = BTreeMap<String, String>;

pub struct Labeller {
    client: Client,
    nodes: Mutex<HashMap<String, Tracked>>,
}

/// What is kept of a Node.
#[derive(Clone, Default, PartialEq)]
struct NodeLabels {
    uid: Option<String>,
    is_control_plane: bool,
    /// Only those that a rule can give, or that a replica has set.
    labels: Labels,
    /// The keys of those that a replica has set.
    ours: BTreeSet<String>,
    /// When a replica last wrote to it.
    written_at: Option<Timestamp>,
}

#[derive(Default)]
struct Tracked {
    node: NodeLabels,
    /// When the Node was last right: a hash of the labels that we wanted, and its `written_at`.
    last_right: Option<(u64, Option<Timestamp>)>,
    gives_way_until: Option<Instant>,
    times_given_way: u32,
}

impl Labeller {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), nodes: Mutex::default() }
    }

    /// Notes that only these Nodes exist.
    pub fn note_list(&self, listed: &HashSet<String>) {
        self.nodes.lock().retain(|name, _| listed.contains(name));
    }

    pub fn forget(&self, name: &str) {
        self.nodes.lock().remove(name);
    }

    pub async fn reconcile(&self, admission: &Admission, record: Option<&NodeJoin>) -> Result<()> {
        let Admission { judge: Judge { policy, .. }, ledger, observer, .. } = admission;
        let Some(record) = record else { return Ok(()) };
        let name = record.name();
        let (node, mut wanted) = {
            let mut nodes = self.nodes.lock();
            let Some(tracked) = nodes.get_mut(name) else { return Ok(()) };
            let Some(wanted) = wanted_labels(policy, record, &tracked.node) else { return Ok(()) };
            if !tracked.needs_write(&wanted, Instant::now())? {
                return Ok(());
            }
            (tracked.node.clone(), wanted)
        };
        if let Some(observer) = observer {
            let sets = wanted.iter().filter(|(key, value)| node.labels.get(*key) != Some(value)).map(|(key, _)| key);
            for key in sets.chain(node.ours.iter().filter(|key| !wanted.contains_key(*key))) {
                let detail = format!(
                    "from {:?} to {:?}",
                    node.labels.get(key).map_or("", |it| it),
                    wanted.get(key).map_or("", |it| it)
                );
                observer.note(name, &format!("would have the label {key} changed"), &detail);
            }
            return Ok(());
        }
        // Read the record afresh before changing labels that we have set, since the node may just have been moved.
        if !node.ours.is_empty() {
            let fresh = ledger.get(name).await?.and_then(|record| wanted_labels(policy, &record, &node));
            let Some(fresh) = fresh.filter(|wanted| !node.has(wanted)) else { return Ok(()) };
            wanted = fresh;
        }
        if let Some(written) = apply(&self.client, name, &node, &wanted).await?
            && let Some(tracked) = self.nodes.lock().get_mut(name)
        {
            // The watch may have brought a later state while the reply was on its way.
            let written = NodeLabels::of(&written, &policy.label_keys());
            tracked.last_right = Some((hash(&wanted), written.written_at));
            if tracked.node == node {
                tracked.node = written;
            }
        }
        Ok(())
    }

    /// Notes a Node's labels, and returns whether they may have to be set. `keys` are those that a rule can give, and are
    /// absent if the config gives no label to any node.
    pub fn note(&self, meta: &Meta, keys: Option<&BTreeSet<&str>>, is_listed: bool) -> bool {
        let node = NodeLabels::of(meta, keys.unwrap_or(&BTreeSet::new()));
        let mut nodes = self.nodes.lock();
        if keys.is_none() && node.ours.is_empty() {
            nodes.remove(&meta.name_any());
            return false;
        }
        let tracked = nodes.entry(meta.name_any()).or_default();
        if tracked.node.uid != node.uid {
            *tracked = Tracked::default();
        }
        std::mem::replace(&mut tracked.node, node) != tracked.node || is_listed
    }
}

impl Tracked {
    /// Whether to write the labels. It is an error if they are wrong, and must be left so for now.
    ///
    /// If they were right and another replica has changed them since, that replica has another config, which is most
    /// likely a newer one. Changing them back would make the two replicas fight.
    fn needs_write(&mut self, wanted: &Labels, now: Instant) -> Result<bool> {
        let node = &self.node;
        if node.has(wanted) {
            self.last_right = Some((hash(wanted), node.written_at));
            self.gives_way_until = None;
            return Ok(false);
        }
        // A label that someone else edits stops being ours, and leaves the time of our write as it was.
        let has_other_values = node.ours.iter().any(|key| node.labels.get(key) != wanted.get(key));
        let is_by_replica =
            |written_at| has_other_values || (node.written_at.is_some() && node.written_at != written_at);
        if self.last_right.is_some_and(|(labels, written_at)| labels == hash(wanted) && is_by_replica(written_at)) {
            let until = *self.gives_way_until.get_or_insert(now + GIVE_WAY_FOR * (1 << self.times_given_way.min(10)));
            ensure!(now >= until, "a replica with another config has changed its Node's labels");
            self.times_given_way += 1;
            self.last_right = None;
        }
        self.gives_way_until = None;
        Ok(true)
    }
}

impl NodeLabels {
    fn of(meta: &Meta, keys: &BTreeSet<&str>) -> Self {
        let entry = meta.managed_fields().iter().find(|entry| entry.manager.as_deref() == Some(MANAGER));
        let fields = entry.and_then(|entry| entry.fields_v1.as_ref()?.0.pointer("/f:metadata/f:labels")?.as_object());
        let ours: BTreeSet<String> =
            fields.into_iter().flatten().filter_map(|(key, _)| Some(key.strip_prefix("f:")?.to_owned())).collect();
        let labels = meta.labels().iter().filter(|(key, _)| keys.contains(key.as_str()) || ours.contains(*key));
        Self {
            uid: meta.uid(),
            is_control_plane: marks_control_plane(meta.labels()),
            labels: labels.map(|(key, value)| (key.clone(), value.clone())).collect(),
            written_at: entry.and_then(|entry| Some(entry.time.as_ref()?.0)),
            ours,
        }
    }

    /// Whether it has these labels, and they are just those that we have set. One that the admission webhook added is not
    /// ours yet, and so would stay after its rule had dropped it.
    fn has(&self, wanted: &Labels) -> bool {
        wanted.iter().all(|(key, value)| self.labels.get(key) == Some(value)) && self.ours.iter().eq(wanted.keys())
    }
}

/// Labels a node for a command that has just changed its record, so that this is done even while the server is down.
pub async fn relabel(client: &Client, policy: &Policy, record: &NodeJoin) -> Result<()> {
    let nodes = Api::<Meta>::all(client.clone());
    let Some(meta) = call("get a Node", nodes.get_opt(record.name())).await? else { return Ok(()) };
    let node = NodeLabels::of(&meta, &policy.label_keys());
    if let Some(wanted) = wanted_labels(policy, record, &node).filter(|wanted| !node.has(wanted)) {
        apply(client, record.name(), &node, &wanted).await?;
    }
    Ok(())
}

/// All the labels that we should set. A node whose rule is no longer in the config keeps those that it has.
fn wanted_labels(policy: &Policy, record: &NodeJoin, node: &NodeLabels) -> Option<Labels> {
    // A rule that adopts the whole cluster is not meant to label the control plane.
    let owner = record.state().live_owner().filter(|owner| !(owner.is_unmanaged() && node.is_control_plane))?;
    let terms = terms_of(policy, owner)?;
    let mut labels = terms.kubelet.labels;
    // A label that has moved to `labelsFrom` keeps its value until a review has computed the new one.
    let awaited = terms.awaited_labels.into_iter().filter(|key| node.ours.contains(key));
    labels.extend(awaited.filter_map(|key| Some((key.clone(), node.labels.get(&key)?.clone()))));
    if owner.is_unmanaged() {
        // The cluster's own tools look after this Node, so a value that they have set stays.
        let is_free = |key: &String| node.ours.contains(key) || !node.labels.contains_key(key);
        labels.retain(|key, _| terms.own_labels.contains(key) && is_free(key));
    }
    Some(labels)
}

/// Returns the Node as it is then, unless it has been deleted.
async fn apply(client: &Client, name: &str, node: &NodeLabels, labels: &Labels) -> Result<Option<Meta>> {
    // A server-side apply also removes the labels that we set before and no longer name. The UID keeps it from creating
    // a Node.
    let patch =
        json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "uid": node.uid, "labels": labels } });
    let nodes = Api::<Meta>::all(client.clone());
    match call("label a Node", nodes.patch(name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(patch))).await {
        Err(error) if error.is_conflict() || error.is_not_found() => Ok(None),
        written => Ok(Some(written?)),
    }
}

fn hash(labels: &Labels) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(value: &str) -> Labels {
        [("pool".to_owned(), value.to_owned())].into()
    }

    /// A Node that was right, and then had its label changed or removed, by a replica or by someone else.
    fn changed(to: Option<&str>, is_by_replica: bool) -> Tracked {
        let at = |second| Timestamp::from_second(second).ok();
        let ours = || ["pool".to_owned()].into();
        let node =
            NodeLabels { uid: None, is_control_plane: false, labels: pool("a"), ours: ours(), written_at: at(1) };
        let mut tracked = Tracked { node, ..Tracked::default() };
        assert!(!tracked.needs_write(&pool("a"), Instant::now()).unwrap());
        tracked.node.labels = to.map(pool).unwrap_or_default();
        tracked.node.ours = if is_by_replica && to.is_some() { ours() } else { BTreeSet::new() };
        tracked.node.written_at = at(if is_by_replica { 2 } else { 1 });
        tracked
    }

    #[test]
    fn anothers_edit_is_undone_at_once_and_a_replicas_only_after_a_wait_or_for_a_new_config() {
        let now = Instant::now();
        for to in [Some("b"), None] {
            assert!(changed(to, false).needs_write(&pool("a"), now).unwrap());
            assert!(changed(to, true).needs_write(&pool("c"), now).unwrap());
            let mut tracked = changed(to, true);
            assert!(tracked.needs_write(&pool("a"), now).is_err());
            assert!(tracked.needs_write(&pool("a"), now + GIVE_WAY_FOR / 2).is_err());
            assert!(tracked.needs_write(&pool("a"), now + GIVE_WAY_FOR).unwrap());
        }
    }
}
