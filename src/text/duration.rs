//! Durations as Go writes them, such as `1h30m`.

use std::time::Duration;

use jiff::SignedDuration;

use super::escape::quoted;

/// The longest duration that is accepted: ten years, so that adding it to the present cannot overflow.
const LONGEST: SignedDuration = SignedDuration::from_hours(87_600);

/// Reads a positive duration as Go writes it: `30s`, `5m`, `1h30m0s`.
pub fn parse(text: &str) -> Result<Duration, String> {
    match text.parse::<SignedDuration>() {
        Ok(duration) if duration > LONGEST => Err(format!("{} is longer than ten years", quoted(text))),
        Ok(duration) if duration.is_positive() => Ok(duration.unsigned_abs()),
        Ok(_) => Err(format!("{} is not longer than zero", quoted(text))),
        Err(_) => {
            Err(format!("{} is not a duration such as 30s, 5m or 720h (hours are the largest unit)", quoted(text)))
        }
    }
}

/// Writes a duration for people, to the second.
pub fn show(duration: Duration) -> String {
    format!("{:#}", SignedDuration::from_secs(i64::try_from(duration.as_secs()).unwrap_or(i64::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_go_durations() {
        for (text, millis) in [("1h30m0s", 5_400_000), ("720h", 2_592_000_000), ("500ms", 500), ("1.5h", 5_400_000)] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn refuses_the_rest() {
        for text in ["", "5", "30d", "-1h", "0s", "87601h", "soon"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
