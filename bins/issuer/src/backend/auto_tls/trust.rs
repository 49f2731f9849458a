//! A class's trust bundle: its own CAs, and then its additional roots.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use keyrail_messages::follow::TrustRevision;
use keyrail_pki::{Authority, Certificate, files::Tls, roots::Roots};
use keyrail_runtime::clock;
use keyrail_volume::{
    Notice, ObjectName, Reason, keys,
    options::{BadOption, Format, Output, Password},
};

use super::{ca_secret::Cas, class::AutoTls, roots::NAME_RULE};
use crate::{
    backend::{interface::TrustSource, stored_files::Files},
    digest::digest,
    watches::ObjectRef,
};

/// Three times the public web's roots.
const MAX_BUNDLE: usize = 500;
/// For each object of roots or bundles.
const MOST_WARNINGS: usize = 5;

/// What a class trusts at one moment.
pub struct Trust {
    pub cas: Arc<Cas>,
    pub bundle: Vec<Certificate>,
    /// The fingerprints of the keys of the class's own CAs in the bundle.
    pub authorities: Vec<String>,
    /// Roots that are missing from the bundle. Classes and TrustStores show these too.
    pub warnings: Vec<Notice>,
    /// Keys that hold no root. Only Pods are told of them.
    pub remarks: Vec<Notice>,
    /// The resource version of each object that it is made from.
    versions: BTreeMap<String, u64>,
    /// For each that is missing, a version at which it was.
    absent: BTreeMap<String, u64>,
    /// Where in the bundle the roots from other clusters begin.
    first_fetched: usize,
}

/// The last says how many follow.
pub(super) fn first_few(mut faults: impl Iterator<Item = String>) -> Vec<String> {
    let mut first = Vec::from_iter(faults.by_ref().take(MOST_WARNINGS));
    if let (Some(last), more @ 1..) = (first.last_mut(), faults.count()) {
        *last += &format!(". Further such faults: {more}");
    }
    first
}

impl Trust {
    /// For others to fetch. Two clusters that passed on each other's CAs would never lose one.
    pub fn without_fetched(mut self) -> Self {
        self.bundle.truncate(self.first_fetched);
        self
    }

    /// The bundle without the further roots that would make a Go program refuse all of it.
    pub fn for_go(&self) -> Roots {
        let (own, further) = self.bundle.split_at(self.authorities.len());
        let further = Roots {
            trusted: further.to_vec(),
            left_out: Vec::new(),
        };
        let mut roots = further.for_go();
        roots.trusted.splice(..0, own.iter().cloned());
        roots
    }

    pub fn revision(&self, now: Timestamp) -> TrustRevision {
        TrustRevision {
            digest: digest(self.bundle.iter().map(Certificate::der)),
            versions: self.versions.clone(),
            absent: self.absent.clone(),
            as_of: now,
        }
    }
}

impl AutoTls {
    pub(super) fn trust(&self, now: Timestamp) -> Result<Trust, Notice> {
        // All are looked at before any can fail, so that all of their watches stay open.
        let roots: Vec<_> = self
            .settings
            .roots
            .iter()
            .map(|source| (source, self.caches.roots.peek(source)))
            .collect();
        let followed = self.followed(false);
        let (cas, policy) = (self.cas()?, &self.settings.rotation_policy);
        let windows = cas.windows.iter().chain(&cas.root_windows);
        let (mut bundle, authorities): (Vec<_>, Vec<_>) = (cas.certificates().zip(cas.names()))
            .zip(windows)
            .filter(|(_, window)| policy.is_trusted(window, now))
            .map(|((ca, name), _)| (ca.clone(), name))
            .unzip();
        if bundle.is_empty() {
            return Err(self.no_signer());
        }
        let (mut warnings, mut remarks) = (Vec::new(), Vec::new());
        let mut versions = BTreeMap::from([
            ("SecretClass".to_owned(), self.version),
            (self.settings.ca_secret().to_string(), cas.version),
        ]);
        for (source, found) in roots {
            let found = found?
                .ok_or_else(|| self.waiting_for_root(source, "it does not exist: create it"))?;
            let found = found.as_ref().as_ref();
            let found = found.map_err(|fault| self.waiting_for_root(source, &fault.to_string()))?;
            versions.insert(source.to_string(), found.version);
            for root in &found.certificates {
                if root.not_after() - policy.retirement > now && !bundle.contains(root) {
                    bundle.push(root.clone());
                }
            }
            if bundle.len() > MAX_BUNDLE {
                let fault =
                    format!("with it the bundle has over {MAX_BUNDLE} certificates: remove some");
                return Err(self.waiting_for_root(source, &fault));
            }
            let warning = |what| Notice::new(Reason::TrustRootSkipped, what);
            let line = |key, what: &str| format!("key {key} of {source} {what}");
            let left_out = found.left_out.iter().map(|(key, what)| line(key, what));
            warnings.extend(first_few(left_out).into_iter().map(warning));
            let skipped = found
                .skipped
                .iter()
                .map(|key| line(key, &format!("is skipped: {NAME_RULE}")));
            remarks.extend(first_few(skipped).into_iter().map(warning));
        }
        let (mut followed, first_fetched) = (followed?, bundle.len());
        versions.append(&mut followed.versions);
        // What a partner sends must not stop the class.
        for (endpoint, fetched) in &followed.all {
            if bundle.len() + fetched.cas().len() > MAX_BUNDLE {
                let cause = format_args!(
                    "{endpoint} is left out: with it the bundle has over {MAX_BUNDLE} certificates"
                );
                warnings.push(Notice::new(Reason::TrustRootSkipped, cause));
                continue;
            }
            for root in self.without_withdrawn(fetched.cas(), now) {
                if !bundle.contains(&root) {
                    bundle.push(root);
                }
            }
        }
        Ok(Trust {
            absent: followed.absent,
            first_fetched,
            cas,
            bundle,
            authorities,
            warnings,
            remarks,
            versions,
        })
    }

    /// Changes with the bundle, its CAs' times and its warnings, and with the reason why there is none.
    pub(super) fn trust_version(&self) -> String {
        let now = clock::now();
        let version = |trust: Trust| {
            let warnings = trust
                .warnings
                .iter()
                .map(|warning| warning.message.as_str());
            let cas = format!("{:?}", self.trusted_cas(&trust, now));
            trust.revision(now).digest + &cas + &warnings.collect::<String>()
        };
        self.trust(now).map_or_else(|cause| cause.message, version)
    }

    /// What makes common clients refuse the leaves of the CA that signs.
    pub(super) fn flaws(&self, signer: &Authority, bundle: &[Certificate]) -> Option<Notice> {
        const NO_ROOT: &str =
            "is an intermediate whose root is not in additionalTrustRoots, which OpenSSL needs";
        let mut flaws: Vec<_> = signer.flaws().iter().map(ToString::to_string).collect();
        flaws.extend((!signer.has_root_in(bundle)).then(|| NO_ROOT.to_owned()));
        (!flaws.is_empty()).then(|| {
            let (secret, flaws) = (self.settings.ca_secret(), flaws.join("; it "));
            let message = format!(
                "some clients will refuse its certificates, since the CA in {secret} {flaws}"
            );
            Notice::new(
                Reason::CaFlawed,
                format_args!("the class can serve volumes, but {message}"),
            )
        })
    }

    fn waiting_for_root(&self, source: &ObjectRef, cause: &str) -> Notice {
        let message = format_args!(
            "waiting for {source}, a trust root of SecretClass {}: {cause}",
            self.name
        );
        Notice::new(Reason::WaitingForTrustRoot, message)
    }
}

impl TrustSource for AutoTls {
    fn files(&self, _: &ObjectName, output: &Output) -> Result<Files, Notice> {
        check_format(output)?;
        let Trust {
            bundle, warnings, ..
        } = self.trust(clock::now())?;
        let tls = Tls {
            trust: &bundle,
            chain: &[],
            key: None,
        };
        let files = tls.files(output, &Password::default());
        let files = files.map_err(|error| Notice::new(Reason::WriteFailed, error))?;
        Ok(Files { files, warnings })
    }

    fn version(&self, _: &ObjectName) -> String {
        self.trust_version()
    }

    fn differs_by_namespace(&self) -> bool {
        false
    }
}

pub fn check_format(output: &Output) -> Result<(), BadOption> {
    match output.format {
        Some(Format::Kerberos) => Err(BadOption::value(
            keys::FORMAT,
            "kerberos",
            "an autoTls class gives tls-pem or tls-pkcs12",
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_that_are_not_named_are_counted() {
        for (count, last) in [
            (0, None),
            (5, Some("5")),
            (7, Some("5. Further such faults: 2")),
        ] {
            let mut named = first_few((1..=count).map(|it| it.to_string()));
            assert_eq!(named.pop().as_deref(), last);
        }
    }
}
