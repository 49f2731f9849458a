//! How long a certificate lasts, and when its Pod is to be restarted.

use std::{str::FromStr, time::Duration};

use crate::{
    Notice, Reason,
    duration::{DAY, HOUR, Spelled},
    keys,
    options::{BadOption, Renewal, trim},
};

const DEFAULT_LIFETIME: Duration = DAY;
const DEFAULT_RESTART_BUFFER: Duration = HOUR.saturating_mul(6);
/// X.509 counts in whole seconds.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(1);

/// The largest share of a lifetime to cut off at random, so that Pods do not all restart together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Jitter(f64);

/// A jitter factor that is not a number, or is out of range.
#[derive(Debug, thiserror::Error)]
#[error("write a number from 0 up to, but not including, 1, such as `0.2`")]
pub struct BadJitter;

impl Default for Jitter {
    fn default() -> Self {
        Self(0.2)
    }
}

impl FromStr for Jitter {
    type Err = BadJitter;

    fn from_str(text: &str) -> Result<Self, BadJitter> {
        let share = trim(text)
            .parse()
            .ok()
            .filter(|share| (0.0..1.0).contains(share));
        share.map(|share: f64| Self(share.abs())).ok_or(BadJitter)
    }
}

/// What a volume's options ask of its certificate's lifetime.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LifetimeRequest {
    /// How long the certificate is to last. `None` means one day.
    pub lifetime: Option<Duration>,
    /// How long before expiry to restart the Pod. `None` means 6 hours, or half the lifetime if
    /// less.
    pub restart_buffer: Option<Duration>,
    /// How much of the lifetime may be cut off at random.
    pub jitter: Jitter,
}

/// An upper limit on a certificate's lifetime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cap {
    /// The longest lifetime allowed.
    pub longest: Duration,
    /// What sets it, to complete "cut to 15d by …".
    pub set_by: String,
}

/// The lifetime that a certificate is granted. Both times count from its issue.
#[derive(Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// How long it lasts, after the cap and the jitter.
    pub valid_for: Duration,
    /// When a Pod that is renewed by restart is to be restarted.
    pub restart_after: Duration,
    /// A warning, if the volume set a lifetime and the cap shortened it.
    pub cut: Option<Notice>,
}

impl Lifetime {
    /// When csi-node replaces the certificate. For a Pod that should have been restarted, that is a
    /// last resort.
    pub fn renew_after(&self, renewal: Renewal) -> Duration {
        match renewal {
            Renewal::InPlace => self.valid_for * 2 / 3,
            Renewal::Restart => {
                self.valid_for
                    - ((self.valid_for - self.restart_after) / 3).max(self.valid_for / 50)
            }
        }
    }
}

impl LifetimeRequest {
    /// The lifetime asked for, or else the default.
    pub fn wanted(&self) -> Duration {
        self.lifetime.unwrap_or(DEFAULT_LIFETIME)
    }

    /// The same request with a lifetime of at least `shortest`, which jitter cannot undercut.
    pub fn at_least(self, shortest: Duration, cap: &Cap) -> Self {
        let lifetime = if self.wanted() < shortest {
            Some(shortest)
        } else {
            self.lifetime
        };
        let granted = self.wanted().max(shortest).min(cap.longest);
        let room = 1.0 - shortest.div_duration_f64(granted);
        Self {
            lifetime,
            jitter: Jitter(self.jitter.0.min(room).max(0.0)),
            ..self
        }
    }

    /// Grants as much as `cap` allows. `chance`, from 0 to 1, says how much of the jitter applies.
    pub fn grant(&self, cap: &Cap, chance: f64) -> Result<Lifetime, BadOption> {
        let wanted = self.wanted();
        if wanted < SHORTEST_LIFETIME {
            return Err(BadOption::value(
                keys::LIFETIME,
                Spelled(wanted),
                "ask for at least 1s",
            ));
        }
        let granted = wanted.min(cap.longest);
        let buffer = self.restart_buffer.unwrap_or_default();
        if buffer >= granted && !buffer.is_zero() {
            let limit = if granted < wanted {
                cap.set_by.as_str()
            } else {
                keys::LIFETIME
            };
            let fix = format!(
                "make it shorter than the lifetime, which is {} by {limit}",
                Spelled(granted)
            );
            return Err(BadOption::value(keys::RESTART_BUFFER, Spelled(buffer), fix));
        }
        // Jitter must never put the restart in the past.
        let room = if buffer.is_zero() {
            granted.saturating_sub(SHORTEST_LIFETIME)
        } else {
            (granted - buffer) / 2
        };
        let valid_for = granted
            - granted
                .mul_f64(self.jitter.0)
                .min(room)
                .mul_f64(chance.clamp(0.0, 1.0))
                .min(room);
        let buffer = self
            .restart_buffer
            .unwrap_or(DEFAULT_RESTART_BUFFER.min(valid_for / 2));
        let cut = self.lifetime.filter(|_| granted < wanted).map(|wanted| {
            let (key, wanted, granted) = (keys::LIFETIME, Spelled(wanted), Spelled(granted));
            Notice::new(
                Reason::LifetimeCut,
                format_args!(
                    "option {key} is {wanted}, cut to {granted} by {}",
                    cap.set_by
                ),
            )
        });
        Ok(Lifetime {
            valid_for,
            restart_after: valid_for - buffer,
            cut,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::duration::parse;

    fn cap(longest: Duration) -> Cap {
        Cap {
            longest,
            set_by: "the class".into(),
        }
    }

    fn grant(
        lifetime: &str,
        buffer: &str,
        jitter: &str,
        chance: f64,
    ) -> Result<Lifetime, BadOption> {
        let jitter = jitter.parse().unwrap_or_default();
        LifetimeRequest {
            lifetime: parse(lifetime).ok(),
            restart_buffer: parse(buffer).ok(),
            jitter,
        }
        .grant(&cap(DAY * 15), chance)
    }

    #[test]
    fn lifetimes_and_restarts() {
        for (lifetime, buffer, jitter, chance, valid_for, restart_after) in [
            ("", "", "", 0.0, "1d", "18h"),
            ("", "", "", 1.0, "19h12m", "13h12m"),
            ("", "", "0", 1.0, "1d", "18h"),
            ("1h", "", "0", 1.0, "1h", "30m"),
            ("3d", "1d", "0.5", 0.5, "2d12h", "1d12h"),
            ("7h", "6h", "0.9", 1.0, "6h30m", "30m"),
            ("90d", "", "0", 0.0, "15d", "14d18h"),
        ] {
            let granted = grant(lifetime, buffer, jitter, chance).unwrap();
            let spelled =
                [granted.valid_for, granted.restart_after].map(|time| Spelled(time).to_string());
            assert_eq!(
                spelled,
                [valid_for, restart_after],
                "{lifetime} {buffer} {jitter} {chance}"
            );
        }
    }

    #[test]
    fn only_a_lifetime_that_was_spelt_out_is_reported_as_cut() {
        assert!(
            grant("90d", "", "", 0.0)
                .unwrap()
                .cut
                .unwrap()
                .message
                .ends_with("is 90d, cut to 15d by the class")
        );
        assert_eq!(
            LifetimeRequest::default()
                .grant(&cap(HOUR), 0.0)
                .unwrap()
                .cut,
            None
        );
    }

    #[test]
    fn a_classs_least_lifetime_holds_against_the_option_and_the_jitter() {
        for (lifetime, jitter, longest, valid_for) in [
            ("1s", "", "1d", "1h"),
            ("2h", "0.99", "1d", "1h"),
            ("10h", "0.5", "1d", "5h"),
            ("1s", "0.5", "30m", "30m"),
        ] {
            let request = LifetimeRequest {
                lifetime: parse(lifetime).ok(),
                restart_buffer: None,
                jitter: jitter.parse().unwrap_or_default(),
            };
            let cap = cap(parse(longest).unwrap());
            let granted = request.at_least(HOUR, &cap).grant(&cap, 1.0).unwrap();
            assert_eq!(
                Spelled(granted.valid_for).to_string(),
                valid_for,
                "{lifetime} {jitter}"
            );
        }
    }

    #[test]
    fn an_impossible_request_names_its_option() {
        assert!(
            grant("1h", "2h", "", 0.0)
                .unwrap_err()
                .to_string()
                .contains(keys::RESTART_BUFFER)
        );
        assert!(
            grant("0s", "", "", 0.0)
                .unwrap_err()
                .to_string()
                .contains(keys::LIFETIME)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_restart_is_in_the_future_and_before_expiry(
            lifetime in 1..u64::MAX / 1000,
            buffer in proptest::option::of(0..100_000_u64),
            longest in 1..10_000_000_u64,
            jitter in 0.0..1.0,
            chance in 0.0..=1.0,
        ) {
            let [lifetime, longest] = [lifetime, longest].map(Duration::from_secs);
            let restart_buffer = buffer.map(Duration::from_secs);
            match (LifetimeRequest { lifetime: Some(lifetime), restart_buffer, jitter: Jitter(jitter) }).grant(&cap(longest), chance) {
                Ok(granted) => {
                    prop_assert!(!granted.restart_after.is_zero() && granted.restart_after <= granted.valid_for);
                    prop_assert!(granted.valid_for <= lifetime.min(longest));
                }
                Err(_) => prop_assert!(restart_buffer >= Some(lifetime.min(longest))),
            }
        }
    }
}
