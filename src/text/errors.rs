//! Turns the errors of libraries into messages that say each thing once, and show no Rust type.

use std::error::Error;

/// What libraries put before a cause, and that tells the reader nothing.
const NOISE: [&str; 5] =
    ["ServiceError: ", "HyperError: ", "client error (Connect): ", "client error (SendRequest): ", "service error: "];

/// After each of these, rustls prints the name of a variant of one of its enums.
const BEFORE_A_VARIANT: [&str; 6] = [
    "keys may not be consistent: ",
    "invalid peer certificate: ",
    "received fatal alert: ",
    "received corrupt message of type ",
    "peer is incompatible: ",
    "peer misbehaved: ",
];

/// An error with its causes, leaving out those that the text so far repeats.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    without_type_names(&text)
}

/// Puts the Rust names in a library's message into words.
pub fn without_type_names(message: &str) -> String {
    let message = NOISE.iter().fold(message.to_owned(), |message, noise| message.replace(noise, ""));
    // kube prints the plug-in's environment and output, and either can hold a credential.
    let message = match message.split_once("auth exec command '") {
        Some((before, _)) => format!("{before}the kubeconfig's exec plug-in has failed; `kubectl version` shows why"),
        None => message.replace("unable to run auth exec", "cannot run the kubeconfig's exec plug-in"),
    };
    BEFORE_A_VARIANT.iter().fold(message, |message, mark| {
        let Some((before, after)) = message.split_once(mark) else { return message };
        let rest = after.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "()".contains(c));
        format!("{before}{mark}{}{rest}", variant_in_words(after.strip_suffix(rest).unwrap_or_default()))
    })
}

/// Turns `Other(OtherError(UnsupportedCertVersion))` into `unsupported cert version`.
pub fn variant_in_words(variant: &str) -> String {
    let innermost = variant.trim_end_matches(')').rsplit('(').next().unwrap_or_default();
    let spaced = innermost.chars().flat_map(|c| c.is_ascii_uppercase().then_some(' ').into_iter().chain([c]));
    spaced.collect::<String>().trim_start().to_ascii_lowercase()
}

/// Names the first character of a YAML text that looks like a space and is none, if there is one outside a comment.
/// Text that was copied from a web page or a chat often has them.
pub fn odd_space(text: &str) -> Option<String> {
    let is_odd = |c: &char| !c.is_ascii() && (c.is_whitespace() || matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}'));
    (1..).zip(text.lines()).find_map(|(number, line): (usize, &str)| {
        let found = line.chars().take_while(|c| *c != '#').find(is_odd)?;
        let name = if matches!(found, '\u{a0}' | '\u{202f}') { "a no-break space" } else { "an unusual space" };
        Some(format!("line {number} has {name} (U+{:04X}), which YAML does not take for a space", u32::from(found)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_of_types_become_words() {
        for (message, expected) in [
            (
                "ServiceError: client error (Connect): invalid peer certificate: UnknownIssuer",
                "invalid peer certificate: unknown issuer",
            ),
            (
                "invalid peer certificate: Other(OtherError(UnsupportedCertVersion)); try again",
                "invalid peer certificate: unsupported cert version; try again",
            ),
            (
                "invalid peer certificate: certificate expired: at 5",
                "invalid peer certificate: certificate expired: at 5",
            ),
            (
                "a: auth exec command 'aws' failed with status 1: Output { stdout: \"token\" }",
                "a: the kubeconfig's exec plug-in has failed; `kubectl version` shows why",
            ),
            ("a: received fatal alert: BadCertificate", "a: received fatal alert: bad certificate"),
        ] {
            assert_eq!(without_type_names(message), expected);
        }
    }
}
