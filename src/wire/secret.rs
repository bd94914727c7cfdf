//! Text that must never reach a log: proofs, tokens and join secrets.

use std::str::FromStr;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

/// Text that goes on the wire but never into a log: it has no `Display`, and `Debug` hides it.
#[derive(Clone, Debug, Deserialize)]
pub struct Secret(SecretString);

impl Secret {
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

/// What a machine picks before its first join and shows at every later one.
#[derive(Clone, Debug, Serialize)]
pub struct JoinSecret(Secret);

impl JoinSecret {
    pub fn expose(&self) -> &str {
        self.0.expose()
    }
}

impl FromStr for JoinSecret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.chars().count() {
            16..=256 => Ok(Self(text.to_owned().into())),
            length => Err(format!("a join secret has 16 to 256 characters, and this one has {length}")),
        }
    }
}
