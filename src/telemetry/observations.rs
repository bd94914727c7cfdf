//! What the server would have refused or changed, under `mode: observe`.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use super::replica_status::{Notice, NoticeKind};
use crate::text::printable;

/// How many pairs of a node and an observation are kept. It bounds both memory and the audit log.
const MOST_KEPT: usize = 20_000;

/// The nodes of each observation, since the config was loaded.
#[derive(Default)]
pub struct Observer(Mutex<BTreeMap<String, BTreeSet<String>>>);

impl Observer {
    /// Audits an observation the first time that it is made of a node. `what` ends the sentence "Nodes that …", and must
    /// not hold a caller's text. `detail` may.
    pub fn note(&self, node: &str, what: &str, detail: &str) {
        let mut all = self.0.lock();
        let has_room = all.values().map(BTreeSet::len).sum::<usize>() < MOST_KEPT;
        let node = printable(node);
        if has_room && all.entry(what.to_owned()).or_default().insert(node.clone()) {
            tracing::info!(target: "audit", node, what, detail = printable(detail), "observed");
        }
    }

    pub fn notices(&self) -> Vec<Notice> {
        self.0.lock().iter().map(|(what, nodes)| Notice::new(NoticeKind::Observed, what.clone(), nodes)).collect()
    }
}
