//! Times and durations, as the admin's commands show and read them.

use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::Offset;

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

/// The time that a flag gives: a duration before now, an RFC 3339 time, or the start of a date in UTC.
pub fn parse_start(text: &str) -> Result<Timestamp, String> {
    parse_time(text, Time::MIN)
}

/// The same, but a date stands for its end.
pub fn parse_end(text: &str) -> Result<Timestamp, String> {
    parse_time(text, Time::MAX)
}

fn parse_time(text: &str, of_date: Time) -> Result<Timestamp, String> {
    let date = || Offset::UTC.to_timestamp(Date::strptime("%F", text).ok()?.to_datetime(of_date)).ok();
    let earlier = || Timestamp::now().checked_sub(parse_span(text).ok()?).ok();
    (text.parse().ok().or_else(date).or_else(earlier)).ok_or_else(|| {
        "give a duration such as 90d, a date such as 2026-01-31, or a time such as 2026-01-31T09:00:00Z".to_owned()
    })
}

fn rough(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
