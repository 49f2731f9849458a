//! What an autoTls class has for the Workload API, beside its CAs: JWT keys, and the bundles of
//! other trust domains.

pub mod federation;
pub mod jwt_keys;
mod settings;
mod svids;

use std::sync::Arc;

use jiff::Timestamp;
use keyrail_messages::follow::{self, Anchors, TrustRevision};
use keyrail_pki::Certificate;
use keyrail_runtime::clock;
use keyrail_spiffe::{Bundle, Bundles};
use keyrail_volume::{Notice, Reason};

pub use self::settings::{Spiffe, domain};
use self::{
    federation::{Federation, MOST_BYTES},
    jwt_keys::JwtKeys,
};
use super::{
    AutoTls,
    remote::Followed,
    trust::{Trust, first_few},
};
use crate::{backend::stored_files::left_out, digest::digest, watches::ObjectRef};

/// A class that serves the Workload API.
#[derive(Clone, Copy)]
pub struct SpiffeClass<'a> {
    pub tls: &'a AutoTls,
    pub settings: &'a Spiffe,
}

/// What its workloads trust beside its CAs, at one moment.
struct FurtherTrust<'a> {
    keys: Arc<JwtKeys>,
    federation: Arc<Federation>,
    followed: Followed<'a>,
    /// Changes when anything here does.
    version: String,
    warnings: Vec<Notice>,
}

impl AutoTls {
    pub fn as_spiffe(&self) -> Option<SpiffeClass<'_>> {
        Some(SpiffeClass {
            tls: self,
            settings: self.spiffe.as_ref()?,
        })
    }

    /// A fault here is only a warning, since the class can serve other volumes.
    pub(super) fn spiffe_warnings(&self, now: Timestamp) -> Result<Vec<Notice>, Notice> {
        match self.as_spiffe().map(|class| class.further_trust(now)) {
            None => Ok(Vec::new()),
            Some(Ok(mut trust)) => {
                let own = self.trust(now).ok();
                trust.warnings.extend(own.and_then(|it| for_sockets(&it).1));
                Ok(trust.warnings)
            }
            Some(Err(cause)) if cause.is(Reason::Starting) => Err(cause),
            Some(Err(cause)) => Ok(vec![cause]),
        }
    }

    pub(super) fn spiffe_version(&self, now: Timestamp) -> String {
        let trust = self.as_spiffe().map(|class| class.further_trust(now));
        trust
            .and_then(Result::ok)
            .map(|it| it.version)
            .unwrap_or_default()
    }
}

impl<'a> SpiffeClass<'a> {
    /// The JWT keys as their watch shows them. There are none if their Secret does not exist.
    pub fn jwt_keys(self) -> Result<Arc<JwtKeys>, Notice> {
        let found = self.tls.caches.jwt_keys.peek(&self.key_secret())?;
        Ok(found.unwrap_or_default())
    }

    /// What others are to trust of its own domain.
    pub fn own_bundle(self, now: Timestamp) -> Result<Bundle, Notice> {
        let (keys, cas) = (
            self.usable_keys(now)?,
            self.tls.trust(now)?.without_fetched().for_go().trusted,
        );
        Ok(bundle(cas, &keys, now))
    }

    /// Its JWT keys alone, which a fault of the CA must not take from verifiers.
    pub fn jwt_bundle(self, now: Timestamp) -> Result<Bundle, Notice> {
        Ok(bundle(Vec::new(), &*self.usable_keys(now)?, now))
    }

    pub(super) async fn trust_for_sockets(self) -> Result<follow::Trust, Notice> {
        self.warm_up().await;
        let now = clock::now();
        let (trust, further) = (self.tls.trust(now)?, self.further_trust(now)?);
        let mut revision = trust.revision(now);
        self.add_to(&mut revision, &further);
        let (cas, withheld) = for_sockets(&trust);
        let bundles = self.bundles(cas, &further, now);
        let mut whole = self
            .tls
            .for_nodes(&trust, revision, Anchors::Spiffe(bundles));
        whole
            .warnings
            .extend(further.warnings.into_iter().chain(withheld));
        Ok(whole)
    }

    /// Makes the revision of the class's CAs into that of all that its sockets trust.
    fn add_to(self, revision: &mut TrustRevision, further: &FurtherTrust<'_>) {
        revision.digest = digest([&revision.digest, &further.version]);
        revision.versions.extend(further.followed.versions.clone());
        revision.absent.extend(further.followed.absent.clone());
        let versions = &mut revision.versions;
        versions.insert(self.key_secret().to_string(), further.keys.version);
        let versions = match further.federation.is_absent {
            true => &mut revision.absent,
            false => versions,
        };
        let source = self.settings.federation.iter();
        versions.extend(source.map(|it| (it.to_string(), further.federation.version)));
    }

    fn key_secret(self) -> ObjectRef {
        ObjectRef::Secret(self.settings.key_secret.clone())
    }

    /// Gives watches that have only just started a moment to get their first answer.
    async fn warm_up(self) {
        let caches = &self.tls.caches;
        caches.jwt_keys.warm_up(&self.key_secret()).await;
        if let Some(source) = &self.settings.federation {
            caches.federations.warm_up(source).await;
        }
    }

    fn usable_keys(self, now: Timestamp) -> Result<Arc<JwtKeys>, Notice> {
        let keys = Some(self.jwt_keys()?).filter(|keys| keys.signer(now).is_some());
        keys.ok_or_else(|| self.waiting_for_key())
    }

    fn waiting_for_key(self) -> Notice {
        let (name, secret) = (&self.tls.name, self.key_secret());
        let message = format_args!(
            "waiting for the JWT key of SecretClass {name}: the issuer that holds the Lease writes it to {secret}"
        );
        Notice::new(Reason::WaitingForJwtKey, message)
    }

    fn further_trust(self, now: Timestamp) -> Result<FurtherTrust<'a>, Notice> {
        // All are looked at before any can fail, so that their watches start together.
        let (keys, federation, followed) = (
            self.usable_keys(now),
            self.federation(),
            self.tls.followed(true),
        );
        let (keys, (federation, mut warnings), mut followed) = (keys?, federation?, followed?);
        let mut length = federation.length;
        followed.all.retain(|(endpoint, fetched)| {
            let fits = length + fetched.text.len() <= MOST_BYTES;
            if fits {
                length += fetched.text.len();
            } else {
                let most = MOST_BYTES >> 10;
                let cause = format_args!(
                    "{endpoint} is left out: with it the federated bundles are over {most} KiB"
                );
                warnings.push(Notice::new(Reason::BundleSkipped, cause));
            }
            fits
        });
        let key_ids = keys.published(now).map(|key| key.id());
        let of_followed = followed
            .all
            .iter()
            .flat_map(|(it, fetched)| [&it.secret.name, &fetched.digest]);
        let parts = key_ids.chain([federation.digest.as_str()]);
        Ok(FurtherTrust {
            version: digest(parts.chain(of_followed.map(String::as_str))),
            keys,
            federation,
            followed,
            warnings,
        })
    }

    /// What is wrong with another domain's bundle must not stop our own identities, so it is left
    /// out with a warning.
    fn federation(self) -> Result<(Arc<Federation>, Vec<Notice>), Notice> {
        let Some(source) = &self.settings.federation else {
            return Ok(Default::default());
        };
        let warning = |fault: &str| {
            let name = &self.tls.name;
            let message =
                format_args!("in the federated bundles of SecretClass {name}, {source} {fault}");
            Notice::new(Reason::BundleSkipped, message)
        };
        let Some(found) = self.tls.caches.federations.peek(source)? else {
            let absent = Federation {
                version: self.tls.caches.federations.version(source),
                is_absent: true,
                ..Federation::default()
            };
            return Ok((Arc::new(absent), vec![warning("does not exist: create it")]));
        };
        let has_own = found.bundles.contains_key(&self.settings.domain);
        let own = has_own
            .then_some("has a key for the class's own trust domain, which is left out: remove it");
        let faults = own
            .into_iter()
            .chain(found.faults.iter().map(String::as_str));
        let faults = first_few(faults.map(str::to_owned));
        let warnings = faults.iter().map(|it| warning(it)).collect();
        Ok((found, warnings))
    }

    /// All that a workload is to trust, where `cas` are the class's own.
    fn bundles(self, cas: Vec<Certificate>, further: &FurtherTrust<'_>, now: Timestamp) -> Bundles {
        let mut bundles = further.federation.bundles.clone();
        for (endpoint, fetched) in &further.followed.all {
            let bundle = fetched.bundle().map(|it| Bundle {
                x509_authorities: self.tls.without_withdrawn(&it.x509_authorities, now),
                jwt_authorities: it.jwt_authorities.clone(),
            });
            bundles.extend(endpoint.domain.clone().zip(bundle));
        }
        bundles.insert(
            self.settings.domain.clone(),
            bundle(cas, &further.keys, now),
        );
        bundles
    }
}

/// The class's CAs that its sockets get, and a warning that names the further roots that they do not.
fn for_sockets(trust: &Trust) -> (Vec<Certificate>, Option<Notice>) {
    let roots = trust.for_go();
    let warning = left_out(&roots.left_out).map(|what| {
        let message = format_args!("for sockets, the class's additionalTrustRoots {what}");
        Notice::new(Reason::TrustRootSkipped, message)
    });
    (roots.trusted, warning)
}

fn bundle(cas: Vec<Certificate>, keys: &JwtKeys, now: Timestamp) -> Bundle {
    Bundle {
        x509_authorities: cas,
        jwt_authorities: keys.published(now).cloned().collect(),
    }
}
