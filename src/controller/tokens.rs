//! Holds each of our tokens to one public key, for its own node.

use jiff::{SignedDuration, Timestamp};

use super::requests::{Request, Verdict, read_client_csr};
use crate::issuer::Csr;
use crate::ledger::{CertificateEntry, Ledger, Nodes, Record};
use crate::wire::NodeName;

/// The cluster keeps a CSR for up to a day, and its certificate can be recorded until then.
const CSR_LIFETIME: SignedDuration = SignedDuration::from_hours(25);

pub async fn judge(ledger: &Ledger, nodes: &Nodes, request: &Request) -> anyhow::Result<Verdict> {
    let (csr, node) = match read_client_csr(request) {
        Ok(read) => read,
        Err(denial) => return Ok(denial),
    };
    let id =
        request.spec.username.as_deref().and_then(|user| user.strip_prefix("system:bootstrap:")).unwrap_or_default();
    let heartbeat = nodes.heartbeat(node.as_str()).await?;
    // The API server judges a token by its own clock, and so do we.
    let filed_at = request.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
    let verdict = ledger.amend(&node, |record| pin(record, &node, id, &csr, heartbeat, filed_at)).await?;
    Ok(verdict.unwrap_or_else(|| wrong_node(&node)))
}

/// Ties the token to the request's key, unless it is tied to another. The same key may ask again.
fn pin(
    record: &mut Record,
    node: &NodeName,
    id: &str,
    csr: &Csr,
    heartbeat: Option<Timestamp>,
    filed_at: Timestamp,
) -> Verdict {
    if record.replaced_tokens.iter().any(|token| token.id == id) {
        return Verdict::deny("TokenReplaced", "A later join, or a revocation, has ended this token.");
    }
    if record.is_full() {
        return Verdict::too_many();
    }
    let Some(token) = record.token.as_mut().filter(|token| token.id == id) else { return wrong_node(node) };
    match &token.key_sha256 {
        Some(key) if key == csr.key_sha256() => {}
        Some(_) => {
            return Verdict::deny("TokenAlreadyUsed", "This token has been used for another key. Run node-join again.");
        }
        None if token.expires_at < filed_at => {
            return Verdict::deny("TokenExpired", "This token has expired. Run node-join again.");
        }
        None => {
            (token.key_sha256, token.earlier_heartbeat) = (Some(csr.key_sha256().to_owned()), heartbeat);
            record.may_repeat = false;
            // Stands for the certificate until it is signed, so that it is known whose that is.
            record.certificates.push(CertificateEntry {
                usage: "client".to_owned(),
                key_sha256: token.key_sha256.clone(),
                expires_at: token.expires_at.checked_add(CSR_LIFETIME).unwrap_or(token.expires_at),
                ..CertificateEntry::default()
            });
        }
    }
    Verdict::Approve("NodeAuthorizerToken", format!("The token is for the node {node}."))
}

fn wrong_node(node: &NodeName) -> Verdict {
    let advice = "Start the kubelet with --hostname-override set to the name that the join gave.";
    Verdict::deny("WrongNode", format!("This token is not for the node {node}. {advice}"))
}
