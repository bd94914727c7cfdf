//! Signs a GetCallerIdentity call with Signature Version 4, for the server to send.

use anyhow::Context;
use aws_lc_rs::hmac;
use clap::{Arg, value_parser};
use jiff::Timestamp;
use serde::Deserialize;

use super::signed_call::{BODY, DATE_FORMAT, Proof};
use crate::authorizers::aws::imds::{Imds, is_on_ec2};
use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::pki::sha256_hex;
use crate::wire::Secret;

pub const PROVER: ProverEntry = ProverEntry { fits: is_on_ec2, flags, build };

const ROLE_FLAG: &str = "aws-role";

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum AwsRole {
    /// The role that AWS gives to every instance
    #[default]
    InstanceIdentity,
    /// The role of the instance profile, which the server's rule must name
    InstanceProfile,
}

struct SignedCall {
    imds: Imds,
    role: AwsRole,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Credentials {
    access_key_id: String,
    secret_access_key: Secret,
    token: Secret,
}

fn flags() -> Vec<Arg> {
    let help = "With aws-sts: the role whose credentials sign the proof [default: instance-identity]";
    vec![Arg::new(ROLE_FLAG).long(ROLE_FLAG).value_name("ROLE").value_parser(value_parser!(AwsRole)).help(help)]
}

fn build(context: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    let role = context.flags.get_one(ROLE_FLAG).copied().unwrap_or_default();
    Ok(Box::new(SignedCall { imds: Imds::from_environment()?, role }))
}

impl Prover for SignedCall {
    fn family(&self) -> &'static str {
        "aws"
    }

    fn machine_ids(&self, deadline: &Deadline) -> Option<Vec<String>> {
        self.imds.instance_id(deadline).map(|id| vec![id])
    }

    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        let binding = (attempt.binding)()?;
        let session = self.imds.session(attempt.deadline)?;
        session.check_in_service()?;
        let path = match self.role {
            AwsRole::InstanceIdentity => {
                "meta-data/identity-credentials/ec2/security-credentials/ec2-instance".to_owned()
            }
            AwsRole::InstanceProfile => {
                let folder = "meta-data/iam/security-credentials/";
                format!("{folder}{}", session.get(folder)?.trim())
            }
        };
        let credentials: Credentials = serde_json::from_str(&session.get(&path)?)
            .map_err(|_| AttemptError::retry(format!("metadata service: {path} holds no credentials")))?;
        let mut proof = Proof {
            region: session.get("meta-data/placement/region")?.trim().to_owned(),
            access_key_id: credentials.access_key_id,
            session_token: credentials.token,
            date: Timestamp::now().strftime(DATE_FORMAT).to_string(),
            signatures: Default::default(),
        };
        for host in proof.endpoints().1 {
            let signature = sign(&proof, &host, &binding, &credentials.secret_access_key);
            proof.signatures.insert(host, signature.into());
        }
        Ok(Some(serde_json::to_string(&proof).context("cannot encode the proof")?.into()))
    }
}

/// Computes the signature. For one fixed request this takes a few lines, whereas the SDK's signer would add an async
/// runtime to the client.
fn sign(proof: &Proof, host: &str, binding: &str, secret_key: &Secret) -> String {
    let headers: String =
        proof.headers(host, binding).iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let request = format!("POST\n/\n\n{headers}\n{}\n{}", proof.signed_headers(), sha256_hex(BODY.as_bytes()));
    let message =
        format!("AWS4-HMAC-SHA256\n{}\n{}\n{}", proof.date, proof.scope().join("/"), sha256_hex(request.as_bytes()));
    let mac = |key: Vec<u8>, data: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), data.as_bytes()).as_ref().to_vec()
    };
    let key = proof.scope().into_iter().fold(format!("AWS4{}", secret_key.expose()).into_bytes(), mac);
    hex::encode(mac(key, &message))
}
