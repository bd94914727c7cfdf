//! Says from memory whether a node's request must be refused. Both kinds of webhook go by this.

use jiff::Timestamp;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use super::revoked_names::ListedNames;
use crate::kube::csr::Request;
use crate::ledger::{Ledger, REVOKED, StoreError};
use crate::pki;
use crate::telemetry::observations::Observer;

/// Why the API server should refuse a request that the node made with this certificate. It is an error if we cannot tell.
pub fn denial(
    ledger: &Ledger,
    listed: &ListedNames,
    node: &str,
    sha256: Option<&str>,
) -> Result<Option<&'static str>, StoreError> {
    let standing = ledger.standing(node);
    if listed.revokes(node, standing.as_ref().ok().and_then(Option::as_deref)) {
        return Ok(Some(REVOKED));
    }
    match standing {
        Err(StoreError::Unreadable { is_revoked: true, .. }) => Ok(Some(REVOKED)),
        Err(StoreError::Unreadable { cut_off, .. }) if cut_off.iter().any(|old| Some(old.as_str()) == sha256) => {
            Ok(Some("this certificate has been cut off"))
        }
        standing => Ok(standing?.and_then(|standing| standing.denial(sha256, Timestamp::now()))),
    }
}

/// Whether a [`denial`] holds. Under `mode: observe` only an admin's does, and any other is noted instead.
pub fn is_enforced(ledger: &Ledger, observer: Option<&Observer>, node: &str, why: &'static str) -> bool {
    let is_admins = || why == REVOKED || ledger.standing(node).ok().flatten().is_some_and(|it| it.is_admins_decision());
    let observer = observer.filter(|_| !is_admins());
    observer.inspect(|it| it.note(node, "would have their requests to the API server refused", why)).is_none()
}

/// The node for which the controller manager would sign this request. It accepts weaker requests than we do, so nothing
/// else is checked. `None` means that we cannot be sure how it would read the request.
pub fn requested_node(request: &Request) -> Option<String> {
    let text = str::from_utf8(&request.spec.request.0).ok().filter(|text| text.matches("-----BEGIN").count() == 1)?;
    let block = pem::parse(text).ok()?;
    let (_, parsed) = X509CertificationRequest::from_der(block.contents()).ok()?;
    pki::node_as_authenticated(&parsed.certification_request_info.subject).map(str::to_owned)
}
