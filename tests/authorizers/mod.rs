//! Each authorizer, against its double and against real documents.

mod aws_batching;
mod aws_documents;
mod aws_instances;
mod aws_signed;
mod aws_sts;
mod gce_instances;
mod gce_keys;
mod gce_tokens;
mod moto;
mod proxies;
mod recorded;
mod x509;

mod cluster {
    mod identities;
}
