//! For how long a volume's check gives way to new mounts.

use std::time::Duration;

use tokio::time::Instant;

/// Long enough for the issuers to work off a rotation, and the most that an overload can hide a
/// change.
const LONGEST: Duration = Duration::from_secs(300);

/// While it lasts, a check may be postponed. Take a new one once the volume is current.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    ends: Option<Instant>,
}

impl Patience {
    /// For a change that the Pod needs at once, such as its own address.
    pub fn none() -> Self {
        Self {
            ends: Some(Instant::now()),
        }
    }

    pub(super) fn lasts(self) -> bool {
        self.ends.is_none_or(|end| Instant::now() < end)
    }

    pub(super) fn note_postponement(&mut self) {
        self.ends.get_or_insert_with(|| Instant::now() + LONGEST);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn patience_ends_five_minutes_after_the_first_postponement() {
        assert!(!Patience::none().lasts());
        let mut patience = Patience::default();
        for (seconds, lasts) in [(1000, true), (299, true), (1, false), (1, false)] {
            advance(Duration::from_secs(seconds)).await;
            assert_eq!(patience.lasts(), lasts, "{seconds} s later");
            patience.note_postponement();
        }
    }
}
