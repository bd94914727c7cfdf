//! A client for EC2's instance metadata service. It uses IMDSv2 only.

use ureq::http::{Method, StatusCode};

use crate::authorizers::metadata::{Fault, Metadata};
use crate::authorizers::prover::ProverContext;
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::text::printable;

/// Whether the firmware says that this machine is an EC2 instance. On Xen, it has a version such as 4.11.amazon.
pub fn is_on_ec2(context: &ProverContext<'_>) -> bool {
    context.has_dmi_sign(&[("sys_vendor", "amazon ec2"), ("bios_vendor", "amazon ec2"), ("bios_version", ".amazon")])
}

/// The addresses at which the instance metadata service may answer.
pub struct Imds(Vec<Metadata>);

pub struct Session<'a> {
    service: &'a Metadata,
    token: String,
    deadline: &'a Deadline,
}

impl Imds {
    pub fn from_environment() -> Result<Self, Failure> {
        Metadata::candidates("AWS_EC2_METADATA_SERVICE_ENDPOINT", Some("fd00:ec2::254")).map(Self)
    }

    /// This instance's ID, if the service gives one.
    pub fn instance_id(&self, deadline: &Deadline) -> Option<String> {
        let id = self.session(deadline).ok()?.get("meta-data/instance-id").ok()?.trim().to_owned();
        id.strip_prefix("i-")?.bytes().all(|byte| byte.is_ascii_alphanumeric()).then_some(id)
    }

    /// Opens a session. Each attempt opens its own, so that a token never goes stale.
    pub fn session<'a>(&'a self, deadline: &'a Deadline) -> Result<Session<'a>, AttemptError> {
        let mut faults = Vec::new();
        for service in &self.0 {
            let lifetime = ("X-aws-ec2-metadata-token-ttl-seconds", "60");
            match service.call(Method::PUT, "/latest/api/token", lifetime, deadline) {
                Ok(token) => return Ok(Session { service, token: token.trim().to_owned(), deadline }),
                Err(fault @ Fault::Timeout(_)) => {
                    faults.push(format!("{fault} (from a container, the instance's hop limit must be 2 or more)"));
                }
                Err(fault) => faults.push(fault.to_string()),
            }
        }
        Err(AttemptError::retry(format!("metadata service: {}", faults.join("; "))))
    }
}

impl Session<'_> {
    /// Fails without a retry if the instance is in a warm pool. It is about to be stopped, so it must neither become a
    /// node nor wait.
    pub fn check_in_service(&self) -> Result<(), AttemptError> {
        match self.get("meta-data/autoscaling/target-lifecycle-state") {
            Ok(state) if state.starts_with("Warmed:") => Err(AttemptError::Final(Failure::NotYet(format!(
                "this instance is in a warm pool ({})",
                printable(state.trim())
            )))),
            Ok(_) | Err(Fault::Status(_, StatusCode::NOT_FOUND)) => Ok(()),
            Err(fault) => Err(fault.into()),
        }
    }

    pub fn get(&self, path: &str) -> Result<String, Fault> {
        let token = ("X-aws-ec2-metadata-token", self.token.as_str());
        self.service.call(Method::GET, &format!("/latest/{path}"), token, self.deadline)
    }
}
