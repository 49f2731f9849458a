//! The certManager backend: keeps one Certificate for each volume, and copies its Secret.
//!
//! All state is in those objects, so any issuer resumes a request that another has made.

mod certificates;
pub mod objects;
mod progress;
mod request;
mod validity;

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use keyrail_api::secret_class as api;
use keyrail_kube::Key;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};

use self::{
    progress::{NotYet, Signed},
    request::{Request, Settings},
};
use super::{
    Material,
    fields::BadClass,
    interface::{Backend, Capabilities},
    order::{NotServed, Order, Outcome},
    stored_files::{self, Files},
};
use crate::digest::digest;

pub use self::certificates::Certificates;

pub struct CertManager {
    settings: Settings,
    certificates: Arc<Certificates>,
}

impl CertManager {
    pub fn new(spec: &api::CertManager, certificates: Arc<Certificates>) -> Result<Self, BadClass> {
        Ok(Self {
            settings: Settings::parse(spec)?,
            certificates,
        })
    }
}

#[async_trait]
impl Backend for CertManager {
    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities {
            signs_callers_key: false,
            // Pod IPs come after the mount, so they would cost a second signing for every Pod.
            names_pod_ips: false,
            vouches_for_names: true,
            makes_certificates: true,
            trust: None,
            ca: None,
            search: None,
        }
    }

    async fn issue(&self, order: Order<'_>) -> Result<Outcome, NotServed> {
        let request = Request::new(
            &self.settings,
            &order.pod.id,
            order.volume,
            &order.options,
            order.grant.names(),
        )?
        .with_subject(order.grant.common_name());
        let key = request.key.clone();
        let watched = self
            .certificates
            .loaded(Some(&key.namespace))
            .map_err(NotServed::Waiting)?;
        let secrets = watched
            .secrets
            .of(&key.namespace)
            .map_err(NotServed::Waiting)?;
        if let Some(omission) = watched
            .certificates
            .omission(&key)
            .or(secrets.omission(&key))
        {
            let cause =
                format_args!("Certificate {key} or its Secret is not loaded, because {omission}");
            return Err(NotServed::Waiting(Notice::new(omission.reason(), cause)));
        }
        let certificate = watched.certificates.get(&key);
        let secret = secrets.get(&key);
        let signings = watched
            .requests
            .select_in(&key.namespace, |it| it.certificate() == Some(&key.name));
        let newest = signings
            .iter()
            .map(|(_, signing)| &**signing)
            .max_by_key(|signing| signing.age_order());
        let request = progress::adapt(request, certificate.as_deref(), newest);
        let now = clock::now();
        match progress::judge(
            &request,
            certificate.as_deref(),
            newest,
            secret.as_deref(),
            now,
        ) {
            Ok(signed) => copy(order, &key, &signed, now),
            Err(NotYet::Failing(cause)) => Err(NotServed::Waiting(cause)),
            Err(NotYet::Signing(cause)) => Err(NotServed::InProgress(cause)),
            Err(NotYet::Unasked(cause)) => {
                if !order.pod.is_deleting {
                    order.charge(0)?;
                    self.certificates
                        .ask_once(&request, certificate.as_deref())
                        .await
                        .map_err(NotServed::Waiting)?;
                }
                Err(NotServed::InProgress(cause))
            }
        }
    }

    fn sources(&self, namespace: &ObjectName) -> Result<String, Notice> {
        let namespace = namespace.as_str();
        let watched = self.certificates.loaded(Some(namespace))?;
        let certificates = watched.certificates.select_in(namespace, |_| true);
        let secrets = watched
            .secrets
            .of(namespace)?
            .select_in(namespace, |_| true);
        let all = (certificates.iter().map(|(_, it)| &it.metadata))
            .chain(secrets.iter().map(|(_, it)| &it.metadata));
        Ok(digest(all.flat_map(|it| &it.resource_version)))
    }

    fn health(&self) -> Result<Option<Notice>, Notice> {
        self.certificates.loaded(None).map(|_| None)
    }
}

fn copy(
    mut order: Order<'_>,
    key: &Key,
    signed: &Signed<'_>,
    now: Timestamp,
) -> Result<Outcome, NotServed> {
    // The digest covers only the public parts, because a revision is written to the node's disk.
    let public = ["tls.crt", "ca.crt"]
        .map(|name| signed.secret.data.get(name).map_or(&[][..], Vec::as_slice));
    let revision = order.revision(&digest(public));
    if let Some(answer) = order.check(&revision) {
        return Ok(answer);
    }
    order.charge(signed.secret.weight())?;
    let files = stored_files::files(&signed.secret.data, &order.options.output, &order.password);
    let Files { files, warnings } = files.map_err(|fault| fault.in_secret(key))?;
    order.warnings.extend(warnings);
    if signed.validity.is_overdue(now) {
        let expiry = signed.validity.expires;
        let message = format!(
            "cert-manager has not renewed Certificate {key}, which expires at {expiry:.0}: describe it"
        );
        order
            .warnings
            .push(Notice::new(Reason::CertificateOverdue, message));
    }
    let times = signed.validity.times(order.renewal(), now);
    let material = Material::of_copy(key, signed.secret, &order.options.output);
    order.with_files(files, material, revision, times)
}
