//! What an autoTls class knows of Vault.

use std::sync::Arc;

use jiff::Timestamp;
use keyrail_pki::Certificate;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, Reason};

use super::{Intermediate, Observed, Upstream, Vault, roots::Root};
use crate::backend::auto_tls::{AutoTls, ca_secret::Cas};

impl AutoTls {
    pub fn upstream(&self) -> Arc<Upstream> {
        let upstreams = self.caches.upstreams.lock();
        upstreams.get(&self.name).cloned().unwrap_or_default()
    }

    pub(super) fn server_cas(&self, vault: &Vault) -> Result<Vec<Certificate>, Notice> {
        let source = &vault.server_ca;
        let cause = match self.cas_in(source)? {
            Ok(cas) => return Ok(cas),
            Err(cause) => cause,
        };
        let message = format_args!("{vault} cannot be checked against {source}: {cause}");
        Err(Notice::new(Reason::VaultUnreachable, message))
    }

    fn stored_cas(&self) -> Option<Arc<Cas>> {
        self.ca_secret().ok()??.ok()
    }

    pub(in crate::backend::auto_tls) fn trusted_roots(&self, now: Timestamp) -> Vec<Observed> {
        let (cas, policy) = (self.stored_cas(), &self.settings.rotation_policy);
        let roots = cas
            .iter()
            .flat_map(|cas| cas.roots.iter().zip(&cas.root_windows));
        roots
            .filter(|(_, window)| policy.is_trusted(window, now))
            .map(|(root, _)| root.source.clone())
            .collect()
    }

    /// What can sign under `root` now. [`Reason::Starting`] means that Vault has yet to be asked.
    pub(in crate::backend::auto_tls) fn intermediate(
        &self,
        root: &Root,
        now: Timestamp,
    ) -> Result<Arc<Intermediate>, Notice> {
        let upstream = self.upstream();
        let own = upstream.intermediates.get(&root.fingerprint());
        let may_store = self
            .settings
            .vault_of(&root.source)
            .is_some_and(|it| it.spec.store_key);
        let stored = root.stored.iter().filter(|_| may_store);
        let mut candidates = own.into_iter().flatten().chain(stored);
        if let Some(found) = candidates.find(|it| !it.time_left(now).is_zero()) {
            return Ok(found.clone());
        }
        let fault = own.map(|own| own.as_ref().err().or(upstream.fault.as_ref()));
        Err(match fault.flatten() {
            Some(fault) => fault.clone(),
            None if self.settings.vault_of(&root.source).is_none() => self.unknown_vault(),
            None => Notice::new(
                Reason::Starting,
                "the issuer is asking Vault for an intermediate",
            ),
        })
    }

    /// The one that lasts longest.
    pub(super) fn last_intermediate(&self) -> Option<Arc<Intermediate>> {
        let (cas, now) = (self.stored_cas()?, clock::now());
        let all = cas
            .roots
            .iter()
            .flat_map(|root| self.intermediate(root, now));
        all.max_by_key(|it| it.authority.expiry())
    }

    pub(super) fn unknown_vault(&self) -> Notice {
        let (name, secret) = (&self.name, self.settings.ca_secret());
        let message = format_args!(
            "the root in {secret} is in a Vault that SecretClass {name} does not name: set its ca.vault, or give it a CA"
        );
        Notice::new(Reason::WaitingForCa, message)
    }

    /// What the class's condition says while it serves: a fault of Vault's, or else a rotation's progress.
    pub(in crate::backend::auto_tls) fn change_warning(
        &self,
        cas: &Cas,
        now: Timestamp,
    ) -> Option<Notice> {
        let upstream = self.upstream();
        if let Some(fault) = upstream.fault.clone() {
            let until = self.last_intermediate().map(|it| it.authority.expiry());
            let until = until
                .map(|time| format!(" until {time:.0}"))
                .unwrap_or_default();
            let message = format!("the class can serve volumes{until}, but {fault}");
            return Some(Notice { message, ..fault });
        }
        let is_published = |root: &Observed| cas.certificates().any(|it| *it == root.certificate);
        if upstream
            .observed
            .as_ref()
            .is_some_and(|it| !is_published(it))
        {
            let message = "the class can serve volumes, and Vault has a root that is yet to be published: \
                           if this lasts, that root expires too soon for a move, so make another";
            return Some(Notice::new(Reason::CaChanging, message));
        }
        let secret = self.settings.ca_secret();
        let forced = || cas.ledger.cas.values();
        let retires = forced()
            .filter_map(|it| it.retires)
            .max()
            .filter(|it| now < *it);
        let is_key_left = cas
            .can_drop
            .iter()
            .any(|can_drop| !(*can_drop && self.settings.is_generated));
        let (reason, what) = match (retires, &self.settings.vault) {
            (Some(retires), _) => {
                let signs = forced()
                    .filter_map(|it| it.signs_from)
                    .max()
                    .unwrap_or(retires);
                (
                    Reason::CaChanging,
                    format!(
                        "its new CA signs from {signs:.0}, and the old one goes at {retires:.0}"
                    ),
                )
            }
            _ if cas.roots.is_empty() => return None,
            (None, Some(_)) if is_key_left => (
                Reason::CaKeyLeft,
                format!(
                    "{secret} still holds the key of a CA that it no longer uses: remove that CA"
                ),
            ),
            (None, None) if cas.authorities.is_empty() => (
                Reason::CaChanging,
                format!(
                    "it stays under Vault until {secret} has a CA: add one, or set ca.autoGenerate"
                ),
            ),
            _ => return None,
        };
        Some(Notice::new(
            reason,
            format_args!("the class can serve volumes, and {what}"),
        ))
    }
}
