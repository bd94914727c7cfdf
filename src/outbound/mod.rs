//! How `node-join` calls a server or a metadata service, and tries again.

pub mod direct_http;
pub mod retry;
