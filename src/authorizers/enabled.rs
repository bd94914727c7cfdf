//! The authorizers that a config turns on, and which of them a request or a record is for.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use super::reload::ReloadCache;
use crate::limits::{BackEndLimiter, BackEndLimits};
use crate::machine::{
    Authorizer, Catalog, Diagnosis, Evidence, FactSchema, IdentifiedMachine, Presence, Proved, Recalled, RuleValues,
    Simulated, StoredMachine,
};
use crate::pki::{self, Certificate};
use crate::settings::Folder;
use crate::wire::{JoinRequest, ProviderId, Reason, Refusal};

/// The authorizers that are on, before any has been built.
pub struct EnabledAuthorizers<'a>(pub(super) Vec<Entry<'a>>);

pub(super) struct Entry<'a> {
    name: &'static str,
    schema: Arc<FactSchema>,
    settings: &'a dyn AuthorizerSettings,
}

pub struct Authorizers(BTreeMap<&'static str, Authorizer>);

impl<'a> Entry<'a> {
    pub fn new(name: &'static str, schema: fn() -> FactSchema, settings: &'a dyn AuthorizerSettings) -> Self {
        Self { name, schema: settings.declared_schema().unwrap_or_else(schema).into(), settings }
    }

    fn build(&self, context: &BuildContext<'_>) -> Result<AuthorizerParts> {
        self.settings.build(context).with_context(|| format!("authorizers.{}", self.name))
    }

    fn warnings(&self, parts: &AuthorizerParts) -> Vec<String> {
        parts.verifier.warnings().iter().map(|warning| format!("authorizers.{}: {warning}", self.name)).collect()
    }
}

impl EnabledAuthorizers<'_> {
    /// Finds errors that can be seen without reading a file.
    pub fn check(&self, has_replicas: bool) -> Result<()> {
        ensure!(!self.0.is_empty(), "authorizers: none is on; turn one on with, say, `alwaysallow: {{}}`");
        let all = self.settings();
        all.iter().try_for_each(|settings| settings.check(&all, has_replicas))
    }

    pub fn catalog(&self) -> Catalog {
        Catalog(self.0.iter().map(|entry| (entry.name, Arc::clone(&entry.schema))).collect())
    }

    /// Builds every authorizer that is on. [`BuildContext`] describes the arguments.
    pub fn build(
        &self,
        folder: &Folder,
        other_cas: &[Certificate],
        proof_formats: &[&'static str],
        cache: &ReloadCache,
        limits: BackEndLimits,
    ) -> Result<Authorizers> {
        let all = &self.settings();
        self.build_in(&BuildContext { folder, other_cas, proof_formats, cache, all, admits: true }, limits)
    }

    /// Builds the authorizers for an admin's command, which asks clouds about machines but admits none.
    pub fn build_for_admin(&self, folder: &Folder) -> Result<Authorizers> {
        let (cache, all) = (&ReloadCache::default(), &self.settings());
        let context = BuildContext { folder, other_cas: &[], proof_formats: &[], cache, all, admits: false };
        self.build_in(&context, BackEndLimits::NONE)
    }

    /// Builds each authorizer by itself, and gives its warnings. It does so without the server's secrets and then with
    /// them, so that one which is missing hides no other error.
    pub fn try_each(&self, folder: &Folder, other_cas: &[Certificate]) -> Vec<Result<Vec<String>>> {
        let (cache, all) = (&ReloadCache::default(), &self.settings());
        let build = |entry: &Entry<'_>, admits: bool| {
            let context = BuildContext { folder, other_cas, proof_formats: &[], cache, all, admits };
            entry.build(&context).map(|parts| entry.warnings(&parts))
        };
        self.0.iter().flat_map(|entry| [build(entry, false), build(entry, true)]).collect()
    }

    fn build_in(&self, context: &BuildContext<'_>, limits: BackEndLimits) -> Result<Authorizers> {
        let mut authorizers = BTreeMap::new();
        for entry @ &Entry { name, ref schema, settings } in &self.0 {
            let parts = entry.build(context)?;
            entry.warnings(&parts).iter().for_each(|warning| tracing::warn!("{warning}"));
            let AuthorizerParts { verifier, inventory } = parts;
            let [proofs, look_ups] = [(); 2].map(|()| BackEndLimiter::new(settings.back_end(), limits));
            let schema = Arc::clone(schema);
            authorizers.insert(name, Authorizer { name, schema, verifier, inventory, proofs, look_ups });
        }
        Ok(Authorizers(authorizers))
    }

    fn settings(&self) -> Vec<&dyn AuthorizerSettings> {
        self.0.iter().map(|entry| entry.settings).collect()
    }
}

impl Authorizers {
    pub fn names(&self) -> Vec<&'static str> {
        self.0.keys().copied().collect()
    }

    pub fn get(&self, name: &str) -> Option<&Authorizer> {
        self.0.get(name)
    }

    /// The authorizer with which a machine is only its name, if that is on.
    pub fn self_named(&self) -> Option<&'static str> {
        self.0.values().find(|authorizer| authorizer.schema.self_named).map(|authorizer| authorizer.name)
    }

    /// Checks a request's proof.
    pub async fn verify_proof<'r>(&self, evidence: &'r Evidence) -> Result<IdentifiedMachine<'_, Proved<'r>>, Refusal> {
        let unknown = || {
            Refusal::malformed(format!(
                "`authorizer` must be one that this server has on: {}.",
                self.names().join(", ")
            ))
        };
        self.get(&evidence.request.authorizer).ok_or_else(unknown)?.verify_proof(evidence).await
    }

    /// Checks a proof that the admin has, apart from any request. For some authorizers, it is only a fingerprint.
    pub async fn simulate_proof(&self, name: &str, proof: &str) -> Result<IdentifiedMachine<'_, Simulated>, Refusal> {
        if let Some(identified) = self.get(name).and_then(|authorizer| authorizer.identify(proof)) {
            return identified;
        }
        let binding = self.get(name).map_or(Ok(String::new()), |authorizer| authorizer.verifier.binding_in(proof))?;
        let request = JoinRequest {
            authorizer: name.to_owned(),
            proof: Some(proof.to_owned().into()),
            node_name: Some(proof.trim().to_owned()),
            ..JoinRequest::default()
        };
        let evidence = Evidence {
            request,
            request_id: String::new(),
            caller: [127, 0, 0, 1].into(),
            certificates: pki::certificates(proof).unwrap_or_default().into(),
            binding: binding.into(),
            proof_format: None,
            mutual_tls: None,
        };
        Ok(self.verify_proof(&evidence).await?.simulated())
    }

    /// See [`Authorizer::recall`]. It fails if the machine's authorizer is no longer on.
    pub fn recall(
        &self,
        machine: &StoredMachine<'_>,
    ) -> Result<(IdentifiedMachine<'_, Recalled>, Option<Refusal>), Refusal> {
        Ok(self.for_record(machine).map_err(|why| Refusal::new(Reason::NoRuleMatched, why))?.recall(machine))
    }

    /// Whether a machine on record still exists.
    pub async fn presence(&self, machine: &StoredMachine<'_>) -> Result<Presence, Refusal> {
        self.for_record(machine).map_err(|why| Refusal::outage(Reason::CloudUnavailable, why))?.presence(machine).await
    }

    /// Whether this machine's cloud can be asked about many machines in one call.
    pub fn batches_look_ups(&self, machine: &StoredMachine<'_>) -> bool {
        self.for_record(machine).is_ok_and(|authorizer| authorizer.inventory.iter().any(|it| it.batches_look_ups()))
    }

    /// Whether the machine with this provider ID costs a call of its own to a cloud.
    pub fn asks_one_by_one(&self, id: &ProviderId) -> bool {
        let of_cloud = self.0.values().filter(|it| id.as_str().split(':').next() == Some(it.schema.family));
        of_cloud.flat_map(|it| &it.inventory).any(|inventory| !inventory.batches_look_ups())
    }

    /// The machines that a provider ID may mean, on the admin's word and with no proof.
    pub async fn locate(
        &self,
        id: &ProviderId,
        values: RuleValues<'_>,
    ) -> Result<Vec<IdentifiedMachine<'_, Recalled>>, Refusal> {
        let mut found = Vec::new();
        for authorizer in self.0.values() {
            found.extend(authorizer.locate(id, values).await?);
        }
        Ok(found)
    }

    /// Finds what would keep machines from joining. A check that two authorizers share is reported once.
    pub async fn diagnose(&self, provider_ids: &[String], values: RuleValues<'_>) -> Vec<Diagnosis> {
        let mut all: Vec<Diagnosis> = Vec::new();
        for authorizer in self.0.values() {
            let mut found = authorizer.verifier.diagnose(provider_ids, values).await;
            found.retain(|new| all.iter().all(|known| known.check != new.check));
            all.extend(found);
        }
        all
    }

    /// The authorizer that the machine joined by, or else another of its family.
    fn for_record(&self, machine: &StoredMachine<'_>) -> Result<&Authorizer, String> {
        let relative = || self.0.values().find(|authorizer| authorizer.schema.family == machine.family());
        self.get(machine.authorizer)
            .or_else(relative)
            .ok_or_else(|| format!("The authorizer {} is no longer on.", machine.authorizer))
    }
}
