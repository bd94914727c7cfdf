//! Finds the errors and warnings in a config's text, with the place of each, for `config check`.

use super::file::Config;
use super::helm::HelmConfig;
use super::yaml::{YamlError, from_yaml};
use super::{place, source};
use crate::settings::SettingProblem;

/// A ConfigMap holds 1 MiB, and the chart puts more than the config in it.
const LARGEST_IN_CLUSTER: usize = 1000 << 10;

/// How bad the outcome of a check is.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

impl std::fmt::Display for Level {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

/// An error or a warning about a config file.
#[derive(serde::Serialize)]
pub struct Finding {
    pub level: Level,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub message: String,
}

/// The first error in the text of a config file, of the chart's values or of its manifests; or else its warnings. No
/// other file is read.
pub fn findings(text: &str) -> Vec<Finding> {
    let (config, document) = match HelmConfig::find_in(text) {
        Ok(None) => (Config::parse(text), source::our_document(text).unwrap_or_default()),
        Ok(Some(helm)) if helm.is_generated => (Config::parse_helm(&helm), text.to_owned()),
        Ok(Some(helm)) => (Config::parse_helm(&helm), helm.config),
        Err(error) => (Err(error), text.to_owned()),
    };
    let root: Option<place::Node> = from_yaml(&document).ok();
    let finding = |level: Level, problem: SettingProblem, place: Option<(usize, usize)>| {
        let (line, column) = place.or_else(|| place::of_path(root.as_ref()?, &problem.path)).unzip();
        Finding { level, line, column, message: problem.message }
    };
    match config.and_then(|config| Ok((config.policy(&[])?, config))) {
        Ok((_, config)) if config.standalone.is_none() && config.text.len() > LARGEST_IN_CLUSTER => {
            let message = "the config is too large for a ConfigMap, which holds 1 MiB; if it lists TPMs, enrol them with \
                           `node-authorizer nodes enroll` instead";
            vec![finding(Level::Error, message.to_owned().into(), None)]
        }
        Ok((policy, config)) => {
            let of_rules = policy.warnings(config.tls.client_ca_file.is_some()).into_iter();
            let problems = of_rules.map(|(rule, problem)| problem.in_rule(&rule)).chain(config.protocol_warnings());
            let numbers = root.iter().flat_map(|root| place::respelled_numbers(root, &document));
            let all = problems.map(|problem| (problem, None)).chain(numbers);
            all.map(|(problem, place)| finding(Level::Warning, problem, place)).collect()
        }
        Err(error) => {
            let place = error.downcast_ref().and_then(|error: &YamlError| error.place);
            vec![finding(Level::Error, error.into(), place)]
        }
    }
}
