//! Where the CA's key is kept. Each folder has one signer, and `issuer/` decides what it signs.

#[cfg(feature = "aws")]
mod aws_kms;
mod kubernetes;
pub mod local;
mod registry;
mod remote;
mod signer;
mod vault;

pub use self::signer::{CaKey, CsrSigner, KeyOutage, OwnCa, SelectedSigner, Signer};

// Each signer's key in the config file, its module, and the feature that it needs.
registry::signers! {
    "local" => local if "server",
    "kubernetes" => kubernetes if "server",
    "awsKms" => aws_kms if "aws",
    "vault" => vault if "server",
}
