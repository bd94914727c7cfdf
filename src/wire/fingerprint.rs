//! The short form of a key's hash, by which an admin approves a machine.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::{checked_text, quoted};

/// 25 hex digits are 100 bits, which is too many for anyone to find a second key with the same fingerprint.
const DIGITS: usize = 25;
const GROUP: usize = 5;
const SHA256_DIGITS: usize = 64;

/// The start of the SHA-256 of a public key, such as `3f9a2-77c01-b8e4d-0a6f5-92c3e`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Fingerprint(String);

checked_text!(Fingerprint);

impl Fingerprint {
    /// `key` is a SubjectPublicKeyInfo in DER.
    pub fn of_key(key: &[u8]) -> Self {
        Self::of_digits(&crate::pki::sha256_hex(key))
    }

    /// The fingerprint in a machine's ID, if its authorizer knows machines by their keys.
    #[cfg(feature = "server")]
    pub fn of_machine(id: &str) -> Option<Self> {
        ["tpm:", "approval:"].iter().find_map(|family| id.strip_prefix(family))?.parse().ok()
    }

    fn of_digits(digits: &str) -> Self {
        let digits: Vec<char> = digits.to_ascii_lowercase().chars().take(DIGITS).collect();
        Self(digits.chunks(GROUP).map(String::from_iter).collect::<Vec<_>>().join("-"))
    }
}

/// Takes a fingerprint with or without dashes or colons, a whole SHA-256, or a machine's ID that ends in either.
impl FromStr for Fingerprint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_word = |prefix: &str| prefix.contains(|c: char| c.is_ascii_alphabetic() && !c.is_ascii_hexdigit());
        let hash = text.split_once(':').filter(|(prefix, _)| is_word(prefix)).map_or(text, |(_, rest)| rest);
        let digits = hash.replace(|c: char| c == '-' || c == ':' || c.is_whitespace(), "");
        if [DIGITS, SHA256_DIGITS].contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(Self::of_digits(&digits));
        }
        Err(format!(
            "{} is not a fingerprint, which has {DIGITS} hex digits, nor a hash of {SHA256_DIGITS}",
            quoted(text)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_type_one_gives_the_same_and_a_prefix_is_not_enough() {
        let hash = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
        for text in
            ["e3b0c-44298-fc1c1-49afb-f4c89", " E3B0C 44298 FC1C1 49AFB F4C89\r\n", hash, &format!("tpm:{hash}")]
        {
            assert_eq!(text.parse(), Ok(Fingerprint::of_key(b"")));
        }
        for text in ["", "e3b0c-44298", "e3b0c-44298-fc1c1-49afb-f4c8o", &format!("{hash}0")] {
            assert!(text.parse::<Fingerprint>().is_err(), "{text}");
        }
    }
}
