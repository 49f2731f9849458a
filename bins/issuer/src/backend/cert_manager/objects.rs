//! How Keyrail marks the objects that it has cert-manager keep for volumes.

use std::{collections::BTreeMap, time::Duration};

use keyrail_api::cert_manager::{CERTIFICATE_NAME, annotation};
use keyrail_volume::{
    ObjectName,
    duration::{self, Spelled},
};
use kube::api::ObjectMeta;

/// secret-operator's, so that applying a Certificate also drops the fields that it set and we do
/// not.
pub const FIELD_MANAGER: &str = "secrets.stackable.tech/backend.cert-manager";
/// The label of our Certificates, and of their Secrets and CertificateRequests.
pub const MANAGED: &str = "keyrail.dev/volume-certificate";
/// The digest of what was asked for. The spec itself is no guide, since admission webhooks may
/// change it.
pub const REQUEST: &str = "keyrail.dev/request";
const POD: &str = "keyrail.dev/pod";
const VOLUME: &str = "keyrail.dev/volume";
const CLASS: &str = "keyrail.dev/class";
const RETENTION: &str = "keyrail.dev/unused-retention";

/// Whether cert-manager wrote this Secret for that Certificate.
pub fn is_secret_of(secret: &ObjectMeta, certificate: &str) -> bool {
    annotation(secret, CERTIFICATE_NAME) == Some(certificate)
}

/// The volume that a Certificate and its Secret are for. It names no Pod UID, so a Pod that returns
/// finds them again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    pub pod: ObjectName,
    pub volume: ObjectName,
    pub class: ObjectName,
    /// Kept on the objects, because they may outlast the class.
    pub retention: Duration,
}

impl Holder {
    pub fn of(object: &ObjectMeta) -> Option<Self> {
        let name = |key| annotation(object, key)?.parse().ok();
        let retention = duration::parse(annotation(object, RETENTION)?).ok()?;
        Some(Self {
            pod: name(POD)?,
            volume: name(VOLUME)?,
            class: name(CLASS)?,
            retention,
        })
    }

    pub fn annotations(&self) -> BTreeMap<&'static str, String> {
        let names = [
            (POD, &self.pod),
            (VOLUME, &self.volume),
            (CLASS, &self.class),
        ];
        let names = names.into_iter().map(|(key, name)| (key, name.to_string()));
        names
            .chain([(RETENTION, Spelled(self.retention).to_string())])
            .collect()
    }

    /// Whether an existing Certificate of our name is this volume's, from Keyrail or from
    /// secret-operator.
    pub fn may_take(&self, certificate: &ObjectMeta) -> bool {
        let mut managers = certificate
            .managed_fields
            .iter()
            .flatten()
            .filter_map(|entry| entry.manager.as_deref());
        match Self::of(certificate) {
            Some(other) => (&other.pod, &other.volume) == (&self.pod, &self.volume),
            None => managers.any(|it| {
                it.starts_with(keyrail_volume::DRIVER) && it.ends_with("backend.cert-manager")
            }),
        }
    }
}
