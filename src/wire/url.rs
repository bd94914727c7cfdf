//! The URL of a server, which must be HTTPS.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use crate::text::{quoted, try_from_string};

/// An `https://` URL with no user, query or trailing slash, ready for a path to be appended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HttpsUrl {
    text: String,
    host: String,
    port: u16,
}

impl HttpsUrl {
    /// The DNS name or address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for HttpsUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{} is not a URL of the form https://HOST[:PORT]", quoted(text));
        let uri: Uri = text.parse().map_err(|_| wrong())?;
        let authority = uri.authority().ok_or_else(wrong)?;
        let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
        let port_is_sound = authority.port_u16().is_some() || authority.as_str() == authority.host();
        if !text.starts_with("https://") || host.is_empty() || !port_is_sound || text.contains(['@', '?', '#']) {
            return Err(wrong());
        }
        Ok(Self { text: text.trim_end_matches('/').to_owned(), host, port: authority.port_u16().unwrap_or(443) })
    }
}

try_from_string!(HttpsUrl);

impl From<HttpsUrl> for String {
    fn from(url: HttpsUrl) -> Self {
        url.text
    }
}

impl fmt::Display for HttpsUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Whether a URL's host is this machine itself.
#[cfg(feature = "server")]
pub fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|address: std::net::IpAddr| address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_host() {
        for (text, host) in [("https://API.example/", "api.example"), ("https://[fd00::1]:6443", "fd00::1")] {
            assert_eq!(text.parse::<HttpsUrl>().unwrap().host, host);
        }
    }

    #[test]
    fn refuses_anything_but_a_plain_https_url() {
        for text in ["http://a", "a:443", "https://", "https://u@a", "https://a?b", "https://a:99999", "https://a\nb"] {
            assert!(text.parse::<HttpsUrl>().is_err(), "{text}");
        }
    }
}
