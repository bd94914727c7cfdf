//! Makes the machine's key when it is first needed, and signs each request's binding with it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{KeyPair, PublicKeyData, SigningKey};

use super::proof::Proof;
use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::authorizers::self_description;
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::pki;
use crate::system::files::{self, PRIVATE};
use crate::wire::{Fingerprint, Secret};

/// `auto` never chooses it, because every machine can make a key.
pub const PROVER: ProverEntry = ProverEntry { fits: |_| false, flags: Vec::new, build };

struct OwnKey {
    file: PathBuf,
    description: String,
}

/// The key is not made here, because `install` may be preparing an image for many machines.
fn build(context: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    Ok(Box::new(OwnKey {
        file: context.state.join("machine.key"),
        description: self_description::of_this_machine(context.sys),
    }))
}

impl OwnKey {
    fn read(&self) -> Result<KeyPair> {
        let key = KeyPair::try_from(&pki::read_private_key(&self.file)?).ok();
        let key = key.filter(|key| key.is_compatible(&rcgen::PKCS_ECDSA_P256_SHA256));
        key.with_context(|| format!("{} is not an ECDSA P-256 key", self.file.display()))
    }

    fn read_or_make(&self) -> Result<KeyPair> {
        if !self.file.exists() {
            // If another node-join makes one at the same time, the first one stays, and both use it.
            let made = files::write_new(&self.file, &pki::new_key()?.serialize_pem(), PRIVATE);
            ensure!(self.file.exists(), "{:#}", made.err().context("the key was removed")?);
        }
        self.read()
    }
}

impl Prover for OwnKey {
    fn family(&self) -> &'static str {
        "approval"
    }

    fn has_permanent_ids(&self) -> bool {
        false
    }

    fn machine_ids(&self, _: &Deadline) -> Option<Vec<String>> {
        Some(vec![Fingerprint::of_key(&self.read().ok()?.subject_public_key_info()).to_string()])
    }

    fn fingerprint(&self) -> Option<Result<String>> {
        Some(self.read_or_make().map(|key| Fingerprint::of_key(&key.subject_public_key_info()).to_string()))
    }

    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        let key = self.read_or_make()?;
        let public_key = key.subject_public_key_info();
        self_description::announce_fingerprint(&public_key);
        let signature = key.sign((attempt.binding)()?.as_bytes()).context("cannot sign the request")?;
        let proof = Proof {
            public_key: BASE64_STANDARD.encode(public_key),
            signature: BASE64_STANDARD.encode(signature),
            description: self.description.clone(),
        };
        Ok(Some(serde_json::to_string(&proof).context("cannot encode the proof")?.into()))
    }
}
