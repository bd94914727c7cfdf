//! A verdict on a CSR, and the checks of a request's form that every verdict starts with.

use crate::issuer::{ApprovedRequest, Csr};
use crate::kube::csr::Request;
use crate::wire::NodeName;

/// A verdict's first two fields become the reason and the message of the CSR's condition.
pub enum Verdict {
    Approve(&'static str, String, Box<ApprovedRequest>),
    Deny(&'static str, String),
    /// A denial that is delayed a little, because its cause could be a record or a cloud that lags.
    DenyLater(&'static str, String),
    NotOurs,
    /// The node is not on record, but a rule may yet adopt it.
    AwaitsAdoption,
}

impl Verdict {
    pub fn deny(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Deny(reason, message.into())
    }
}

/// Reads a request for a kubelet's client certificate, and the node that it is for.
pub fn read_client_csr(request: &Request) -> Result<(Csr, NodeName), Verdict> {
    let csr = read_csr(request, "client auth")?;
    let node = csr.kubelet_client().and_then(|node| node.parse().ok());
    let exact = "The request must be for O=system:nodes, CN=system:node:NAME, with nothing more.";
    Ok((csr, node.ok_or_else(|| Verdict::deny("NotAKubeletRequest", exact))?))
}

pub fn read_csr(request: &Request, usage: &str) -> Result<Csr, Verdict> {
    let mut usages = request.spec.usages.iter().flatten().map(String::as_str);
    if !usages.all(|asked| [usage, "digital signature", "key encipherment"].contains(&asked)) {
        return Err(Verdict::deny(
            "NotAKubeletRequest",
            "The request asks for usages that a kubelet's certificate does not have.",
        ));
    }
    Csr::parse(&request.spec.request.0)
        .map_err(|why| Verdict::deny("NotAKubeletRequest", format!("The request is refused: {why}.")))
}
