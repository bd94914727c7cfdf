//! Certificates that another server signs, for a protocol that stands in front of it.

use async_trait::async_trait;

use crate::ledger::{CertificateEntry, Offer};
use crate::wire::Refusal;

/// One request that can be passed on to the server that signs.
#[async_trait]
pub trait Relay: Send + Sync {
    /// Gets that server's reply, and checks that it holds only what the offer allows.
    async fn fetch(&self, offer: &Offer<'_>) -> Result<RelayedReply, Refusal>;
}

pub struct RelayedReply {
    /// The body to hand out.
    pub reply: Vec<u8>,
    /// Every certificate in it.
    pub entries: Vec<CertificateEntry>,
}
