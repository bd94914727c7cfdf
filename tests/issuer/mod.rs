//! Certificates and tokens.

mod certificates;
mod signing_ca;

mod cluster {
    mod ca_rotation;
    mod tokens;
}
