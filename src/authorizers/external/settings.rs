//! The settings of `external`, which also declare the plug-in's facts.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Identity, Url};
use schemars::JsonSchema;
use serde::Deserialize;

use super::plugin::Plugin;
use super::reply::{Declaration, NAMING};
use super::verifier;
use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::authorizers::setup::Setup;
use crate::cloud::http;
use crate::limits::BackEnd;
use crate::machine::{FactSchema, Key};
use crate::pki;
use crate::settings::{AtKey, ConfigPath, Folder, GoDuration, List, ensure_at, or_default};
use crate::text::quoted;
use crate::wire::Reason;

/// The schemes of the other authorizers' provider IDs.
const TAKEN_SCHEMES: [&str; 3] = ["aws", "azure", "gce"];

/// The facts that the server itself gives.
const TAKEN_FACTS: [&str; 6] = ["id", "providerId", "addresses", "ageSeconds", "approvedBy", NAMING];

pub const SETUP: Setup = Setup { takes_plugin: true, ..Setup::PLAIN };

/// The facts of a plug-in that declares none.
pub fn schema() -> FactSchema {
    FactSchema { family: "external", namings: &[NAMING], has_declared_keys: true, ..FactSchema::default() }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "ExternalSettings")]
pub struct Settings {
    /// It is part of each machine's ID, so it must not change.
    name: String,
    socket: Option<ConfigPath>,
    /// In place of a socket: a server that is called with mutual TLS.
    https: Option<Https>,
    /// The facts that have one value. A rule must match on each of the `requiredFacts`.
    required_facts: List<String>,
    #[serde(default, deserialize_with = "or_default")]
    facts: List<String>,
    /// The facts that have several values.
    #[serde(default, deserialize_with = "or_default")]
    lists: List<String>,
    /// The facts that are maps, as tags are.
    #[serde(default, deserialize_with = "or_default")]
    maps: List<String>,
    /// Set this if the plug-in can look machines up. It is the scheme of their provider IDs, such as `hcloud`.
    provider_id_scheme: Option<String>,
    timeout: Option<GoDuration>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Https {
    url: String,
    ca_file: ConfigPath,
    cert_file: ConfigPath,
    key_file: ConfigPath,
}

impl AuthorizerSettings for Settings {
    fn declared_schema(&self) -> Option<FactSchema> {
        Some(self.schema())
    }

    fn check(&self, _: &[&dyn AuthorizerSettings], _: bool) -> Result<()> {
        self.check_declaration().at_key("authorizers.external")
    }

    fn back_end(&self) -> BackEnd {
        BackEnd { outage: Reason::PluginUnavailable, longest_silence: Duration::from_secs(2) }
    }

    fn build(&self, context: &BuildContext<'_>) -> Result<AuthorizerParts> {
        let declaration =
            Declaration { name: self.name.clone(), scheme: self.provider_id_scheme.clone(), schema: self.schema() };
        Ok(verifier::build(self.connect(context.folder)?, declaration))
    }
}

impl Settings {
    fn schema(&self) -> FactSchema {
        let key = |name: &String| Key::new(name, |_| true, "a value that the plug-in gives");
        let single = self.required_facts.iter().chain(self.facts.iter()).map(key);
        let lists = self.lists.iter().map(|name| Key { is_list: true, ..key(name) });
        let maps = self.maps.iter().map(|name| Key { is_map: true, example: "{KEY: VALUE}", ..key(name) });
        FactSchema {
            keys: single.chain(lists).chain(maps).collect(),
            required: self.required_facts.iter().map(|name| vec![name.clone()]).collect(),
            has_cloud: self.provider_id_scheme.is_some(),
            ..schema()
        }
    }

    fn check_declaration(&self) -> Result<()> {
        let is_word = |text: &str| {
            text.len() <= 32
                && text.starts_with(|c: char| c.is_ascii_lowercase())
                && text.chars().all(|c| c.is_ascii_alphanumeric())
        };
        let form = "use up to 32 letters and digits, starting with a lower-case letter";
        ensure_at!(is_word(&self.name), "name", "{form}");
        ensure!(self.socket.is_some() != self.https.is_some(), "give one of socket and https");
        if let Some(scheme) = &self.provider_id_scheme {
            ensure_at!(is_word(scheme), "providerIdScheme", "{form}, and leave out the ://");
            ensure_at!(
                !TAKEN_SCHEMES.contains(&scheme.to_ascii_lowercase().as_str()),
                "providerIdScheme",
                "{scheme} is another authorizer's"
            );
        }
        ensure_at!(
            !self.required_facts.is_empty(),
            "requiredFacts",
            "name at least one, which says whose a machine is"
        );
        // A record does not keep maps, so a renewal would find them empty.
        ensure_at!(
            self.maps.is_empty() || self.provider_id_scheme.is_some(),
            "maps",
            "they need a plug-in that looks machines up; set providerIdScheme"
        );
        let mut taken: Vec<String> = TAKEN_FACTS.map(str::to_owned).into();
        for Key { name, .. } in self.schema().keys {
            ensure!(is_word(&name), "the fact {}: {form}", quoted(&name));
            ensure!(!taken.contains(&name), "the fact {name} is declared twice, or is one of the server's own");
            taken.push(name);
        }
        Ok(())
    }

    fn connect(&self, folder: &Folder) -> Result<Plugin> {
        let client = http::client().no_proxy().timeout(self.timeout.map_or(Duration::from_secs(5), |it| it.0));
        let (client, base) = match (&self.socket, &self.https) {
            (Some(socket), _) => (client.unix_socket(socket.unwatched(folder)), "http://plugin"),
            (_, Some(https)) => {
                ensure_at!(
                    https.url.parse().is_ok_and(|url: Url| url.scheme() == "https"),
                    "https.url",
                    "it must be an https:// URL"
                );
                let key_file = https.key_file.at(folder);
                let chain = pki::read_identity(&https.cert_file.at(folder), &key_file).context("https")?.cert;
                let pair = pki::to_pem(&chain) + &pki::key_to_pem(&pki::read_private_key(&key_file)?);
                let client = http::trusting(client, Some(&https.ca_file.at(folder))).context("https.caFile")?;
                (client.identity(Identity::from_pem(pair.as_bytes())?), https.url.as_str())
            }
            (None, None) => bail!("give one of socket and https"),
        };
        Ok(Plugin::new(client.build()?, base))
    }
}
