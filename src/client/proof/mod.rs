//! How a machine gets its proof: one [`Prover`] for each authorizer.

mod alwaysallow;
mod aws;
mod aws_sts;
mod dmi;
mod gce;
mod metadata;
mod x509;

use std::path::Path;

use clap::builder::PossibleValuesParser;

pub use self::aws_sts::AwsRole;
#[cfg(feature = "server")]
pub use self::{alwaysallow::host_name, aws::Imds};
use super::retry::{AttemptError, Deadline};
use super::transport::Server;
use super::{Failure, Options};
use crate::text::printable;
use crate::wire::Secret;

pub const AUTO: &str = "auto";

/// Works out what ties a proof to this request. It asks the server for its cluster's name, so only a proof that can
/// carry it calls this.
pub type Binding<'a> = &'a dyn Fn() -> Result<String, AttemptError>;

pub trait Prover {
    /// Called for each request.
    fn prove(&self, binding: Binding<'_>, deadline: &Deadline) -> Result<Option<Secret>, AttemptError>;

    /// The name that the machine gives itself. Only alwaysallow lets it.
    fn node_name(&self) -> Option<String> {
        None
    }
}

type Build = fn(&Options) -> Result<Box<dyn Prover>, Failure>;

/// Where `auto` has a choice, it takes the first of these.
const PROVERS: &[(&str, Build)] = &[
    ("alwaysallow", alwaysallow::build),
    ("aws", aws::build),
    ("aws-sts", aws_sts::build),
    ("gce", gce::build),
    ("x509", x509::build),
];

pub fn names() -> PossibleValuesParser {
    PossibleValuesParser::new([AUTO].into_iter().chain(PROVERS.iter().map(|(name, _)| *name)))
}

/// The ways in which this machine can prove itself, in order of preference. There is at least one.
pub struct Provers(Vec<(&'static str, Box<dyn Prover>)>);

impl Provers {
    pub fn new(options: &Options) -> Result<Self, Failure> {
        let mut wanted =
            if options.authorizer == AUTO { platform_authorizers(options)? } else { vec![options.authorizer.as_str()] };
        if options.aws_role.is_some() {
            wanted.retain(|name| *name == "aws-sts");
        }
        if wanted.is_empty() {
            return Err(Failure::Usage("--aws-role is for --authorizer aws-sts only".to_owned()));
        }
        let mut provers = Vec::new();
        for &(name, build) in PROVERS.iter().filter(|(name, _)| wanted.contains(name)) {
            let prover = build(options)?;
            if options.node_name.is_some() && prover.node_name().is_none() {
                return Err(Failure::Usage(format!(
                    "--node-name is for alwaysallow only: with {name}, the server picks the name"
                )));
            }
            provers.push((name, prover));
        }
        Ok(Self(provers))
    }

    /// The first whose authorizer the server has on. The server is asked only if there is a choice.
    pub fn offered_by(&self, server: &Server<'_>) -> Result<(&'static str, &dyn Prover), AttemptError> {
        if let [(name, prover)] = self.0.as_slice() {
            return Ok((name, prover.as_ref()));
        }
        let offered = &server.info()?.authorizers;
        let found = self.0.iter().find(|(name, _)| offered.iter().any(|offered| offered == name));
        found.map(|(name, prover)| (*name, prover.as_ref())).ok_or_else(|| {
            let usable: Vec<&str> = self.0.iter().map(|(name, _)| *name).collect();
            AttemptError::Final(Failure::Usage(format!(
                "this machine can use the authorizer {}, and {} offers only {}; turn one on in the server's config",
                usable.join(" or "),
                server.url,
                printable(&offered.join(", "))
            )))
        })
    }
}

/// What `auto` chooses from. It never means alwaysallow, which proves nothing.
fn platform_authorizers(options: &Options) -> Result<Vec<&'static str>, Failure> {
    let mut names = dmi::authorizers(Path::new("/sys")).to_vec();
    names.extend(options.tls_cert.as_ref().map(|_| "x509"));
    if names.is_empty() {
        let why = "this machine's DMI data names neither AWS nor Google Compute Engine; give --authorizer";
        return Err(Failure::Usage(why.to_owned()));
    }
    Ok(names)
}
