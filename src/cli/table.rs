//! Tables for a terminal.

use super::terminal::GAP;
use crate::text::printable;

/// Formats rows as columns that line up, with `-` for an empty cell.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let mut columns = Columns::new(N);
    rows.iter().for_each(|row| columns.fit(row));
    rows.iter().map(|row| columns.line(row)).collect::<Vec<_>>().join("\n")
}

/// The widths of a table's columns. Cells beyond the last column are left out.
pub struct Columns(Vec<usize>);

impl Columns {
    pub fn new(count: usize) -> Self {
        Self(vec![0; count])
    }

    /// Widens the columns to hold this row.
    pub fn fit(&mut self, row: &[String]) {
        for (width, text) in self.0.iter_mut().zip(row) {
            *width = cell(text).chars().count().max(*width);
        }
    }

    pub fn line(&self, row: &[String]) -> String {
        let cells = row.iter().zip(&self.0).map(|(text, width)| format!("{:width$}{GAP}", cell(text)));
        cells.collect::<String>().trim_end().to_owned()
    }
}

fn cell(text: &str) -> String {
    if text.is_empty() { "-".to_owned() } else { printable(text) }
}
