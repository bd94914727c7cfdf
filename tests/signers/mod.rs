//! The signers that need a cluster. `issuer` has the local one, and `authorizers::moto` has KMS.

mod cluster {
    mod kubernetes_signer;
}
