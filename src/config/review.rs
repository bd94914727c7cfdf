//! Finds the errors and warnings in a config's text, with the place of each, for `config check`.

use super::file::Config;
use super::helm::Deployed;
use super::yaml::{YamlError, from_yaml};
use super::{place, source};

/// An error or a warning about a config file.
#[derive(serde::Serialize)]
pub struct Finding {
    /// `error` or `warning`.
    pub level: &'static str,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub message: String,
}

/// The first error in the text of a config file, of the chart's values or of its manifests; or else its warnings. No
/// other file is read.
pub fn review(text: &str) -> Vec<Finding> {
    let (config, document) = match Deployed::find_in(text) {
        Ok(None) => (Config::parse(text), source::our_document(text).unwrap_or_default()),
        Ok(Some(deployed)) if deployed.is_generated => (Config::parse_deployed(&deployed), text.to_owned()),
        Ok(Some(deployed)) => (Config::parse_deployed(&deployed), deployed.config),
        Err(error) => (Err(error), text.to_owned()),
    };
    let root: Option<place::Node> = from_yaml(&document).ok();
    let finding = |level: &'static str, message: String, place: Option<(usize, usize)>| {
        let (line, column) = place.or_else(|| place::of_message(root.as_ref()?, &message)).unzip();
        Finding { level, line, column, message }
    };
    match config.and_then(|config| Ok((config.policy(&[])?, config))) {
        Ok((policy, config)) => policy
            .warnings(config.tls.client_ca_file.is_some())
            .into_iter()
            .map(|(rule, text)| finding("warning", format!("rule {rule:?}: {text}"), None))
            .chain(config.protocol_warnings().into_iter().map(|text| finding("warning", text, None)))
            .chain(root.iter().flat_map(|root| place::respelled_numbers(root, &document)).map(|number| {
                let place::Respelled { typed, read, place } = number;
                finding(
                    "warning",
                    format!("{typed} could never match, since YAML reads it as {read}; put it in quotes"),
                    place,
                )
            }))
            .collect(),
        Err(error) => {
            vec![finding("error", format!("{error:#}"), error.downcast_ref().and_then(|error: &YamlError| error.place))]
        }
    }
}
