//! The certManager backend: keeps one Certificate for each volume, and copies its Secret.
//!
//! All state is in those objects, so any issuer resumes a request that another has made.

pub mod objects;
mod progress;
mod request;
mod times;

use std::{
    collections::HashMap,
    sync::OnceLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use keyrail_bus::{
    Bus, UNAVAILABLE,
    classes::ClassChanged,
    issue::{Body, Content, Verdict},
};
use keyrail_kube::{CallError, Key, Mirror, call};
use keyrail_runtime::CancellationToken;
use keyrail_volume::Notice;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
    runtime::watcher,
};

pub use self::request::CertManager;
use self::{
    objects::{Certificate, CertificateRequest, FIELD_MANAGER, Holder, MANAGED, is_secret_of},
    progress::NotYet,
    request::Request,
};
use super::stored_files;
use crate::{
    order::Order,
    watches::{Contents, STARTING},
};

pub struct Certificates {
    client: Client,
    /// Started by the first certManager class, so that other clusters are not polled for a missing CRD.
    watched: OnceLock<Watched>,
    started: CancellationToken,
    /// Recent writes and their outcomes, by what was asked and what was there.
    asked: Mutex<HashMap<String, Asked>>,
}

type Asked = (Instant, Result<(), Notice>);

/// A waiting mount asks every second, and the same write would change nothing.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(15);

/// Only the objects with our label, which cert-manager passes on from a Certificate.
pub struct Watched {
    pub certificates: Mirror<Certificate>,
    pub secrets: Mirror<Contents>,
    requests: Mirror<CertificateRequest>,
}

impl Certificates {
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            watched: OnceLock::new(),
            started: CancellationToken::new(),
            asked: Mutex::default(),
        }
    }

    pub async fn deliver(
        &self,
        settings: &CertManager,
        mut order: Order<'_>,
    ) -> Result<Content, Verdict> {
        let request = Request::new(
            settings,
            &order.pod.id,
            &order.question.volume,
            &order.options,
            &order.names,
        );
        let request = request.map_err(|fault| Verdict::Refused(fault.into()))?;
        let (watched, key, now) = (
            self.loaded().map_err(Verdict::Waiting)?,
            &request.key,
            Timestamp::now(),
        );
        let (certificate, secret) = (watched.certificates.get(key), watched.secrets.get(key));
        let signings = watched
            .requests
            .select_in(&key.namespace, |it| it.is_for(&key.name));
        let newest = signings
            .iter()
            .map(|(_, signing)| &**signing)
            .max_by_key(|signing| signing.age_order());
        let signed = match progress::judge(
            &request,
            certificate.as_deref(),
            newest,
            secret.as_deref(),
            now,
        ) {
            Ok(signed) => signed,
            Err(NotYet::Failing(cause)) => return Err(Verdict::Waiting(cause)),
            Err(NotYet::Signing(cause)) => return Err(order.in_progress(cause)),
            Err(NotYet::Unasked(cause)) => {
                if !order.pod.is_deleting {
                    self.ask_once(&request, certificate.as_deref())
                        .await
                        .map_err(Verdict::Waiting)?;
                }
                return Err(order.in_progress(cause));
            }
        };
        // Of the public parts alone, because a revision is written to the node's disk.
        let public = ["tls.crt", "ca.crt"]
            .map(|name| signed.secret.data.get(name).map_or(&[][..], Vec::as_slice));
        let revision = order.revision(&crate::order::digest(public));
        order.answer_check(&revision, |_| None)?;
        let files =
            stored_files::files(&signed.secret.data, &order.options.output, &order.password);
        let files = files.map_err(|fault| {
            Verdict::Waiting(Notice::new(
                "WaitingForSecret",
                format_args!("Secret {key} {fault}"),
            ))
        })?;
        if signed.term.is_overdue(now) {
            let expiry = signed.term.expires;
            let message = format!(
                "cert-manager has not renewed Certificate {key}, which expires at {expiry:.0}: describe it"
            );
            order
                .warnings
                .push(Notice::new("CertificateOverdue", message));
        }
        let times = signed.term.times(order.renewal, now);
        Ok(order.content(Body::Files(files), revision, times))
    }

    pub fn health(&self) -> Result<(), Notice> {
        self.loaded().map(drop)
    }

    /// Waits until there has been a certManager class.
    pub async fn watched(&self) -> &Watched {
        self.started.cancelled().await;
        self.start()
    }

    /// Tells the nodes of each Certificate or Secret that changes, so that renewals reach volumes at once.
    pub async fn announce_changes(&self, bus: &Bus) {
        let Watched {
            certificates,
            secrets,
            ..
        } = self.watched().await;
        let (mut of_certificates, mut of_secrets) = (certificates.changes(), secrets.changes());
        loop {
            let changed = tokio::select! {
                key = of_certificates.next() => key,
                key = of_secrets.next() => key,
            };
            let affected =
                secrets.select(|key, _| changed.as_ref().is_none_or(|changed| changed == key));
            let news = affected.iter().filter_map(|(key, secret)| {
                Some(ClassChanged {
                    class: Holder::of(&secret.metadata)?.class,
                    namespace: key.namespace.parse().ok(),
                })
            });
            for change in std::collections::HashSet::<_>::from_iter(news) {
                bus.report(&change).await;
            }
        }
    }

    fn start(&self) -> &Watched {
        let watched = self.watched.get_or_init(|| {
            let (client, ours) = (
                || self.client.clone(),
                || watcher::Config::default().labels(MANAGED),
            );
            Watched {
                certificates: Mirror::start("Certificates", Api::all(client()), ours(), |it| {
                    Some(Certificate::slim(it))
                }),
                secrets: Mirror::start(
                    "cert-manager's Secrets",
                    Api::all(client()),
                    ours(),
                    |it: Secret| Some(it.into()),
                ),
                requests: Mirror::start("CertificateRequests", Api::all(client()), ours(), Some),
            }
        });
        self.started.cancel();
        watched
    }

    fn loaded(&self) -> Result<&Watched, Notice> {
        let watched = self.start();
        if watched.certificates.kind_is_missing() {
            let cause = "cert-manager is not installed (the API server has no cert-manager.io/v1 Certificates): install it";
            return Err(Notice::new("CertManagerMissing", cause));
        }
        for check in [watched.certificates.loaded(), watched.secrets.loaded()] {
            if let Some(cause) = check.cause() {
                let reason = if check.is_starting() {
                    STARTING
                } else {
                    UNAVAILABLE
                };
                return Err(Notice::new(
                    reason,
                    format_args!("the issuer has not listed Certificates yet ({cause})"),
                ));
            }
        }
        Ok(watched)
    }

    async fn ask_once(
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
                "CertificateFailed",
                format_args!("cannot write Certificate {key}: {error}"),
            )
        };
        let taken = |kind: &str| {
            let fix = "delete it, or rename the Pod or the volume";
            Notice::new(
                "NameTaken",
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
