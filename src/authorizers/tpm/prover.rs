//! Shows the TPM's keys in the first round, and has it decrypt the server's challenge in the second.

use std::cell::OnceCell;
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Arg, value_parser};

use super::device::{CommandError, Tpm};
use super::endorsement::Endorsement;
use super::marshal::sized;
use super::proof::{self, CREDENTIAL_HEADER, MOST_CERTIFICATES, Proof};
use super::public::Public;
use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::authorizers::self_description;
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::pki;
use crate::system::files;
use crate::wire::Secret;

/// `auto` does not choose it for having a TPM, since most cloud VMs have one too.
pub const PROVER: ProverEntry = ProverEntry { fits: |_| false, flags, build };

/// The kernel's resource manager, through which programs can share the TPM.
const USUAL_DEVICE: &str = "/dev/tpmrm0";

struct TpmProver {
    device: PathBuf,
    certificate_file: Option<PathBuf>,
    password_file: Option<PathBuf>,
    description: String,
    /// The public keys, which are read only once, because a TPM can be slow.
    keys: OnceCell<Keys>,
}

struct Keys {
    endorsement: Endorsement,
    attestation: Public,
    /// The endorsement key, as a SubjectPublicKeyInfo.
    der: Vec<u8>,
}

fn flags() -> Vec<Arg> {
    let path = |name: &'static str, value: &'static str, help: &'static str| {
        Arg::new(name).long(name).value_name(value).value_parser(value_parser!(PathBuf)).help(help)
    };
    vec![
        path("tpm", "PATH", "With tpm: the TPM's device, or a Unix socket [default: /dev/tpmrm0]"),
        path(
            "tpm-certificate",
            "FILE",
            "With tpm: the endorsement key's certificate in PEM, in place of the TPM's own",
        ),
        path("tpm-password-file", "FILE", "With tpm: the endorsement hierarchy's password, if it has one"),
    ]
}

/// The TPM is not opened here, because `install` may be preparing an image on another machine.
fn build(context: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    let path = |flag: &str| context.flags.get_one::<PathBuf>(flag).cloned();
    Ok(Box::new(TpmProver {
        device: path("tpm").unwrap_or_else(|| USUAL_DEVICE.into()),
        certificate_file: path("tpm-certificate"),
        password_file: path("tpm-password-file"),
        description: self_description::of_this_machine(context.sys),
        keys: OnceCell::new(),
    }))
}

impl TpmProver {
    fn with_tpm<T>(&self, work: impl FnOnce(&mut Tpm) -> Result<T>) -> Result<T> {
        let password = self.password_file.as_deref().map(files::read_text).transpose()?.unwrap_or_default();
        let password = password.trim_end_matches(['\r', '\n']);
        let outcome = Tpm::open(&self.device, password.into()).and_then(|mut tpm| work(&mut tpm));
        let outcome = match outcome {
            Err(error) if is_wrong_password(&error) => Err(error.context("give its password with --tpm-password-file")),
            outcome => outcome,
        };
        outcome.with_context(|| format!("the TPM at {}", self.device.display()))
    }

    fn keys(&self) -> Result<&Keys> {
        if let Some(keys) = self.keys.get() {
            return Ok(keys);
        }
        let given = self.certificate_file.as_deref().map(pki::read_certificates).transpose()?;
        let keys = self.with_tpm(|tpm| {
            let endorsement = Endorsement::find(tpm, given)?;
            let attestation = tpm.derive(&Public::attestation_template())?.public;
            Ok(Keys { der: endorsement.public.to_der()?, endorsement, attestation })
        })?;
        Ok(self.keys.get_or_init(|| keys))
    }

    fn activate(&self, keys: &Keys, challenge: &str) -> Result<Vec<u8>> {
        let file = BASE64_STANDARD.decode(challenge).unwrap_or_default();
        let wrapped = file.strip_prefix(&CREDENTIAL_HEADER).context("the server's challenge is not a credential")?;
        self.with_tpm(|tpm| {
            let endorsement = keys.endorsement.source.load(tpm)?.context("its endorsement key has been removed")?;
            let attestation = tpm.derive(&Public::attestation_template())?;
            tpm.activate(&attestation, &endorsement, wrapped)
        })
    }
}

impl Prover for TpmProver {
    fn family(&self) -> &'static str {
        "tpm"
    }

    /// A TPM that is given a certificate for another of its keys shows that key from then on.
    fn has_permanent_ids(&self) -> bool {
        false
    }

    fn machine_ids(&self, _: &Deadline) -> Option<Vec<String>> {
        Some(vec![pki::sha256_hex(&self.keys().ok()?.der)])
    }

    fn fingerprint(&self) -> Option<Result<String>> {
        Some(self.keys().map(|keys| pki::sha256_hex(&keys.der)))
    }

    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        let keys = self.keys().map_err(to_attempt_error)?;
        self_description::announce_fingerprint(&keys.der);
        let mut answer = None;
        if let Some(challenge) = attempt.challenge {
            let credential = self.activate(keys, challenge).map_err(to_attempt_error)?;
            answer = Some(hex::encode(proof::answer(&credential, &(attempt.binding)()?)));
        }
        let encode = |key: &Public| BASE64_STANDARD.encode(sized(&key.to_bytes()));
        let certificates = keys.endorsement.certificates.iter().take(MOST_CERTIFICATES);
        let proof = Proof {
            endorsement_key: encode(&keys.endorsement.public),
            attestation_key: encode(&keys.attestation),
            certificates: certificates.map(|der| BASE64_STANDARD.encode(der)).collect(),
            description: self.description.clone(),
            answer,
        };
        Ok(Some(serde_json::to_string(&proof).context("cannot encode the proof")?.into()))
    }
}

fn is_wrong_password(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(CommandError::is_wrong_password)
}

/// A device can appear late in a boot, so only a wrong password is final.
fn to_attempt_error(error: anyhow::Error) -> AttemptError {
    let message = format!("{error:#}");
    if is_wrong_password(&error) { AttemptError::Final(Failure::Usage(message)) } else { AttemptError::retry(message) }
}
