//! Small helpers that both programs use.

#[cfg(feature = "aws")]
pub mod aws;
#[cfg(feature = "server")]
pub mod bucket;
#[cfg(feature = "server")]
pub mod clock;
pub mod duration;
pub mod files;
#[cfg(feature = "server")]
pub mod http;
#[cfg(feature = "server")]
pub mod kept;
#[cfg(feature = "server")]
pub mod kube;
#[cfg(feature = "server")]
pub mod meters;
pub mod pki;
#[cfg(feature = "server")]
pub mod settings;
#[cfg(feature = "server")]
pub mod shares;
#[cfg(feature = "server")]
pub mod tasks;
pub mod text;
pub mod url;
#[cfg(feature = "server")]
pub mod watch;

use anyhow::anyhow;

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the system's random generator failed: {error}"))?;
    Ok(bytes)
}

pub fn sha256(bytes: &[u8]) -> aws_lc_rs::digest::Digest {
    aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes)
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(sha256(bytes))
}
