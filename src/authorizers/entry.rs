//! What an authorizer gives the server: its settings, and how to build its verifier from them.

use std::any::Any;
use std::sync::Arc;

use anyhow::Result;

use super::reload::ReloadCache;
use crate::limits::BackEnd;
use crate::machine::{FactSchema, Inventory, Verifier};
use crate::pki::Certificate;
use crate::settings::Folder;

/// Implemented by the type of an authorizer's block in the config file.
pub trait AuthorizerSettings: Sync {
    /// Reads its files, and makes its verifier. Nothing may be sent yet, so that an outage cannot stop the server.
    fn build(&self, context: &BuildContext<'_>) -> Result<AuthorizerParts>;

    /// Finds errors that can be seen without reading a file. `all` are the settings of every authorizer that is on.
    fn check(&self, _all: &[&dyn AuthorizerSettings], _has_replicas: bool) -> Result<()> {
        Ok(())
    }

    /// The facts that it gives, if these settings declare some beyond those of its module's `schema`.
    fn declared_schema(&self) -> Option<FactSchema> {
        None
    }

    /// The service that it calls, if any, while a request waits.
    fn back_end(&self) -> BackEnd {
        BackEnd::CLOUD
    }

    /// Settings that the other authorizers of its family use too.
    #[cfg_attr(not(feature = "aws"), allow(dead_code))]
    fn shared(&self) -> Option<&dyn Any> {
        None
    }
}

/// What an authorizer may need from the rest of the config.
#[cfg_attr(not(feature = "aws"), allow(dead_code))]
pub struct BuildContext<'a> {
    pub folder: &'a Folder,
    /// The cluster's CAs and those for mutual TLS. Their certificates identify no machine.
    pub other_cas: &'a [Certificate],
    /// The formats, beyond the usual one, in which this server's protocols send proofs.
    pub proof_formats: &'a [&'static str],
    pub cache: &'a ReloadCache,
    /// The settings of every authorizer that is on.
    pub all: &'a [&'a dyn AuthorizerSettings],
    /// False for an admin's command, which need not have the server's secrets.
    pub admits: bool,
}

pub struct AuthorizerParts {
    pub verifier: Arc<dyn Verifier>,
    /// Absent if there is no cloud to ask.
    pub inventory: Option<Arc<dyn Inventory>>,
}
