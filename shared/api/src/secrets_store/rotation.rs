use std::{str::FromStr, time::Duration};

use keyrail_volume::duration;

/// How often a volume is fetched again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    /// Not on a timer. A refresh can still be asked for.
    Never,
    /// At this interval, from a second to a year.
    Every(Duration),
}

/// A text that is not a [`Rotation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write `never`, or a time from `1s` to `365d`, such as `2m` or `1h30m`")]
pub struct BadRotation;

impl FromStr for Rotation {
    type Err = BadRotation;

    fn from_str(text: &str) -> Result<Self, BadRotation> {
        if ["never", "off", "none", "false", "0"]
            .iter()
            .any(|word| word.eq_ignore_ascii_case(text.trim()))
        {
            return Ok(Self::Never);
        }
        match duration::parse(text).map_err(|_| BadRotation)? {
            Duration::ZERO => Ok(Self::Never),
            interval if (Duration::from_secs(1)..=duration::DAY * 365).contains(&interval) => {
                Ok(Self::Every(interval))
            }
            _ => Err(BadRotation),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn an_interval_is_read_as_meant() {
        let every = |seconds| Ok(Rotation::Every(Duration::from_secs(seconds)));
        for (text, meant) in [
            ("2m", every(120)),
            (" 1.5H ", every(5400)),
            ("Never", Ok(Rotation::Never)),
            ("0s", Ok(Rotation::Never)),
            ("120", Err(BadRotation)),
            ("5ms", Err(BadRotation)),
            ("400d", Err(BadRotation)),
            ("", Err(BadRotation)),
        ] {
            assert_eq!(text.parse(), meant, "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn no_text_gives_an_interval_outside_the_limits(text in "([0-9.]{1,12}(ms|s|m|h|d|é)){0,3}") {
            if let Ok(Rotation::Every(interval)) = text.parse() {
                prop_assert!((1..=365 * 86_400).contains(&interval.as_secs()));
            }
        }
    }
}
