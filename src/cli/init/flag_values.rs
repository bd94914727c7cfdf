//! The values that `init`'s flags take, and their checks.

use std::str::FromStr;

use crate::machine::HostName;
use crate::text::quoted;

pub fn server_name(text: &str) -> Result<HostName, String> {
    let host = text.trim_matches(['[', ']']).trim_end_matches('.').parse();
    host.map_err(|_| format!("{} is not a DNS name or an address; give no scheme and no port", quoted(text)))
}

/// A container image's reference, in the parts that the chart takes.
#[derive(Clone)]
pub struct Image {
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<String>,
}

impl Image {
    pub fn registry(&self) -> Option<&str> {
        self.repository.split(['/', ':']).next()
    }
}

impl FromStr for Image {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        // A colon before the last slash is the registry's port.
        let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (repository, tag) = tagged.map_or((name, None), |(repository, tag)| (repository, Some(tag)));
        let is_plain = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:".contains(&byte))
        };
        let is_digest = |digest: &str| {
            digest.strip_prefix("sha256:").is_some_and(|hex| hex::decode(hex).is_ok_and(|bytes| bytes.len() == 32))
        };
        if !is_plain(repository) || text.contains("://") || !tag.is_none_or(is_plain) || !digest.is_none_or(is_digest) {
            return Err(format!("{} is not an image such as registry.example/node-authorizer:0.2.0", quoted(text)));
        }
        Ok(Self {
            repository: repository.to_owned(),
            tag: tag.map(str::to_owned),
            digest: digest.map(str::to_lowercase),
        })
    }
}

/// Where machines get `node-join`. By default it is from the server.
#[derive(clap::Args)]
pub struct Download {
    /// Download node-join from here, and not from the server; {arch} stands for what `uname -m` prints
    #[arg(long, value_name = "URL", requires = "checksums", value_parser = download_url)]
    pub client_url: Option<String>,

    /// The SHA-256 of that file; repeat it for each architecture
    #[arg(long = "client-sha256", value_name = "HEX", requires = "client_url", value_parser = checksum)]
    pub checksums: Vec<String>,

    /// Download nothing, since the nodes' image has /usr/local/bin/node-join
    #[arg(long, conflicts_with = "client_url")]
    pub client_preinstalled: bool,
}

impl Download {
    /// The host of the user's own URL.
    pub fn host(&self) -> Option<&str> {
        self.client_url.as_ref()?.split(['/', ':']).nth(3)
    }
}

/// Accepts only a plain URL with no user or query. It goes between double quotes in a shell command, and into user
/// data, which must hold no secret.
fn download_url(text: &str) -> Result<String, String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-:~%+=".contains(&byte);
    let rest = text.strip_prefix("https://").or_else(|| text.strip_prefix("http://"));
    if rest.is_some_and(|rest| !rest.is_empty() && rest.replace("{arch}", "").bytes().all(is_plain)) {
        return Ok(text.to_owned());
    }
    Err(format!("{} is not an https:// or http:// URL with no user and no query", quoted(text)))
}

fn checksum(text: &str) -> Result<String, &'static str> {
    let digits = text.trim_start_matches("sha256:").to_ascii_lowercase();
    if hex::decode(&digits).is_ok_and(|bytes| bytes.len() == 32) {
        Ok(digits)
    } else {
        Err("it must be 64 hexadecimal digits")
    }
}
