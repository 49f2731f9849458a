//! Watches and writes cert-manager's objects, for all certManager classes.

use std::{collections::HashMap, sync::OnceLock, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::cert_manager::{Certificate, CertificateRequest};
use keyrail_fair::weight::of_json;
use keyrail_kube::{CallError, Key, Mirror, Quota, call};
use keyrail_runtime::CancellationToken;
use keyrail_volume::{Notice, Reason};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    objects::{FIELD_MANAGER, MANAGED, is_secret_of},
    request::Request,
};
use crate::{
    access::{SecretAccess, Secrets},
    watches::ObjectData,
};

pub struct Certificates {
    client: Client,
    access: SecretAccess,
    /// Started by the first certManager class, so that other clusters are not polled for a missing
    /// CRD.
    watched: OnceLock<Watched>,
    started: CancellationToken,
    /// Recent writes and their outcomes, by what was asked and what was there.
    asked: Mutex<HashMap<String, Asked>>,
}

type Asked = (Instant, Result<(), Notice>);

/// A waiting mount asks every second, and the same write would change nothing.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(15);

/// Room for about 4,000 volumes.
const MIB_PER_NAMESPACE: usize = 32;

/// Only the objects with our label, which cert-manager passes on from a Certificate.
pub struct Watched {
    pub certificates: Mirror<Certificate>,
    pub secrets: Secrets<ObjectData>,
    pub(super) requests: Mirror<CertificateRequest>,
}

impl Certificates {
    pub fn new(client: &Client, access: &SecretAccess) -> Self {
        Self {
            client: client.clone(),
            access: access.clone(),
            watched: OnceLock::new(),
            started: CancellationToken::new(),
            asked: Mutex::default(),
        }
    }

    /// Waits until there has been a certManager class.
    pub async fn watched(&self) -> &Watched {
        self.started.cancelled().await;
        self.start()
    }

    fn start(&self) -> &Watched {
        let watched = self.watched.get_or_init(|| {
            let (client, ours) = (
                || self.client.clone(),
                || watcher::Config::default().labels(MANAGED),
            );
            Watched {
                certificates: Mirror::with_quota(
                    "Certificates",
                    Api::all(client()),
                    ours(),
                    quota(|it: &Certificate| of_json(&(&it.metadata, &it.status))),
                    |it| Some(Certificate::slim(it)),
                ),
                secrets: self.access.watch(
                    "cert-manager's Secrets",
                    &self.client,
                    &ours(),
                    quota(ObjectData::weight),
                    |it: Secret| Some(it.into()),
                ),
                requests: Mirror::with_quota(
                    "CertificateRequests",
                    Api::all(client()),
                    ours(),
                    quota(|it: &CertificateRequest| of_json(&(&it.metadata, &it.status))),
                    |it| Some(CertificateRequest::slim(it)),
                ),
            }
        });
        self.started.cancel();
        watched
    }

    /// The watches, if they are ready for `namespace`, or without one for the class as a whole.
    pub(super) fn loaded(&self, namespace: Option<&str>) -> Result<&Watched, Notice> {
        let watched = self.start();
        if watched.certificates.kind_is_missing() {
            let cause = "cert-manager is not installed (the API server has no cert-manager.io/v1 Certificates): install it";
            return Err(Notice::new(Reason::CertManagerMissing, cause));
        }
        let secrets = match namespace {
            Some(namespace) => Some(watched.secrets.of(namespace)?),
            None => watched
                .secrets
                .mirrors()
                .find(|_| !self.access.is_confined()),
        };
        for check in secrets
            .map(Mirror::loaded)
            .into_iter()
            .chain([watched.certificates.loaded()])
        {
            if let Some(cause) = check.cause() {
                let reason = if check.is_starting() {
                    Reason::Starting
                } else {
                    Reason::KeyrailUnavailable
                };
                return Err(Notice::new(
                    reason,
                    format_args!("the issuer has not listed Certificates yet ({cause})"),
                ));
            }
        }
        Ok(watched)
    }

    /// Writes the Certificate, unless the same write was made a moment ago.
    pub(super) async fn ask_once(
        &self,
        request: &Request<'_>,
        stored: Option<&Certificate>,
    ) -> Result<(), Notice> {
        let id = format!(
            "{} {} {:?}",
            request.key,
            request.digest(),
            stored.map(|it| (&it.metadata.uid, it.metadata.generation))
        );
        if let Some((_, outcome)) = self
            .asked
            .lock()
            .get(&id)
            .filter(|(at, _)| at.elapsed() < ASK_AGAIN_AFTER)
        {
            return outcome.clone();
        }
        let outcome = self.ask(request).await;
        let mut asked = self.asked.lock();
        asked.retain(|_, (at, _)| at.elapsed() < ASK_AGAIN_AFTER);
        asked.insert(id, (Instant::now(), outcome.clone()));
        outcome
    }

    /// Writes the Certificate, unless that would take over something of someone else's.
    async fn ask(&self, request: &Request<'_>) -> Result<(), Notice> {
        let key @ Key { namespace, name } = &request.key;
        let failed = |error: CallError| {
            Notice::new(
                Reason::CertificateFailed,
                format_args!("cannot write Certificate {key}: {error}"),
            )
        };
        let taken = |kind: &str| {
            let fix = "delete it, or rename the Pod or the volume";
            Notice::new(
                Reason::NameTaken,
                format_args!("{kind} {key} exists and is not this volume's: {fix}"),
            )
        };
        let certificates = Api::<Certificate>::namespaced(self.client.clone(), namespace);
        let secrets = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let found = tokio::try_join!(
            call(certificates.get_opt(name)),
            call(secrets.get_metadata_opt(name))
        );
        let (certificate, secret) = found.map_err(failed)?;
        if certificate.is_some_and(|it| !request.holder.may_take(&it.metadata)) {
            return Err(taken("Certificate"));
        }
        // cert-manager would write over it.
        if secret.is_some_and(|it| !is_secret_of(&it.metadata, name)) {
            return Err(taken("Secret"));
        }
        let (forced, manifest) = (
            PatchParams::apply(FIELD_MANAGER).force(),
            Patch::Apply(request.manifest()),
        );
        call(certificates.patch(name, &forced, &manifest))
            .await
            .map(drop)
            .map_err(failed)
    }
}

fn quota<V>(weigh: fn(&V) -> usize) -> Quota<V> {
    Quota {
        mib_per_namespace: MIB_PER_NAMESPACE,
        weigh,
    }
}
