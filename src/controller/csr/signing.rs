//! Signs an approved CSR on one replica only.
//!
//! Every replica sees each request. The one whose conditional write puts a claim on it signs, and the others wait for
//! a while before they claim it in turn. The certificate is written before the approval, so the controller manager
//! leaves the request alone.

use std::sync::Arc;

use anyhow::Result;
use kube::Api;

use crate::admission::Admission;
use crate::issuer::{ApprovedRequest, SigningError};
use crate::kube::csr::{self, Request};
use crate::ledger::{Event, Lineage, RecordError, Rejection};

pub enum Signing {
    /// The request as it is now, with its certificate.
    Done(Box<Request>),
    /// The same with no certificate, which is up to the controller manager.
    Left(Box<Request>),
    /// The same, because we could not sign. An outage of our signer must not let running nodes expire.
    Failed(Box<Request>, anyhow::Error),
    /// The same, because its token has been used or ended since it was judged. It must be denied.
    Refused(Box<Request>, Rejection),
}

pub async fn sign(
    admission: &Admission,
    api: &Api<Request>,
    request: &Request,
    approved: &ApprovedRequest,
) -> Result<Signing> {
    let signing = try_to_sign(admission, api, request, approved).await?;
    let Lineage::Token(token) = &approved.lineage else { return Ok(signing) };
    // Recording our own certificate pins its token. For anyone else's, we pin the token before we approve.
    let latest = match &signing {
        Signing::Done(latest) if csr::is_signed(request) => latest,
        Signing::Left(latest) | Signing::Failed(latest, _) => latest,
        Signing::Done(_) | Signing::Refused(..) => return Ok(signing),
    };
    match admission.ledger.record_after(Arc::clone(&approved.record), &Event::UseToken(token.clone())).await {
        Ok(_) => Ok(signing),
        Err(RecordError::Rejected(rejection)) => Ok(Signing::Refused(latest.clone(), rejection)),
        Err(error) => Err(error.into()),
    }
}

async fn try_to_sign(
    admission: &Admission,
    api: &Api<Request>,
    request: &Request,
    approved: &ApprovedRequest,
) -> Result<Signing> {
    let unchanged = || Box::new(request.clone());
    if csr::is_signed(request) {
        return Ok(Signing::Done(unchanged()));
    }
    // Only the controller manager knows the cluster's own lifetime, so it has the first turn at such a request.
    let is_ours = approved.lifetime.is_some() || !csr::is_pending(request);
    let Some(authority) = admission.issuer.authority().filter(|_| is_ours) else {
        return Ok(Signing::Left(unchanged()));
    };
    // A kubelet would install a certificate that does not work, and could then ask for no other.
    if let Err(error) = authority.check_accepted_by(&admission.api_server_cas.lock()) {
        return Ok(Signing::Failed(unchanged(), error));
    }
    let claimed = match csr::claim(api, request).await {
        Err(error) if error.is_forbidden() => return Ok(Signing::Failed(unchanged(), error.into())),
        claimed => claimed?,
    };
    match authority.sign_request(approved, csr::asked_lifetime(request), &admission.ledger).await {
        Ok(chain) => Ok(Signing::Done(csr::write_certificate(api, claimed, chain).await?.into())),
        Err(SigningError::Signer(error)) => Ok(Signing::Failed(claimed.into(), error)),
        Err(SigningError::Ledger(RecordError::Rejected(rejection)))
            if matches!(approved.lineage, Lineage::Token(_)) =>
        {
            Ok(Signing::Refused(claimed.into(), rejection))
        }
        Err(SigningError::Ledger(error)) => Err(error.into()),
    }
}
