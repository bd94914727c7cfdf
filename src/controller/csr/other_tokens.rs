//! Denies the CSR of a token that is not ours, such as kubeadm's, if it asks for a name that is taken.

use anyhow::Result;

use super::verdict::Verdict;
use crate::admission::Admission;
use crate::enforcement::requested_node;
use crate::kube::csr::Request;
use crate::ledger::{NodeJoin, Owner};
use crate::wire::NodeName;

pub async fn judge(admission: &Admission, request: &Request) -> Result<Verdict> {
    let Some(node) = requested_node(request) else {
        return Ok(Verdict::DenyLater("NotAKubeletRequest", "The request's subject cannot be read.".to_owned()));
    };
    let Ok(node) = node.parse::<NodeName>() else { return Ok(Verdict::NotOurs) };
    let is_kept = |record: &NodeJoin| record.state().is_kept_from_other_tokens();
    let mut record = admission.ledger.get(node.as_str()).await?;
    let state = record.as_deref().map(NodeJoin::state);
    if state.is_some_and(|state| state.revocation().is_some()) || admission.listed.check_join(&node, state).is_err() {
        return Ok(Verdict::deny("Revoked", "The node is revoked."));
    }
    // The new node may have the address, and so the name, of a machine that we have not yet seen go.
    if let Some(seen) = record.take_if(|it| is_kept(it) && it.state().owner().is_some_and(Owner::has_cloud)) {
        record = Some(admission.lifecycle().check_presence(seen).await?.0);
    }
    let message = format!(
        "The name {node} belongs to a machine that joined through node-authorizer. If that is gone, the admin runs \
         `node-authorizer nodes release {node} --vacate`."
    );
    Ok(if record.as_deref().is_some_and(is_kept) { Verdict::DenyLater("NameInUse", message) } else { Verdict::NotOurs })
}
