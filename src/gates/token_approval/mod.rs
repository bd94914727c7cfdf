//! Refuses tokens while the cluster would approve their CSRs by itself, since it would do so for any node's name.

use std::time::Duration;

use anyhow::bail;
use async_trait::async_trait;
use kube::Client;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::gate::{BuildContext, Gate, GateEntry};
use crate::decision::Candidate;
use crate::kube::csr::{self, TOKEN_GROUP, TOKEN_USER};
use crate::kube::{CallError, Right};
use crate::wire::{CredentialKind, Reason, Refusal};

/// How long an answer is reused. RBAC can change at any time, so it is not asked just once.
const FRESH_FOR: Duration = Duration::from_secs(2);

struct TokenApproval {
    client: Client,
    accept_auto_approval: bool,
    latest: Mutex<Option<(Instant, Result<(), Refusal>)>>,
}

pub struct Entry;

#[async_trait]
impl GateEntry for Entry {
    async fn build(&self, context: &BuildContext<'_>) -> anyhow::Result<Option<Box<dyn Gate>>> {
        let (Some(client), Some(tokens)) = (context.client, context.tokens) else { return Ok(None) };
        let accept_auto_approval = tokens.accept_auto_approval;
        Ok(Some(Box::new(TokenApproval { client: client.clone(), accept_auto_approval, latest: Mutex::new(None) })))
    }
}

#[async_trait]
impl Gate for TokenApproval {
    async fn check(&self, candidate: &Candidate<'_>) -> Result<(), Refusal> {
        if self.accept_auto_approval || candidate.machine().evidence().request.credential != CredentialKind::Token {
            return Ok(());
        }
        let mut latest = self.latest.lock().await;
        if let Some((_, answer)) = latest.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return answer.clone();
        }
        let answer = match self.binding_for(csr::FIRST_APPROVAL).await {
            Ok(None) => Ok(()),
            Ok(Some(binding)) => Err(Refusal::new(Reason::TokensUnsafe, unsafe_because(&binding))),
            // The API server is the ledger too, and a caller should hear the same whichever credential it asks for.
            Err(error) if error.downcast_ref().is_some_and(|error: &CallError| !error.is_forbidden()) => {
                Err(Refusal::outage(Reason::LedgerUnavailable, error))
            }
            Err(error) => Err(Refusal::outage(Reason::SignerUnavailable, error)),
        };
        *latest = Some((Instant::now(), answer.clone()));
        answer
    }

    async fn report(&self) {
        while let Err(error) = self.try_report().await {
            tracing::warn!(%error, "cannot tell yet whether tokens are safe to issue");
            tokio::time::sleep(Duration::from_secs(30)).await;
        }
    }
}

impl TokenApproval {
    async fn try_report(&self) -> anyhow::Result<()> {
        match self.binding_for(csr::FIRST_APPROVAL).await? {
            Some(binding) if self.accept_auto_approval => tracing::warn!(
                binding,
                "INSECURE: tokens.acceptAutoApproval is set, and each token can get any node's certificate"
            ),
            Some(binding) => tracing::error!("{}", unsafe_because(&binding)),
            None => {}
        }
        if self.binding_for(csr::RESOURCE).await?.is_none() {
            tracing::warn!(
                "tokens cannot file a CSR; bind the group {TOKEN_GROUP} to the ClusterRole system:node-bootstrapper"
            );
        }
        Ok(())
    }

    /// Describes the binding that lets one of our tokens create `target`, if there is one.
    async fn binding_for(&self, target: &str) -> anyhow::Result<Option<String>> {
        let status = Right::new("create", target).check_for(&self.client, TOKEN_USER).await?;
        if status.allowed {
            return Ok(Some(status.reason.unwrap_or_else(|| "an authorizer other than RBAC".to_owned())));
        }
        // A binding to a role that does not exist grants nothing. Any other failure could hide a grant.
        match status.evaluation_error.filter(|error| !error.trim_end_matches(']').ends_with("not found")) {
            Some(error) => bail!("the API server cannot tell what a token may do: {error}"),
            None => Ok(None),
        }
    }
}

fn unsafe_because(binding: &str) -> String {
    format!(
        "No token is issued, because the cluster would approve its request for any node's name ({binding}). The admin \
         narrows that binding, or sets tokens.acceptAutoApproval. Certificates are not affected."
    )
}
