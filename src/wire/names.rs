//! Values that end up in subjects, URLs, headers and env files, and so are checked wherever they are made.

use serde::{Deserialize, Serialize};

use crate::text::{checked_text, quoted};

/// A name that Kubernetes accepts for a Node: a lower-case RFC 1123 subdomain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeName(String);

checked_text!(NodeName);

impl NodeName {
    /// This machine's host name, in lower case as the kubelet makes it.
    pub fn of_this_host() -> Result<Self, String> {
        let text = std::fs::read_to_string("/proc/sys/kernel/hostname").map_err(|error| error.to_string())?;
        Self::in_any_case(text.trim())
    }

    /// Reads a name that a person has typed. The kubelet lower-cases its `--hostname-override` too.
    pub fn in_any_case(text: &str) -> Result<Self, String> {
        text.to_ascii_lowercase().parse()
    }
}

impl std::str::FromStr for NodeName {
    type Err = String;

    /// Refuses rather than normalises, so that two inputs never share a name (SPIRE's CVE-2021-27099).
    fn from_str(text: &str) -> Result<Self, String> {
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
                && !label.starts_with('-')
                && !label.ends_with('-')
        };
        if text.len() <= 253 && text.split('.').all(is_label) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!(
            "{} is not a node name: use lower-case letters, digits and inner dashes, in dot-separated parts of up to \
             63 characters and 253 in all",
            quoted(text)
        ))
    }
}

/// The cloud's ID for a Node, such as `aws:///eu-west-1a/i-0abc`. Empty where there is no cloud.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ProviderId(String);

checked_text!(ProviderId);

impl std::str::FromStr for ProviderId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() <= 512 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":/._-".contains(&byte)) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!("{} is not a provider ID", quoted(text)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_names_are_lower_case_subdomains() {
        for good in ["a", "ip-10-0-0-5.ec2.internal", "0", &"a".repeat(63)] {
            assert_eq!(good.parse::<NodeName>().unwrap().as_str(), good);
        }
        let long = ["a"; 128].join(".");
        for bad in ["", "A", "a.", ".a", "a..b", "-a", "a-", "a_b", "a/b", "a\n", "é", "*.a", &"a".repeat(64), &long] {
            assert!(bad.parse::<NodeName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn provider_ids_hold_nothing_that_a_shell_would_run() {
        assert!("gce://example.com:acme/us-east1-b/vm".parse::<ProviderId>().is_ok());
        for bad in ["a b", "$(id)", "a\nB=c", "a;b", "'"] {
            assert!(bad.parse::<ProviderId>().is_err(), "{bad:?}");
        }
    }
}
