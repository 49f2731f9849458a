//! What Keyrail reads of cert-manager's objects, and how it marks its own.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use keyrail_fair::weight;
use keyrail_volume::{
    ObjectName,
    duration::{self, Spelled},
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};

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
const CERTIFICATE_NAME: &str = "cert-manager.io/certificate-name";
const REVISION: &str = "cert-manager.io/certificate-revision";

macro_rules! kind {
    ($name:ident, $plural:literal) => {
        #[derive(Clone, Debug, Deserialize)]
        pub struct $name {
            pub metadata: ObjectMeta,
            #[serde(default)]
            pub status: Status,
        }

        impl $name {
            pub fn slim(self) -> Self {
                Self {
                    metadata: ObjectMeta {
                        managed_fields: None,
                        ..self.metadata
                    },
                    ..self
                }
            }

            /// About how many bytes it takes.
            pub fn weight(&self) -> usize {
                weight::of_json(&self.metadata) + weight::of_json(&self.status)
            }
        }

        impl Resource for $name {
            type DynamicType = ();
            type Scope = NamespaceResourceScope;

            fn kind((): &()) -> std::borrow::Cow<'_, str> {
                stringify!($name).into()
            }

            fn group((): &()) -> std::borrow::Cow<'_, str> {
                "cert-manager.io".into()
            }

            fn version((): &()) -> std::borrow::Cow<'_, str> {
                "v1".into()
            }

            fn plural((): &()) -> std::borrow::Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

kind!(Certificate, "certificates");
kind!(CertificateRequest, "certificaterequests");

/// Times stay text until they are used, so that one odd object cannot break the list of all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    conditions: Vec<Condition>,
    not_after: Option<String>,
    renewal_time: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    r#type: String,
    status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: Option<i64>,
}

impl Status {
    pub fn condition(&self, kind: &str, holds: bool) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|it| it.r#type == kind && it.status == if holds { "True" } else { "False" })
    }

    pub fn is_blank(&self) -> bool {
        self.conditions.is_empty()
    }

    pub fn not_after(&self) -> Option<Timestamp> {
        self.not_after.as_ref()?.parse().ok()
    }

    pub fn renewal_time(&self) -> Option<Timestamp> {
        self.renewal_time.as_ref()?.parse().ok()
    }
}

impl CertificateRequest {
    pub fn is_for(&self, certificate: &str) -> bool {
        annotation(&self.metadata, CERTIFICATE_NAME) == Some(certificate)
    }

    /// Greater for a later request.
    pub fn age_order(&self) -> (Option<u64>, Option<Timestamp>) {
        let revision =
            annotation(&self.metadata, REVISION).and_then(|revision| revision.parse().ok());
        (
            revision,
            self.metadata.creation_timestamp.as_ref().map(|time| time.0),
        )
    }
}

pub fn annotation<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    object.annotations.as_ref()?.get(key).map(String::as_str)
}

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
