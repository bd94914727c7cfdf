//! What the API server refuses, with no flags of its own.

pub mod thief;

mod cluster {
    mod records;
    mod revocation;
    mod rollout;
}

mod kubelet {
    mod image;
}
