//! Durations such as `1d12h`.
//!
//! No crate reads this dialect: Go's has no days, and humantime takes `M` for months.

use std::{fmt, time::Duration};

/// The unit `m`.
pub const MINUTE: Duration = Duration::from_secs(60);
/// The unit `h`.
pub const HOUR: Duration = Duration::from_secs(60 * 60);
/// The unit `d`: always 24 hours.
pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);

const UNITS: [(&str, Duration); 5] = [
    ("d", DAY),
    ("h", HOUR),
    ("m", MINUTE),
    ("s", Duration::from_secs(1)),
    ("ms", Duration::from_millis(1)),
];

/// Why a text is not a usable duration. It prints as the fix.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadDuration {
    /// It is not numbers with units, largest first.
    #[error(
        "write numbers with the units d, h, m, s or ms, largest first, such as `1d` or `1h30m`"
    )]
    Malformed,
    /// Its first unit is a capital `M`, which is ambiguous.
    #[error("`M` could mean minutes or months: write `m` for minutes, or count days with `d`")]
    MinutesOrMonths,
    /// Its milliseconds overflow a `u64`.
    #[error("it is too long to count in milliseconds: write a shorter time, such as `365d`")]
    TooLong,
    /// It is outside the range of [`parse_internal_lifetime`].
    #[error("write a time from `1m` to `3650d`")]
    NoLifetime,
}

/// Reads a duration. Capitals, spaces and decimal fractions are accepted.
pub fn parse(text: &str) -> Result<Duration, BadDuration> {
    let mut rest = crate::options::trim(text);
    let mut units_left = UNITS.as_slice();
    let mut millis = 0_u64;
    loop {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = split_while(after.trim_start(), |c| c.is_ascii_alphabetic());
        if unit == "M" && units_left.len() == UNITS.len() {
            return Err(BadDuration::MinutesOrMonths);
        }
        let position = units_left
            .iter()
            .position(|(name, _)| name.eq_ignore_ascii_case(unit));
        let position = position.ok_or(BadDuration::Malformed)?;
        millis = millis
            .checked_add(scale(number, units_left[position].1)?)
            .ok_or(BadDuration::TooLong)?;
        units_left = &units_left[position + 1..];
        rest = after.trim_start();
        if rest.is_empty() {
            return Ok(Duration::from_millis(millis));
        }
    }
}

/// Reads the lifetime of Keyrail's own credentials, which must leave time to hand out their
/// successors.
pub fn parse_internal_lifetime(text: &str) -> Result<Duration, BadDuration> {
    Some(parse(text)?)
        .filter(|lifetime| (MINUTE..=DAY * 3650).contains(lifetime))
        .ok_or(BadDuration::NoLifetime)
}

fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

/// The milliseconds in `number` of `unit`.
fn scale(number: &str, unit: Duration) -> Result<u64, BadDuration> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    if whole.is_empty() || fraction.is_empty() {
        return Err(BadDuration::Malformed);
    }
    let fraction: f64 = format!("0.{fraction}")
        .parse()
        .map_err(|_| BadDuration::Malformed)?;
    let whole: u64 = whole.parse().map_err(|_| BadDuration::TooLong)?;
    let millis =
        u128::from(whole) * unit.as_millis() + (fraction * unit.as_millis() as f64).round() as u128;
    millis.try_into().map_err(|_| BadDuration::TooLong)
}

/// Prints a duration the way [`parse`] reads it, in the largest units.
pub struct Spelled(pub Duration);

impl fmt::Display for Spelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0.as_millis();
        if rest == 0 {
            return f.write_str("0s");
        }
        for (name, unit) in UNITS {
            let count = rest / unit.as_millis();
            rest %= unit.as_millis();
            if count > 0 {
                write!(f, "{count}{name}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations_are_read_as_meant() {
        for (text, meant) in [
            ("1d", "1d"),
            ("42h", "1d18h"),
            ("70m", "1h10m"),
            ("0s", "0s"),
            ("1d2h3m4s5ms", "1d2h3m4s5ms"),
            ("24H", "1d"),
            ("1H30M", "1h30m"),
            ("1.5h", "1h30m"),
            ("0.1d", "2h24m"),
            (" 1 d 12 h\r\n", "1d12h"),
            ("\u{feff}15d", "15d"),
        ] {
            assert_eq!(Spelled(parse(text).unwrap()).to_string(), meant, "{text:?}");
        }
    }

    #[test]
    fn nonsense_and_ambiguity_are_refused() {
        for text in [
            "", "12", "h", "-1h", "1w", "1y", "1m1h", "1h1h", "1.h", ".5h", "1.2.3h", "1,5h", "١h",
        ] {
            assert_eq!(parse(text), Err(BadDuration::Malformed), "{text:?}");
        }
        assert_eq!(parse("3M"), Err(BadDuration::MinutesOrMonths));
        assert_eq!(parse("99999999999999999999ms"), Err(BadDuration::TooLong));
        assert_eq!(parse("999999999999999d"), Err(BadDuration::TooLong));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_printed_reads_back(millis: u64) {
            let duration = Duration::from_millis(millis);
            prop_assert_eq!(parse(&Spelled(duration).to_string()), Ok(duration));
        }

        #[test]
        fn whatever_is_accepted_has_a_clean_spelling(text in "([0-9. é]{1,12}[dhmsDHMS]{1,2}){0,3}") {
            if let Ok(duration) = parse(&text) {
                prop_assert_eq!(parse(&Spelled(duration).to_string()), Ok(duration));
            }
        }
    }
}
