//! What Keyrail reads of cert-manager's objects.

use std::borrow::Cow;

use k8s_openapi::{ByteString, NamespaceResourceScope, jiff::Timestamp};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use crate::secret_class::SecretClass;

/// The annotation of a Secret or CertificateRequest that names its Certificate.
pub const CERTIFICATE_NAME: &str = "cert-manager.io/certificate-name";
const REVISION: &str = "cert-manager.io/certificate-revision";

macro_rules! kind {
    ($(#[$doc:meta])* $name:ident, $plural:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Deserialize)]
        #[expect(missing_docs, reason = "every object has these")]
        pub struct $name {
            pub metadata: ObjectMeta,
            #[serde(default)]
            pub spec: Spec,
            #[serde(default)]
            pub status: Status,
        }

        impl $name {
            /// With only its metadata, conditions and times.
            pub fn slim(mut self) -> Self {
                self.metadata.managed_fields = None;
                self.spec = Spec::default();
                (self.status.certificate, self.status.ca) = (None, None);
                self
            }
        }

        impl Resource for $name {
            type DynamicType = ();
            type Scope = NamespaceResourceScope;

            fn kind((): &()) -> Cow<'_, str> {
                stringify!($name).into()
            }

            fn group((): &()) -> Cow<'_, str> {
                "cert-manager.io".into()
            }

            fn version((): &()) -> Cow<'_, str> {
                "v1".into()
            }

            fn plural((): &()) -> Cow<'_, str> {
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

kind!(
    /// Has cert-manager keep a certificate in a Secret.
    Certificate,
    "certificates"
);
kind!(
    /// Asks an issuer for one signature.
    CertificateRequest,
    "certificaterequests"
);

/// The spec of either kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    /// Who is to sign.
    pub issuer_ref: IssuerRef,
    /// Of a request: its PKCS#10 in PEM.
    pub request: Option<ByteString>,
    /// The lifetime, as Go writes it.
    pub duration: Option<String>,
    /// Key usages, such as `server auth`.
    pub usages: Vec<String>,
    /// Whether the certificate is to sign others.
    #[serde(rename = "isCA")]
    pub is_ca: bool,
    /// Of a request: who created it. cert-manager's webhook sets this.
    pub username: Option<String>,
}

/// An issuer of any kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "they are those of any reference")]
pub struct IssuerRef {
    pub group: String,
    pub kind: String,
    pub name: String,
}

impl IssuerRef {
    /// Whether it has the group of SecretClass. Nobody else would answer, whatever its kind is.
    pub fn is_ours(&self) -> bool {
        self.group == SecretClass::group(&())
    }

    /// The name of the SecretClass that it stands for.
    pub fn class(&self) -> Option<&str> {
        (self.is_ours() && self.kind == SecretClass::kind(&())).then_some(&self.name)
    }
}

/// The status of either kind. Times stay text until they are used, so that one odd object cannot
/// break the list of all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// In the order in which they are stored.
    pub conditions: Vec<Condition>,
    /// Of a Certificate: how many have been issued for it.
    pub revision: Option<u64>,
    /// Of a request: the leaf and its chain, in PEM.
    pub certificate: Option<ByteString>,
    /// Of a request: what becomes `ca.crt`.
    pub ca: Option<ByteString>,
    not_after: Option<String>,
    renewal_time: Option<String>,
}

/// It is written back as it was read, since cert-manager's webhook forbids any change to an approval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "they are those of any condition")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<String>,
}

impl Status {
    /// The condition of this type, if it has that truth.
    pub fn condition(&self, kind: &str, holds: bool) -> Option<&Condition> {
        let status = if holds { "True" } else { "False" };
        self.any_condition(kind).filter(|it| it.status == status)
    }

    /// The condition of this type, true or not.
    pub fn any_condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.kind == kind)
    }

    /// Its conditions, with `new` in place of the one of that type.
    pub fn conditions_with(&self, new: Condition) -> Vec<Condition> {
        let mut all = self.conditions.clone();
        all.retain(|it| it.kind != new.kind);
        all.push(new);
        all
    }

    /// Of a Certificate: when the one in its Secret expires.
    pub fn not_after(&self) -> Option<Timestamp> {
        self.not_after.as_ref()?.parse().ok()
    }

    /// Of a Certificate: when cert-manager will renew it.
    pub fn renewal_time(&self) -> Option<Timestamp> {
        self.renewal_time.as_ref()?.parse().ok()
    }
}

impl CertificateRequest {
    /// The name of the Certificate that it was made for.
    pub fn certificate(&self) -> Option<&str> {
        annotation(&self.metadata, CERTIFICATE_NAME)
    }

    /// The revision that its Certificate has once this is issued.
    pub fn revision(&self) -> Option<u64> {
        annotation(&self.metadata, REVISION)?.parse().ok()
    }

    /// Greater for a later request of the same Certificate.
    pub fn age_order(&self) -> (Option<u64>, Option<Timestamp>) {
        let created = self.metadata.creation_timestamp.as_ref();
        (self.revision(), created.map(|time| time.0))
    }

    /// The condition by which it will never be signed.
    pub fn refusal(&self) -> Option<&Condition> {
        let status = &self.status;
        let unready = status.condition("Ready", false);
        (status.condition("Denied", true))
            .or(status.condition("InvalidRequest", true))
            .or(unready.filter(|it| ["Failed", "Denied"].contains(&it.reason.as_str())))
    }
}

/// The value of one annotation.
pub fn annotation<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    object.annotations.as_ref()?.get(key).map(String::as_str)
}
