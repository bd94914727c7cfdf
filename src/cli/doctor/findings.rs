//! The outcomes of `doctor`'s checks.

use anyhow::Result;
use serde::Serialize;

use crate::config::Level;
use crate::text::printable;

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fix: String,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    /// Adds a check whose failure is an error.
    pub fn require(&mut self, check: &str, outcome: Result<Option<String>>, fix: &str) {
        self.add(check, Level::Error, outcome, fix);
    }

    /// Adds a check whose failure is a warning.
    pub fn advise(&mut self, check: &str, outcome: Result<Option<String>>, fix: &str) {
        self.add(check, Level::Warning, outcome, fix);
    }

    /// Adds a check that has passed, with what it found.
    pub fn note(&mut self, check: &str, detail: String) {
        self.0.push(Finding { check: check.to_owned(), level: Level::Ok, detail, fix: String::new() });
    }

    /// Adds a finding. `outcome` says what is wrong, if anything. A check that could not be run counts as an error.
    pub fn add(&mut self, check: &str, level: Level, outcome: Result<Option<String>>, fix: &str) {
        let (level, detail, fix) = match outcome {
            Ok(None) => (Level::Ok, String::new(), ""),
            Ok(Some(problem)) => (level, problem, fix),
            Err(error) => (Level::Error, format!("{error:#}"), "Mend that, and run this again as a cluster admin."),
        };
        self.0.push(Finding { check: check.to_owned(), level, detail: printable(&detail), fix: fix.to_owned() });
    }
}
