//! The table of a command that acts on many nodes, with one row for each.

use serde::Serialize;
use serde_json::json;

use super::session::Session;
use crate::cli::table::table;

/// A row is only for printing. A command that needs to know what it has done keeps that as a value.
#[derive(Serialize)]
pub struct Row {
    name: String,
    /// What was done, or `skipped`.
    result: &'static str,
    detail: String,
    #[serde(skip)]
    is_skipped: bool,
}

impl Row {
    /// `outcome` is the result and its detail, or why the node was skipped.
    pub fn new(name: impl ToString, outcome: anyhow::Result<(&'static str, String)>) -> Self {
        let is_skipped = outcome.is_err();
        let (result, detail) = outcome.unwrap_or_else(|error| ("skipped", format!("{error:#}")));
        Self { name: name.to_string(), result, detail, is_skipped }
    }

    pub fn is_skipped(&self) -> bool {
        self.is_skipped
    }
}

pub fn to_table(rows: &[Row]) -> String {
    let mut cells = vec![["NAME", "RESULT", "DETAIL"].map(str::to_owned)];
    cells.extend(rows.iter().map(|row| [row.name.clone(), row.result.to_owned(), row.detail.clone()]));
    table(&cells)
}

/// Prints the rows, or `if_none` if there are none.
pub fn print(session: &Session, rows: &[Row], if_none: &str) {
    session.print(if rows.is_empty() { if_none.to_owned() } else { to_table(rows) }, &json!(rows));
}
