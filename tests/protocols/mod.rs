//! The wire formats.

mod bad_requests;
mod openapi;

pub mod cluster {
    pub mod kops;
    mod nodeup;
    mod nodeup_life;
    mod nodeup_proofs;
}
