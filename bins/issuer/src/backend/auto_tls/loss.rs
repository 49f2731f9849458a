//! Whether a class has lost its CA: the Secret is gone, or an old backup has taken its place.
//!
//! Keyrail cannot know who trusts a CA, since that may be a CronJob or a client outside the cluster.
//! So it never replaces one unasked.

use keyrail_api::secret_class::ROTATE_CA;
use keyrail_issuance::rotation::StoredCa;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, Reason};

use super::{ca_secret::Cas, class::AutoTls};

impl AutoTls {
    /// Remembers that the class has a CA, for the moment before its status says so too.
    pub fn note_ca(&self) {
        self.caches.seen.lock().insert(
            self.name.clone(),
            (self.uid.clone(), self.settings.secret.clone()),
        );
    }

    pub fn has_had_ca(&self) -> bool {
        let is_same = |(uid, secret): &(_, _)| *uid == self.uid && *secret == self.settings.secret;
        self.settings.has_had_ca || self.caches.seen.lock().get(&self.name).is_some_and(is_same)
    }

    /// Tells a generated CA that is lost from one that is yet to be made, for a class whose Secret
    /// holds none.
    pub fn check_not_lost(&self) -> Result<(), Notice> {
        if !(self.settings.generates() && self.has_had_ca()) {
            return Ok(());
        }
        let (name, secret) = (&self.name, self.settings.ca_secret());
        Err(Notice::new(
            Reason::CaLost,
            format_args!(
                "the CA of SecretClass {name} is gone from {secret}: restore the Secret with \
                 `kubectl create -f <backup>`, or ask for a new CA, which no Pod or client trusts yet, by giving the \
                 class's annotation {ROTATE_CA} a new value"
            ),
        ))
    }

    /// Fails if `cas` undoes a rotation. A supplied CA is its owner's to put back, and only earns an
    /// Event.
    pub fn check_not_rolled_back(&self, cas: &Cas) -> Result<(), Notice> {
        let (settings, stored) = (&self.settings, self.stored_cas_of(cas));
        let history = &settings.history;
        // A rotation that ended before the history began shows only in the request.
        let is_forgotten = history.retired.is_empty()
            && history.is_replaced_by(&stored)
            && self.lacks_completed_rotation(cas);
        let is_undone = is_forgotten || history.is_undone_by(&stored, !cas.roots.is_empty());
        let fix = match (&settings.vault, settings.is_generated) {
            _ if cas.is_empty() || !is_undone => return Ok(()),
            (None, false) => return Ok(()),
            (None, true) => {
                format!("give the class's annotation {ROTATE_CA} a new value for a new CA")
            }
            (Some(_), _) => "delete the Secret to have the root of ca.vault.issuer written, which must not be a retired one".to_owned(),
        };
        let (name, secret) = (&self.name, settings.ca_secret());
        Err(Notice::new(
            Reason::CaLost,
            format_args!(
                "{secret} is from before a rotation of SecretClass {name}, and lacks its newest CA or holds one that it has retired: \
                 restore a newer backup, or {fix}. To use it as it is, though a retired CA may be a stolen one, run: kubectl patch secretclass {name} \
                 --subresource=status --type=merge -p '{{\"status\":{{\"cas\":null}}}}'"
            ),
        ))
    }

    /// Whether the status shows a rotation as complete that `cas` knows nothing of.
    pub(super) fn lacks_completed_rotation(&self, cas: &Cas) -> bool {
        let (rotation, recorded) = (
            self.settings.rotation.as_ref(),
            cas.ledger.requests.get(self.name.as_str()),
        );
        rotation.is_some_and(|it| it.is_complete && recorded != Some(&it.request))
    }

    pub(super) fn stored_cas_of<'a>(&self, cas: &'a Cas) -> Vec<StoredCa<'a>> {
        let (policy, now) = (&self.settings.rotation_policy, clock::now());
        let windows = cas.windows.iter().chain(&cas.root_windows);
        let mut all: Vec<_> = cas.fingerprints.iter().zip(windows).collect();
        all.sort_by_key(|(_, window)| window.expires);
        all.into_iter()
            .map(|(fingerprint, window)| StoredCa {
                fingerprint,
                is_withdrawn: window.forced.retires.is_some(),
                is_trusted: policy.is_trusted(window, now),
            })
            .collect()
    }
}
