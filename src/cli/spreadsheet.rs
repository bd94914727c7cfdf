//! Writes CSV whose cells stay text when a spreadsheet opens it, and reads such cells back.

use anyhow::Result;

use super::output::say;
use crate::text::printable;

/// A spreadsheet takes a cell that starts with one of these for a formula. The last is the mark that prevents it.
const SPECIAL: [char; 5] = ['=', '+', '-', '@', '\''];

pub fn say_row<'a>(cells: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut writer = csv::WriterBuilder::new().buffer_capacity(256).from_writer(Vec::new());
    writer.write_record(cells.into_iter().map(as_text))?;
    say(str::from_utf8(&writer.into_inner()?)?.trim_end_matches('\n'));
    Ok(())
}

/// In many languages a spreadsheet splits a line at its semicolons, so what follows one can start a cell too.
fn as_text(cell: &str) -> String {
    let mark = |part: &str| format!("{}{part}", if is_special(part) { "'" } else { "" });
    printable(cell).split(';').map(mark).collect::<Vec<_>>().join(";")
}

/// Takes out the marks that [`say_row`] has added.
pub fn unmarked(cell: &str) -> String {
    let parts = cell.split(';').map(|part| part.strip_prefix('\'').filter(|rest| is_special(rest)).unwrap_or(part));
    parts.collect::<Vec<_>>().join(";")
}

fn is_special(part: &str) -> bool {
    part.trim_start_matches(|c: char| c.is_whitespace() || c == '"').starts_with(SPECIAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_formula_is_marked_as_text_and_reads_back_as_it_was() {
        for (cell, marked) in [
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("a;-2;b", "a;'-2;b"),
            ("'quoted", "''quoted"),
            ("rack=a", "rack=a"),
        ] {
            assert_eq!((as_text(cell).as_str(), unmarked(marked).as_str()), (marked, cell));
        }
    }
}
