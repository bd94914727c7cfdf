//! The settings of `tpm`, its facts, and the server's two rounds.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::certificates::{Authorities, Authority, CertificateProblem};
use super::challenge::{Answer, ChallengeKey, Subject};
use super::marshal::Reader;
use super::proof::{MOST_CERTIFICATES, Proof};
use super::public::{DECRYPT, Public, SIGN, TPM_ONLY};
use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::authorizers::self_description;
use crate::authorizers::setup::{DeviceCaFlag, Setup};
use crate::machine::{APPROVED_NAME, Diagnosis, Evidence, FactSchema, Facts, Key, RuleValues, Verifier};
use crate::pki;
use crate::settings::{ConfigPath, ensure_at, or_default};
use crate::system::files;
use crate::text::quoted;
use crate::wire::{NodeName, Refusal};

const CERTIFICATE_STATES: [&str; 6] = ["trusted", "none", "untrusted", "expired", "wrong-usage", "maker-profile"];

pub const SETUP: Setup = Setup {
    device_ca: DeviceCaFlag::Optional,
    check: |choices| {
        let advice = "with tpm, --device-ca and --match ca=COMMON_NAME go together";
        ensure!(choices.rule.has("ca") == choices.has_device_ca, advice);
        Ok(())
    },
    ..Setup::PLAIN
};

pub fn schema() -> FactSchema {
    FactSchema {
        family: "tpm",
        keys: vec![
            Key::new("endorsementKey", is_hash, "the 64 lower-case hex digits that `node-join fingerprint` prints"),
            Key {
                explained_by: Some("certificate"),
                ..Key::new("ca", |name| !name.is_empty(), "\"Acme TPM CA\", the common name of a CA in caFile")
            },
            Key::new(
                "maker",
                |name| !name.is_empty(),
                "\"Infineon Technologies AG\", the organization of a CA in makerCaFile",
            ),
            Key::new(
                "certificate",
                |state| CERTIFICATE_STATES.contains(&state),
                "trusted, none, untrusted, expired, wrong-usage or maker-profile",
            ),
            Key::approved_by(),
        ],
        namings: &[APPROVED_NAME],
        // `maker` is not here, because a maker has certified every TPM that it ever sold.
        approval_unless: Some(&["endorsementKey", "ca"]),
        outlives_disk: true,
        ..FactSchema::default()
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "TpmSettings")]
pub struct Settings {
    /// A secret that every replica has, so that any of them can finish a challenge.
    challenge_key_file: Option<ConfigPath>,
    /// The operator's own CAs, whose certificates can admit a TPM.
    ca_file: Option<ConfigPath>,
    /// Whether those CAs issue certificates that name the TPM's manufacturer, as swtpm's and vSphere's do.
    #[serde(default)]
    ca_uses_maker_profile: bool,
    /// TPM makers' CAs, whose certificates only say who made a TPM.
    maker_ca_file: Option<ConfigPath>,
    /// Node names, by the hash of the endorsement key.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "BTreeMap<String, String>")]
    names: BTreeMap<String, NodeName>,
}

struct Tpms {
    challenge_key: Arc<ChallengeKey>,
    authorities: Authorities,
    names: BTreeMap<String, NodeName>,
}

impl AuthorizerSettings for Settings {
    fn check(&self, _: &[&dyn AuthorizerSettings], has_replicas: bool) -> Result<()> {
        ensure_at!(
            self.challenge_key_file.is_some() || !has_replicas,
            "authorizers.tpm.challengeKeyFile",
            "replicas need the same key, so give each a copy of `openssl rand -hex 32`"
        );
        let mut hashes: BTreeMap<&NodeName, &String> = BTreeMap::new();
        for (hash, name) in &self.names {
            ensure_at!(is_hash(hash), "authorizers.tpm.names", "{} is not 64 lower-case hex digits", quoted(hash));
            ensure_at!(hashes.insert(name, hash).is_none(), "authorizers.tpm.names", "two keys have the name {name}");
        }
        Ok(())
    }

    fn build(&self, context: &BuildContext<'_>) -> Result<AuthorizerParts> {
        let read = |file: &Option<ConfigPath>| {
            let certificates = file.as_ref().map(|file| pki::read_certificates(&file.at(context.folder)));
            certificates.transpose().map(Option::unwrap_or_default)
        };
        let challenge_key = match self.challenge_key_file.as_ref().filter(|_| context.admits) {
            Some(file) => {
                let text = files::read_text(&file.at(context.folder));
                let key = text.and_then(|text| ChallengeKey::new(text.trim().as_bytes()));
                Arc::new(key.context("challengeKeyFile")?)
            }
            None => context.cache.get_or_build(&(), ChallengeKey::random)?,
        };
        // These are checked by themselves first, so that `config check` does not miss an error for want of the other file.
        let own = read(&self.ca_file)?;
        Authorities::new(&own, &[], self.ca_uses_maker_profile)?;
        let authorities = Authorities::new(&own, &read(&self.maker_ca_file)?, self.ca_uses_maker_profile)?;
        Ok(AuthorizerParts {
            verifier: Arc::new(Tpms { challenge_key, authorities, names: self.names.clone() }),
            inventory: None,
        })
    }
}

#[async_trait]
impl Verifier for Tpms {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let proof: Proof = serde_json::from_str(evidence.proof()?)
            .map_err(|_| Refusal::invalid_proof("it must be JSON with endorsementKey and attestationKey"))?;
        let bad_endorsement = |error: anyhow::Error| Refusal::invalid_proof(format_args!("endorsementKey: {error:#}"));
        let endorsement = read_key(&proof.endorsement_key, DECRYPT).map_err(bad_endorsement)?;
        let attestation = read_key(&proof.attestation_key, SIGN)
            .map_err(|error| Refusal::invalid_proof(format_args!("attestationKey: {error:#}")))?;
        let key = endorsement.to_der().map_err(bad_endorsement)?;
        let subject =
            Subject { endorsement: &endorsement, attestation: &attestation, binding: evidence.binding.expose() };
        let now = Timestamp::now();
        let answered = evidence.request.challenge_state.as_ref().zip(proof.answer.as_ref());
        match answered.map(|(state, answer)| self.challenge_key.check(&subject, state, answer, now)) {
            None | Some(Answer::Stale) => {
                Err(Refusal::challenge(self.challenge_key.challenge(&subject, now).map_err(bad_endorsement)?))
            }
            Some(Answer::Wrong) => {
                Err(Refusal::invalid_proof("its answer is wrong, or is to a challenge for another request"))
            }
            Some(Answer::Right) => {
                let mut facts = self.facts(&pki::sha256_hex(&key));
                facts.description = self_description::cleaned(&proof.description);
                self.add_certificate(&mut facts, &key, &proof.certificates, now)?;
                Ok(facts)
            }
        }
    }

    /// A CA that has been taken out of its file no longer vouches for the machine, though a rule may still name its key.
    fn check_still_trusted(&self, proven: &mut Facts) -> Result<(), Refusal> {
        if let Some(key_sha256) = proven.trust_anchor.clone() {
            set_authority(proven, self.authorities.with_key(&key_sha256).ok_or(CertificateProblem::Untrusted));
        }
        Ok(())
    }

    fn warnings(&self) -> Vec<String> {
        self.authorities.warnings.clone()
    }

    fn identify(&self, text: &str) -> Option<Result<Facts, String>> {
        let hash = text.trim().to_ascii_lowercase();
        let advice = || "give the 64 hex digits that `node-join fingerprint` prints".to_owned();
        Some(is_hash(&hash).then(|| self.facts(&hash)).ok_or_else(advice))
    }

    async fn diagnose(&self, _: &[String], rule_values: RuleValues<'_>) -> Vec<Diagnosis> {
        let diagnose = |name: String| {
            let expiry = self.authorities.own().filter(|(own, _)| *own == name).map(|(_, until)| until).max();
            Diagnosis {
                check: format!("the TPM CA {}", quoted(&name)),
                problem: match expiry {
                    None => Some("a rule matches on it, and no CA in caFile has that common name".to_owned()),
                    Some(until) => (until < Timestamp::now()).then(|| format!("it expired at {until}")),
                },
                fix: "Correct the rule's `ca`, or authorizers.tpm.caFile.".to_owned(),
            }
        };
        rule_values("ca").into_iter().map(diagnose).collect()
    }
}

impl Tpms {
    fn facts(&self, hash: &str) -> Facts {
        let given_name = self.names.get(hash);
        let mut facts = Facts { id: format!("tpm:{hash}"), is_name_fixed: given_name.is_some(), ..Facts::default() };
        facts.set_name(APPROVED_NAME, given_name.map_or_else(|| format!("tpm-{hash:.12}"), ToString::to_string));
        facts.set("endorsementKey", [hash]);
        set_authority(&mut facts, Err(CertificateProblem::NoCertificate));
        facts
    }

    /// A certificate that leads to no trusted CA is no error, since a rule may name the key itself.
    fn add_certificate(&self, facts: &mut Facts, key: &[u8], sent: &[String], now: Timestamp) -> Result<(), Refusal> {
        if sent.len() > MOST_CERTIFICATES {
            return Err(Refusal::invalid_proof(format_args!("it has more than {MOST_CERTIFICATES} certificates")));
        }
        let ders: Vec<Vec<u8>> = sent.iter().map(|text| BASE64_STANDARD.decode(text).unwrap_or_default()).collect();
        let Some((leaf, others)) = ders.split_first() else { return Ok(()) };
        let leaf = &pki::parse(leaf).map_err(Refusal::invalid_proof)?;
        let others: &Vec<_> = &others.iter().filter_map(|der| pki::parse(der).ok()).collect();
        if !pki::is_for_key(leaf, key) {
            return Err(Refusal::invalid_proof("its first certificate is not for its endorsement key"));
        }
        match self.authorities.above(leaf, others, now) {
            Err(CertificateProblem::NotYetValid) => {
                return Err(Refusal::clock_skew("The TPM's certificate is not valid yet", now));
            }
            authority => set_authority(facts, authority),
        }
        Ok(())
    }
}

fn set_authority(facts: &mut Facts, authority: Result<&Authority, CertificateProblem>) {
    let name = |is_own: bool| authority.ok().filter(|it| it.is_own == is_own).map(|it| &it.name);
    facts.set("ca", name(true));
    facts.set("maker", name(false));
    let state = match authority {
        Ok(_) => "trusted",
        Err(CertificateProblem::NoCertificate) => "none",
        Err(CertificateProblem::Untrusted | CertificateProblem::NotYetValid) => "untrusted",
        Err(CertificateProblem::WrongUsage) => "wrong-usage",
        Err(CertificateProblem::MakersProfile) => "maker-profile",
        Err(CertificateProblem::Expired) => "expired",
    };
    facts.set("certificate", [state]);
    facts.trust_anchor = authority.ok().map(|it| it.key_sha256.clone());
}

/// Reads a TPM2B_PUBLIC, which must be for a key that stays in its TPM and has this `purpose`.
fn read_key(text: &str, purpose: u32) -> Result<Public> {
    let bytes = BASE64_STANDARD.decode(text).ok().context("it is not base64")?;
    let key = Public::parse(Reader(&bytes).sized()?)?;
    ensure!(key.has(TPM_ONLY | purpose), "its attributes are not those of a restricted key that is fixed to a TPM");
    Ok(key)
}

fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
