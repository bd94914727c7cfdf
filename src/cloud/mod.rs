//! Calls to the clouds: HTTP and SDK settings, and a cache for their answers.

#[cfg(feature = "aws")]
pub mod aws;
pub mod cache;
pub mod host_token;
pub mod http;
