//! Judges the CSRs of our tokens. Each token gets a certificate for one public key, and for its own node only.

use kube::ResourceExt;

use super::verdict::{Verdict, read_client_csr};
use crate::admission::Admission;
use crate::issuer::ApprovedRequest;
use crate::judge::csr_lifetime;
use crate::kube::csr::{self, Request};
use crate::ledger::{Event, Lineage, NodeSummary, RecordError, Rejection, TokenUse};

pub async fn judge(admission: &Admission, request: &Request) -> anyhow::Result<Verdict> {
    let Admission { ledger, judge, .. } = admission;
    let (csr, node) = match read_client_csr(request) {
        Ok(read) => read,
        Err(denial) => return Ok(denial),
    };
    let id = csr::token_id(csr::user(request)).unwrap_or_default();
    let seen = ledger.last_seen(node.as_str()).ok().flatten();
    let summary = if seen.is_some_and(|record| record.state().is_first_token(id)) {
        NodeSummary::default()
    } else {
        ledger.node(node.as_str()).await?.unwrap_or_default()
    };
    let token = TokenUse {
        id: id.to_owned(),
        key_sha256: csr.key_sha256().to_owned(),
        filed_at: request.creation_timestamp().map(|time| time.0).unwrap_or_default(),
        heartbeat: summary.heartbeat,
    };
    // The token is pinned to the key later, by the write that records its certificate.
    let rejection = match ledger.check(node.as_str(), &Event::UseToken(token.clone())).await {
        Ok(record) => {
            let owner = record.state().owner();
            let lifetime = owner.and_then(|owner| csr_lifetime(&judge.policy, owner, None, summary.is_control_plane));
            let message = format!("The token is for the node {node}.");
            let approved = ApprovedRequest { node, record, csr, hosts: None, lineage: Lineage::Token(token), lifetime };
            return Ok(Verdict::Approve("NodeAuthorizerToken", message, approved.into()));
        }
        Err(RecordError::Store(error)) => return Err(error.into()),
        Err(RecordError::Rejected(rejection)) => rejection,
    };
    Ok(match rejection {
        Rejection::TokenEnded => Verdict::deny("TokenReplaced", "A later join, or a revocation, has ended this token."),
        Rejection::TokenExpired => Verdict::deny("TokenExpired", "This token has expired. Run node-join again."),
        Rejection::TokenAlreadyUsed => {
            Verdict::deny("TokenAlreadyUsed", "This token has been used for another key. Run node-join again.")
        }
        Rejection::RecordFull => Verdict::too_many(),
        _ => {
            let advice = "Start the kubelet with --hostname-override set to the name that the join gave.";
            Verdict::deny("WrongNode", format!("This token is not for the node {node}. {advice}"))
        }
    })
}
