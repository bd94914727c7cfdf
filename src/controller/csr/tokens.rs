//! Judges the CSRs of our tokens. Each token gets a certificate for one public key, and for its own node only.

use kube::ResourceExt;

use super::verdict::{Verdict, read_client_csr};
use crate::kube::csr::{self, Request};
use crate::ledger::{Event, Ledger, Nodes, RecordError, Rejection, TokenUse};

pub async fn judge(ledger: &Ledger, nodes: &Nodes, request: &Request) -> anyhow::Result<Verdict> {
    let (csr, node) = match read_client_csr(request) {
        Ok(read) => read,
        Err(denial) => return Ok(denial),
    };
    let event = Event::UseToken(TokenUse {
        id: csr::user(request).strip_prefix("system:bootstrap:").unwrap_or_default().to_owned(),
        key_sha256: csr.key_sha256().to_owned(),
        filed_at: request.creation_timestamp().map(|time| time.0).unwrap_or_default(),
        heartbeat: nodes.heartbeat(node.as_str()).await?,
    });
    let rejection = match ledger.record(node.as_str(), &event).await {
        Ok(_) => return Ok(Verdict::Approve("NodeAuthorizerToken", format!("The token is for the node {node}."))),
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
