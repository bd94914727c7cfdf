//! Step one: who is it? An authorizer turns a proof into facts, and does nothing else.

mod alwaysallow;
#[cfg(feature = "aws")]
pub mod aws;
pub mod cache;
mod catalog;
mod facts;
mod gce;
mod x509;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use self::cache::ReloadCache;
pub use self::catalog::Catalog;
pub use self::facts::{Diagnosis, FactSchema, Facts, HostName, Key, Presence, Proven, Remembered};
use crate::pki::Certificate;
use crate::settings::Folder;
use crate::wire::{JoinRequest, ProviderId, Reason, Refusal, Secret};

/// The `authorizers` block of the config file. An authorizer is on if it is there.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    alwaysallow: Option<alwaysallow::Settings>,
    #[cfg(feature = "aws")]
    aws: Option<aws::Settings>,
    #[cfg(feature = "aws")]
    #[serde(rename = "aws-sts")]
    aws_sts: Option<aws::StsSettings>,
    gce: Option<gce::Settings>,
    x509: Option<x509::Settings>,
}

impl Settings {
    /// What can be told without reading a file.
    pub fn check(&self) -> anyhow::Result<()> {
        #[cfg(feature = "aws")]
        aws::accounts(self.aws.as_ref(), self.aws_sts.as_ref())?;
        Ok(())
    }

    pub fn catalog(&self) -> Catalog {
        Catalog(self.all().filter(|(_, _, is_on)| *is_on).map(|(name, schema, _)| (name, schema)).collect())
    }

    /// Every authorizer of this build, on or not.
    pub fn whole_catalog() -> Catalog {
        Catalog(Self::default().all().map(|(name, schema, _)| (name, schema)).collect())
    }

    fn all(&self) -> impl Iterator<Item = (&'static str, &'static FactSchema, bool)> {
        [
            ("alwaysallow", &alwaysallow::VOCABULARY, self.alwaysallow.is_some()),
            #[cfg(feature = "aws")]
            ("aws", &aws::VOCABULARY, self.aws.is_some()),
            #[cfg(feature = "aws")]
            ("aws-sts", &aws::VOCABULARY, self.aws_sts.is_some()),
            ("gce", &gce::VOCABULARY, self.gce.is_some()),
            ("x509", &x509::VOCABULARY, self.x509.is_some()),
        ]
        .into_iter()
    }
}

/// The authorizers that are on.
pub struct Authorizers(BTreeMap<&'static str, Arc<dyn Authorizer>>);

/// What an authorizer may need from the rest of the config.
pub struct BuildContext<'a> {
    pub folder: &'a Folder,
    /// The cluster's CAs and those for mutual TLS, whose certificates identify no machine.
    pub other_cas: &'a [Certificate],
    #[cfg_attr(not(feature = "aws"), allow(dead_code))]
    pub serves_kops: bool,
    pub kept: &'a ReloadCache,
}

/// Gives every value that the rules name for a `match` key.
type Named<'a> = &'a (dyn Fn(&str) -> Vec<String> + Sync);

type Built = anyhow::Result<Arc<dyn Authorizer>>;

impl Authorizers {
    pub fn new(settings: &Settings, around: &BuildContext<'_>) -> anyhow::Result<Self> {
        let mut all = Self(BTreeMap::new());
        all.add("alwaysallow", settings.alwaysallow.as_ref().map(alwaysallow::build))?;
        #[cfg(feature = "aws")]
        for (name, built) in aws::build(settings.aws.as_ref(), settings.aws_sts.as_ref(), around)? {
            all.add(name, built)?;
        }
        all.add("gce", settings.gce.as_ref().map(|settings| gce::build(settings, around)))?;
        all.add("x509", settings.x509.as_ref().map(|settings| x509::build(settings, around)))?;
        ensure!(!all.0.is_empty(), "authorizers: none is on; turn one on with, say, `alwaysallow: {{}}`");
        Ok(all)
    }

    /// For a command that asks clouds about machines, and admits none.
    pub fn for_admin(settings: &Settings, folder: &Folder) -> anyhow::Result<Self> {
        Self::new(settings, &BuildContext { folder, other_cas: &[], serves_kops: false, kept: &ReloadCache::default() })
    }

    fn add(&mut self, name: &'static str, built: Option<Built>) -> anyhow::Result<()> {
        self.0.extend(built.transpose().with_context(|| format!("authorizers.{name}"))?.map(|built| (name, built)));
        Ok(())
    }

    pub fn names(&self) -> Vec<&'static str> {
        self.0.keys().copied().collect()
    }

    /// The name as we know it, so that a caller's own text never reaches a log or a metric.
    pub fn known(&self, name: &str) -> Option<&'static str> {
        self.0.get_key_value(name).map(|(name, _)| *name)
    }

    /// Whether the connection's client certificate is this authorizer's proof, and so not a matter for mutual TLS.
    pub fn judges_client_certificate(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|authorizer| authorizer.judges_client_certificate())
    }

    /// Whether this machine's cloud can be asked about many machines in one call.
    pub fn batches_look_ups(&self, machine: &str) -> bool {
        let family = machine.split(':').next();
        self.0.values().any(|authorizer| Some(authorizer.schema().family) == family && authorizer.batches_look_ups())
    }

    /// A machine that proved itself before, as it stood then.
    pub fn recall(&self, machine: &Remembered<'_>) -> Result<Attested, Refusal> {
        // Either proof of a cloud can speak for the machines of the other.
        let family = machine.id.split(':').next();
        let sibling = || self.0.iter().find(|(_, authorizer)| Some(authorizer.schema().family) == family);
        let (name, authorizer) = self.0.get_key_value(machine.authorizer).or_else(sibling).ok_or_else(|| {
            Refusal::new(Reason::NoRuleMatched, format!("The authorizer {} is no longer on.", machine.authorizer))
        })?;
        Ok(Attested { name, authorizer: Arc::clone(authorizer), facts: machine.facts(authorizer.schema()) })
    }

    /// Whether a machine of a cloud still exists.
    pub async fn presence(&self, machine: &Remembered<'_>) -> Result<Presence, Refusal> {
        match self.recall(machine) {
            Ok(Attested { authorizer, facts, .. }) => authorizer.presence(&facts).await,
            Err(off) => Err(Refusal::outage(Reason::CloudUnavailable, off.detail)),
        }
    }

    /// The machines that a provider ID may mean, on the admin's word and with no proof.
    pub async fn locate(&self, provider_id: &ProviderId, named: Named<'_>) -> Result<Vec<Attested>, Refusal> {
        let mut found = Vec::new();
        for (name, authorizer) in &self.0 {
            let attest = |facts: Facts| Attested { name, authorizer: Arc::clone(authorizer), facts };
            found.extend(authorizer.locate(provider_id, named).await?.into_iter().map(attest));
        }
        Ok(found)
    }

    /// What would keep machines from joining. `provider_ids` show where they are.
    pub async fn diagnose(&self, provider_ids: &[String], named: Named<'_>) -> Vec<Diagnosis> {
        let mut all: Vec<Diagnosis> = Vec::new();
        for authorizer in self.0.values() {
            let found = authorizer.diagnose(provider_ids, named).await;
            let new: Vec<_> =
                found.into_iter().filter(|new| all.iter().all(|known| known.check != new.check)).collect();
            all.extend(new);
        }
        all
    }

    /// Checks a proof that the admin has, apart from any request.
    pub async fn verify_alone(&self, name: &str, proof: &str) -> Result<Attested, Refusal> {
        let binding = self.0.get(name).map_or(Ok(String::new()), |authorizer| authorizer.binding_in(proof))?;
        let request = JoinRequest {
            authorizer: name.to_owned(),
            proof: Some(proof.to_owned().into()),
            node_name: Some(proof.trim().to_owned()),
            credential: Default::default(),
            client_csr: None,
            serving_csr: None,
            join_secret: None,
        };
        let certificates = crate::pki::certificates(proof).unwrap_or_default().into();
        let (caller, binding) = ([127, 0, 0, 1].into(), binding.into());
        self.verify(&Evidence { request, caller, certificates, binding, is_from_kops: false }).await
    }

    /// Checks the proof.
    pub async fn verify(&self, evidence: &Evidence) -> Result<Attested, Refusal> {
        let (name, authorizer) = self.0.get_key_value(evidence.request.authorizer.as_str()).ok_or_else(|| {
            Refusal::malformed(format!(
                "`authorizer` must be one that this server has on: {}.",
                self.names().join(", ")
            ))
        })?;
        let facts = authorizer.verify(evidence).await?;
        Ok(Attested { name, authorizer: Arc::clone(authorizer), facts })
    }
}

/// Everything that a caller presented.
pub struct Evidence {
    pub request: JoinRequest,
    /// The connection's peer. An IPv4-mapped address has been made plain IPv4.
    pub caller: IpAddr,
    /// The TLS client's chain. It holds the first one's key; nothing else has been checked.
    pub certificates: Arc<[Certificate]>,
    /// What a proof that can carry the caller's data must carry.
    pub binding: Secret,
    /// The kops client sends AWS's document in its DSA form.
    #[cfg_attr(not(feature = "aws"), allow(dead_code))]
    pub is_from_kops: bool,
}

impl Evidence {
    fn proof(&self) -> Result<&str, Refusal> {
        let proof = self.request.proof.as_ref().map(|proof| proof.expose()).filter(|proof| !proof.trim().is_empty());
        proof.ok_or_else(|| Refusal::malformed("`proof` is missing or empty. Send what the metadata service served."))
    }
}

#[async_trait]
trait Authorizer: Send + Sync {
    fn schema(&self) -> &'static FactSchema;

    /// The facts that the proof itself shows, which include the machine's ID.
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal>;

    /// The caller's proof held, and was a stranger's. That matters where checking it cost a call.
    fn penalize_source(&self, _caller: IpAddr) {}

    /// Adds what the cloud knows. A record that is not whole yet is a retry. A fact that costs a call of its own is
    /// left out unless it is among the `wanted` keys.
    async fn look_up(&self, proven: Facts, _wanted: &[&str]) -> Result<Facts, Refusal> {
        Ok(proven)
    }

    /// With no cloud to say otherwise, a machine exists.
    async fn presence(&self, _proven: &Facts) -> Result<Presence, Refusal> {
        Ok(Presence::Present)
    }

    /// What a proof would show, for each machine that the provider ID may mean.
    async fn locate(&self, _: &ProviderId, _: Named<'_>) -> Result<Vec<Facts>, Refusal> {
        Ok(Vec::new())
    }

    async fn diagnose(&self, _provider_ids: &[String], _: Named<'_>) -> Vec<Diagnosis> {
        Vec::new()
    }

    /// The binding that a proof says it was made for. Never for a join, where that is the request's to say.
    fn binding_in(&self, _proof: &str) -> Result<String, Refusal> {
        Ok(String::new())
    }

    fn batches_look_ups(&self) -> bool {
        false
    }

    fn judges_client_certificate(&self) -> bool {
        false
    }
}

/// A machine whose proof holds, before the cloud has been asked about it.
#[derive(Clone)]
pub struct Attested {
    name: &'static str,
    authorizer: Arc<dyn Authorizer>,
    facts: Facts,
}

impl Attested {
    pub fn authorizer(&self) -> &'static str {
        self.name
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn penalize_source(&self, caller: IpAddr) {
        self.authorizer.penalize_source(caller);
    }

    pub async fn look_up(self, wanted: &[&str]) -> Result<Machine, Refusal> {
        let proven = Proven::of(&self.facts);
        Ok(Machine {
            authorizer: self.name,
            schema: self.authorizer.schema(),
            proven,
            facts: self.authorizer.look_up(self.facts, wanted).await?,
        })
    }
}

/// A machine that has been identified. Only an authorizer makes one.
#[derive(Clone)]
pub struct Machine {
    schema: &'static FactSchema,
    authorizer: &'static str,
    proven: Proven,
    facts: Facts,
}

impl Machine {
    pub fn schema(&self) -> &'static FactSchema {
        self.schema
    }

    pub fn proven(&self) -> &Proven {
        &self.proven
    }

    pub fn authorizer(&self) -> &'static str {
        self.authorizer
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }
}
