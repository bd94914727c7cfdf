//! An error or a warning about a setting, with the keys that lead to it, from which `config check` finds its line.

use std::fmt::Display;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct SettingProblem {
    /// The outermost step comes first.
    pub path: Vec<PathStep>,
    pub message: String,
}

#[derive(Clone, Debug)]
pub enum PathStep {
    /// One key, or several with dots between them.
    Key(String),
    /// The rule of this name.
    Rule(String),
}

impl SettingProblem {
    pub fn new(key: &str, message: impl Display) -> Self {
        Self::from(message.to_string()).at_key(key)
    }

    /// Puts a key in front of the path and of the message.
    pub fn at_key(self, key: &str) -> Self {
        Self { message: format!("{key}: {}", self.message), ..self }.under(key)
    }

    /// Puts a key in front of the path only, for a message that names it in its own way.
    pub fn under(mut self, key: &str) -> Self {
        self.path.insert(0, PathStep::Key(key.to_owned()));
        self
    }

    /// Puts a rule in front of the path and of the message.
    pub fn in_rule(mut self, name: &str) -> Self {
        self.path.insert(0, PathStep::Rule(name.to_owned()));
        Self { message: format!("rule {name:?}: {}", self.message), ..self }.under("rules")
    }
}

impl From<String> for SettingProblem {
    fn from(message: String) -> Self {
        Self { path: Vec::new(), message }
    }
}

impl From<anyhow::Error> for SettingProblem {
    fn from(error: anyhow::Error) -> Self {
        let path = error.downcast_ref::<Self>().map(|problem| problem.path.clone());
        Self { path: path.unwrap_or_default(), message: format!("{error:#}") }
    }
}

/// Like `anyhow::Context`, for the key of the block that an error comes from.
pub trait AtKey<T> {
    fn at_key(self, key: &str) -> anyhow::Result<T>;
}

impl<T> AtKey<T> for anyhow::Result<T> {
    fn at_key(self, key: &str) -> Self {
        self.map_err(|error| SettingProblem::from(error).at_key(key).into())
    }
}

/// Like `anyhow::ensure`, with the setting's key before the message.
macro_rules! ensure_at {
    ($holds:expr, $key:expr, $($message:tt)+) => {
        anyhow::ensure!($holds, $crate::settings::SettingProblem::new($key, format!($($message)+)))
    };
}

pub(crate) use ensure_at;
