//! The ways in which a machine can prove what it is. Each folder has one, with its prover beside its verifier.
//!
//! `CONTRIBUTING.md` shows how to add one.

mod alwaysallow;
pub mod approval;
pub mod aws;
pub mod aws_sts;
pub mod azure;
pub mod external;
pub mod gce;
pub mod tpm;
mod x509;

#[cfg(feature = "server")]
mod enabled;
#[cfg(feature = "server")]
mod entry;
mod metadata;
#[cfg(feature = "server")]
pub mod nodeup_token;
mod prover;
mod registry;
#[cfg(feature = "server")]
mod reload;
pub mod self_description;
#[cfg(feature = "server")]
pub mod setup;

pub use self::prover::{Attempt, Prover, ProverContext, ProverEntry};
#[cfg(feature = "server")]
pub use self::{enabled::Authorizers, reload::ReloadCache};

// Each authorizer's name, its module, and the feature that its verifier needs. `auto` prefers the earlier ones.
registry::authorizers! {
    "alwaysallow" => alwaysallow if "server",
    "aws" => aws if "aws",
    "aws-sts" => aws_sts if "aws",
    "gce" => gce if "server",
    "azure" => azure if "server",
    "x509" => x509 if "server",
    "approval" => approval if "server",
    "tpm" => tpm if "server",
    "external" => external if "server",
}
