//! What a machine says about itself while it waits for approval. It helps the admin to find the machine, and proves
//! nothing.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Once;

use crate::text::report;
use crate::wire::Fingerprint;

const SERIAL: &str = "serial ";
const MAC: &str = "MAC ";

/// The host name, the model and serial number that the firmware gives, and the address of a network card that is up.
pub fn of_this_machine(sys: &Path) -> String {
    let read = |file: PathBuf| Some(fs::read_to_string(file).ok()?.trim().replace(',', "")).filter(|it| !it.is_empty());
    let cards = fs::read_dir(sys.join("class/net")).into_iter().flatten().flatten().map(|entry| entry.path());
    let card =
        cards.filter(|it| it.join("device").exists() && read(it.join("operstate")).is_some_and(|it| it == "up")).min();
    let parts = [
        read("/proc/sys/kernel/hostname".into()),
        read(sys.join("class/dmi/id/product_name")),
        read(sys.join("class/dmi/id/product_serial")).map(|serial| format!("{SERIAL}{serial}")),
        card.and_then(|card| read(card.join("address"))).map(|address| format!("{MAC}{address}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The serial number and the MAC address in a description, or empty texts.
#[cfg(feature = "server")]
pub fn serial_and_mac(description: &str) -> [&str; 2] {
    [SERIAL, MAC].map(|label| description.split(", ").find_map(|part| part.strip_prefix(label)).unwrap_or_default())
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
    const LONGEST: usize = 200;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    words.chars().take(LONGEST).map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' }).collect()
}
