//! What a class remembers of its CAs. It is kept outside their Secret, so that an old backup of that
//! Secret cannot bring back a CA that was retired, perhaps because it was stolen.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// With the default lifetime, those of 32 years.
const MOST_RETIRED: usize = 64;

/// The CAs that a class has had, each by the first half of its SHA-256 fingerprint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CaHistory {
    /// Those in its Secret that no rotation is withdrawing, in the order of their expiry.
    pub current: Vec<String>,
    /// The last 64 that have been withdrawn or are being withdrawn, oldest first.
    pub retired: Vec<String>,
}

/// A CA in the class's Secret. A list of them is in the order of their expiry.
#[derive(Clone, Copy, Debug)]
pub struct StoredCa<'a> {
    /// Of its certificate.
    pub fingerprint: &'a String,
    /// The Secret says that a rotation withdraws it.
    pub is_withdrawn: bool,
    /// By its age and what the Secret says, it belongs in the trust bundle.
    pub is_trusted: bool,
}

impl CaHistory {
    /// The history once the Secret holds `cas`.
    pub fn after(&self, cas: &[StoredCa<'_>]) -> Self {
        let staying = cas.iter().filter(|it| !it.is_withdrawn);
        let current: Vec<_> = staying.map(|it| it.fingerprint.clone()).collect();
        let known = self.retired.iter().chain(&self.current);
        let mut retired = Vec::new();
        for ca in known.chain(cas.iter().map(|it| it.fingerprint)) {
            if !current.contains(ca) && !retired.contains(ca) {
                retired.push(ca.clone());
            }
        }
        retired.drain(..retired.len().saturating_sub(MOST_RETIRED));
        Self { current, retired }
    }

    /// Whether `cas` has none of the CAs that the class had last.
    pub fn is_replaced_by(&self, cas: &[StoredCa<'_>]) -> bool {
        !self.current.is_empty() && !cas.iter().any(|it| self.current.contains(it.fingerprint))
    }

    /// Whether `cas` has gone back to a retired CA, or to before the newest one was made.
    ///
    /// With `may_turn_back`, one may return beside the current CA, as when a move to another root in
    /// Vault is called off.
    pub fn is_undone_by(&self, cas: &[StoredCa<'_>], may_turn_back: bool) -> bool {
        let is_back =
            |ca: &&StoredCa<'_>| !ca.is_withdrawn && self.retired.contains(ca.fingerprint);
        let mut back = cas.iter().filter(is_back);
        let is_stored = |known: &String| cas.iter().any(|it| it.fingerprint == known);
        let lacks_newest = self.current.last().is_some_and(|newest| !is_stored(newest))
            && cas.iter().all(|it| self.current.contains(it.fingerprint));
        (lacks_newest && !may_turn_back)
            || back.any(|ca| self.is_replaced_by(cas) || (ca.is_trusted && !may_turn_back))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a` is trusted, `a-` is being withdrawn, and `a!` has expired.
    fn with<T>(secret: &str, look: impl FnOnce(&[StoredCa<'_>]) -> T) -> T {
        let names = Vec::from_iter(secret.split(' ').map(|it| (it[..1].to_owned(), &it[1..])));
        let cas = names.iter().map(|(fingerprint, state)| StoredCa {
            fingerprint,
            is_withdrawn: *state == "-",
            is_trusted: *state != "!",
        });
        look(&Vec::from_iter(cas))
    }

    fn after(secrets: &[&str]) -> CaHistory {
        let next = |history: CaHistory, secret: &&str| with(secret, |cas| history.after(cas));
        secrets.iter().fold(CaHistory::default(), next)
    }

    #[test]
    fn a_backup_is_refused_only_if_it_undoes_a_rotation() {
        let (forced, by_age) = (&["a", "a- b", "b"][..], &["a", "a b", "b c"][..]);
        for (past, restored, is_undone) in [
            (forced, "a", true),
            (forced, "a b", true),
            (forced, "a- b", false),
            (forced, "b", false),
            (forced, "x", false),
            (&["a", "a- b"], "a", true),
            (&["a", "a- b", "b- c", "c"], "a- b", true),
            (&["a", "a b"], "a", true),
            (&["a", "a b"], "b", false),
            (&["a", "a b"], "x", false),
            (by_age, "a!", true),
            (by_age, "a! b", false),
            // A cluster that was off for years comes back by itself.
            (by_age, "b! c!", false),
            (&[], "a", false),
        ] {
            let found = with(restored, |cas| after(past).is_undone_by(cas, false));
            assert_eq!(found, is_undone, "{restored} after {past:?}");
        }
    }

    #[test]
    fn a_move_that_is_called_off_makes_the_old_ca_current_again() {
        let moving = after(&["a", "a- b"]);
        assert!(!with("a b-", |cas| moving.is_undone_by(cas, true)));
        assert!(with("a", |cas| moving.is_undone_by(cas, true)));
        let history = after(&["a", "a- b", "a b-", "a"]);
        assert_eq!([history.current, history.retired], [["a"], ["b"]]);
    }

    #[test]
    fn the_oldest_are_forgotten() {
        let names = Vec::from_iter(('0'..='z').map(String::from));
        let history = after(&Vec::from_iter(names.iter().map(String::as_str)));
        assert_eq!(
            history.retired,
            names[names.len() - 1 - MOST_RETIRED..names.len() - 1]
        );
    }
}
