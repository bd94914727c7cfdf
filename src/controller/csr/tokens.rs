//! Judges the CSRs of our tokens. Each token gets a certificate for one public key, and for its own node only.

use anyhow::Result;
use kube::ResourceExt;

use super::verdict::{Verdict, read_client_csr};
use crate::admission::Admission;
use crate::issuer::{ApprovedRequest, Csr};
use crate::judge::csr_lifetime;
use crate::kube::csr::{self, Request};
use crate::ledger::{Event, Ledger, Lineage, NodeSummary, RecordError, Rejection, TokenUse};
use crate::wire::NodeName;

/// This writes nothing. The token is pinned to the key by the write that records its certificate.
pub async fn judge(admission: &Admission, request: &Request) -> Result<Verdict> {
    let Admission { ledger, judge, .. } = admission;
    let (csr, node) = match read_client_csr(request) {
        Ok(read) => read,
        Err(denial) => return Ok(denial),
    };
    let (token, summary) = token_use(ledger, request, &csr, &node).await?;
    let record = match ledger.check(node.as_str(), &Event::UseToken(token.clone())).await {
        Ok(record) => record,
        Err(RecordError::Store(error)) => return Err(error.into()),
        Err(RecordError::Rejected(rejection)) => {
            let (reason, message) = denial(&rejection, &node);
            return Ok(Verdict::Deny(reason, message));
        }
    };
    let owner = record.state().owner();
    let lifetime = owner.and_then(|owner| csr_lifetime(&judge.policy, owner, None, summary.is_control_plane));
    let message = format!("The token is for the node {node}.");
    let approved = ApprovedRequest { node, record, csr, hosts: None, lineage: Lineage::Token(token), lifetime };
    Ok(Verdict::Approve("NodeAuthorizerToken", message, approved.into()))
}

/// Pins the token of a request that is already approved, in case someone else approved it before we could.
pub async fn pin_if_unused(ledger: &Ledger, request: &Request) -> Result<()> {
    if !csr::is_from_our_token(request) {
        return Ok(());
    }
    let Ok((csr, node)) = read_client_csr(request) else { return Ok(()) };
    let id = csr::token_id(csr::user(request)).unwrap_or_default();
    let seen = ledger.last_seen(node.as_str()).ok().flatten();
    if seen.is_some_and(|it| it.state().token().is_some_and(|token| token.id == id && token.key_sha256.is_some())) {
        return Ok(());
    }
    let (token, _) = token_use(ledger, request, &csr, &node).await?;
    match ledger.record_after_last_seen(node.as_str(), &Event::UseToken(token)).await {
        Err(RecordError::Store(error)) => Err(error.into()),
        Ok(_) | Err(RecordError::Rejected(_)) => Ok(()),
    }
}

/// The reason and the message for a token that its record does not allow.
pub fn denial(rejection: &Rejection, node: &NodeName) -> (&'static str, String) {
    let (reason, message) = match rejection {
        Rejection::TokenEnded => ("TokenReplaced", "A later join, or a revocation, has ended this token."),
        Rejection::TokenExpired => ("TokenExpired", "This token has expired. Run node-join again."),
        Rejection::TokenAlreadyUsed => {
            ("TokenAlreadyUsed", "This token has been used for another key. Run node-join again.")
        }
        Rejection::RecordFull => ("TooManyCertificates", "The node has too many live certificates."),
        _ => {
            let advice = "Start the kubelet with --hostname-override set to the name that the join gave.";
            return ("WrongNode", format!("This token is not for the node {node}. {advice}"));
        }
    };
    (reason, message.to_owned())
}

/// Describes this use of the token, and returns it with the Node as it is now.
async fn token_use(ledger: &Ledger, request: &Request, csr: &Csr, node: &NodeName) -> Result<(TokenUse, NodeSummary)> {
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
    Ok((token, summary))
}
