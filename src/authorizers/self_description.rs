//! What a machine says about itself while it waits for approval. It helps the admin to find the machine, and proves
//! nothing.

use std::path::Path;
use std::sync::Once;

use crate::text::report;
use crate::wire::Fingerprint;

/// The host name, and the model and serial number that the firmware gives.
pub fn of_this_machine(sys: &Path) -> String {
    let dmi = sys.join("class/dmi/id");
    let files = [Path::new("/proc/sys/kernel/hostname"), &dmi.join("product_name"), &dmi.join("product_serial")];
    let texts = files.into_iter().filter_map(|file| std::fs::read_to_string(file).ok());
    texts.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()).collect::<Vec<_>>().join(", ")
}

/// Prints the fingerprint of this SubjectPublicKeyInfo for the admin. It does so once, however often the join is tried.
pub fn announce_fingerprint(key: &[u8]) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| report(format_args!("node-join: this machine's fingerprint is {}", Fingerprint::of_key(key))));
}

/// Cuts a caller's text down to what is stored and shown. It is kept to one line of ASCII with single spaces, so that
/// it cannot pass for other columns or rows of the admin's table.
#[cfg(feature = "server")]
pub fn cleaned(text: &str) -> String {
    const LONGEST: usize = 80;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    words.chars().take(LONGEST).map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' }).collect()
}
