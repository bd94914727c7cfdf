//! Times and durations, as the admin's commands show and read them.

use std::time::Duration;

use jiff::Timestamp;

use crate::text::duration;

/// Such as `5m ago`, or nothing.
pub fn ago(time: Option<Timestamp>) -> String {
    time.map(|time| format!("{} ago", rough(Timestamp::now().duration_since(time).as_secs()))).unwrap_or_default()
}

/// How far off an expiry is, such as `in 27d` or `expired 2h ago`.
pub fn until(expiry: Option<Timestamp>) -> String {
    match expiry.map(|expiry| expiry.duration_since(Timestamp::now()).as_secs()) {
        None => String::new(),
        Some(seconds @ 1..) => format!("in {}", rough(seconds)),
        Some(_) => format!("expired {}", ago(expiry)),
    }
}

/// Reads a flag's duration. Unlike those of the config, it can be a number of days, as the tables show them.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    match text.strip_suffix('d').and_then(|days| days.parse::<u32>().ok()) {
        Some(days) => duration::parse(&format!("{}h", u64::from(days) * 24)),
        None => duration::parse(text),
    }
    .map_err(|_| "it is not a duration of up to ten years, such as 30m, 12h or 7d".to_owned())
}

fn rough(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
