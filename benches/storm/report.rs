//! The results, as a Markdown table and a chart.

use crate::measure::Row;

pub fn line(row: &Row) -> String {
    let number = |value: Option<f64>, digits: usize| value.map(|value| format!("{value:.digits$}")).unwrap_or_default();
    let timed = |value: f64| Some(value).filter(|_| row.seconds > 0.0);
    let cells = [
        row.name.clone(),
        format!("{} of {}", row.joined, row.nodes),
        number(timed(row.seconds), 1),
        number(timed(row.rate()), 0),
        row.retries.to_string(),
        number(row.cpu_ms, 2),
        number(row.peak_mib, 0),
        row.notes.join("; "),
    ];
    format!("| {} |", cells.join(" | "))
}

pub fn table(rows: &[Row]) -> String {
    let head = "| Run | Joined | Seconds | A second | Retries | CPU, ms each | Peak MiB | Notes |\n|---|---|---|---|---|---|---|---|";
    rows.iter().fold(head.to_owned(), |table, row| format!("{table}\n{}", line(row)))
}

pub fn chart(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter(|row| !row.is_detail).collect();
    let longest = rows.iter().map(|row| row.rate()).fold(1.0, f64::max);
    let height = 44 + 28 * rows.len();
    let bar = |(index, row): (usize, &&Row)| {
        let y = 36 + 28 * index;
        let width = 400.0 * row.rate() / longest;
        let colour = if row.name.starts_with("node-authorizer") { "#1f6feb" } else { "#9aa4b1" };
        format!(
            "<text x='290' y='{0}' text-anchor='end'>{1}</text><rect x='300' y='{y}' width='{width:.0}' height='20' fill='{colour}'/><text x='{2:.0}' y='{0}'>{3:.0}</text>\n",
            y + 15,
            row.name,
            306.0 + width,
            row.rate()
        )
    };
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='760' height='{height}' fill='white'/><text x='300' y='22' font-weight='bold'>Nodes a second</text>\n{}</svg>\n",
        rows.iter().enumerate().map(bar).collect::<String>()
    )
}
