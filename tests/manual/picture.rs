//! Draws a terminal's text as a picture.

const COLOURS: [(&str, &str); 4] = [("1", "#ffffff"), ("31", "#ff7b72"), ("32", "#7ee787"), ("33", "#e3b341")];
const PLAIN: &str = "#c9d1d9";

/// `text` may have the escape sequences with which our commands colour a word.
pub fn svg(text: &str) -> String {
    let text = &text.lines().map(wrap).collect::<String>();
    let width = 32.0 + 7.9 * plain(text).lines().map(|line| line.chars().count()).max().unwrap() as f64;
    let height = 28 + 18 * text.lines().count();
    let line = |(index, line): (usize, &str)| {
        let escaped = line.replace('&', "&amp;").replace('<', "&lt;");
        let span = |(code, text): (&str, &str)| match COLOURS.iter().find(|(known, _)| *known == code) {
            Some((_, colour)) => format!("<tspan fill='{colour}'>{text}</tspan>"),
            None => text.to_owned(),
        };
        format!("<text x='16' y='{}'>{}</text>\n", 28 + 18 * index, parts(&escaped).map(span).collect::<String>())
    };
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width:.0} {height}' width='{width:.0}' xml:space='preserve' \
         style='white-space: pre' font-family='Menlo, Consolas, DejaVu Sans Mono, monospace' font-size='13' fill='{PLAIN}'>\n\
         <rect width='100%' height='100%' rx='8' fill='#0d1117'/>\n{}</svg>\n",
        text.lines().enumerate().map(line).collect::<String>()
    )
}

/// Breaks a long sentence after its first full stop, so that the picture stays narrow enough to read.
fn wrap(line: &str) -> String {
    format!("{}\n", if plain(line).len() > 150 { line.replacen(". ", ".\n", 1) } else { line.to_owned() })
}

/// The text without its colours.
fn plain(text: &str) -> String {
    parts(text).map(|(_, text)| text).collect()
}

/// Each piece of the text, with the code of the sequence before it.
fn parts(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let pieces = text.split("\u{1b}[").enumerate();
    pieces.map(|(index, piece)| if index == 0 { ("", piece) } else { piece.split_once('m').unwrap() })
}
