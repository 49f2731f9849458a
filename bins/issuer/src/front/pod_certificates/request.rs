//! A PodCertificateRequest of any version, and the statuses that answer it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use keyrail_api::pod_certificate::{class_of, longest};
use keyrail_fair::weight;
use keyrail_issuance::pod_certificate::Annotations;
use keyrail_pki::{PublicKey, UnsupportedKey};
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use kube::core::Object;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use crate::backend::auto_tls::Signed;

/// Well under the API server's limit for a condition.
const LONGEST_MESSAGE: usize = 2048;

pub type RequestObject = Object<Spec, Status>;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    signer_name: String,
    pod_name: String,
    #[serde(rename = "podUID")]
    pod_uid: String,
    service_account_name: String,
    node_name: String,
    max_expiration_seconds: Option<u32>,
    /// From kubelets up to 1.35.
    pkix_public_key: Option<ByteString>,
    /// From later ones.
    #[serde(rename = "stubPKCS10Request")]
    stub_request: Option<ByteString>,
    /// From 1.35.
    #[serde(default)]
    unverified_user_annotations: Annotations,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Status {
    #[serde(default)]
    conditions: Vec<IgnoredAny>,
}

/// What a kubelet claims. The API server has checked only that it has the private key, and with
/// NodeRestriction that the Pod is its own.
#[derive(Clone, Debug)]
pub struct Request {
    pub name: String,
    resource_version: String,
    pub class: ObjectName,
    pub pod: PodId,
    pub service_account: String,
    pub node: ObjectName,
    pub longest: Duration,
    /// `None` if it is in a field that this version of the API lacks.
    pub public_key: Option<Result<PublicKey, UnsupportedKey>>,
    pub annotations: Annotations,
}

impl Request {
    /// `None` if it has been answered, or is for another signer.
    pub fn if_open(object: RequestObject) -> Option<Self> {
        let (metadata, spec) = (object.metadata, object.spec);
        if object.status.is_some_and(|it| !it.conditions.is_empty()) {
            return None;
        }
        let given = |field: Option<ByteString>| field.map(|it| it.0).filter(|it| !it.is_empty());
        Some(Self {
            class: class_of(&spec.signer_name)?,
            name: metadata.name?,
            resource_version: metadata.resource_version?,
            pod: PodId {
                namespace: metadata.namespace?.try_into().ok()?,
                name: spec.pod_name.try_into().ok()?,
                uid: spec.pod_uid.try_into().ok()?,
            },
            service_account: spec.service_account_name,
            node: spec.node_name.try_into().ok()?,
            longest: longest(spec.max_expiration_seconds),
            public_key: match given(spec.stub_request) {
                Some(der) => Some(PublicKey::from_signing_request(&der)),
                None => given(spec.pkix_public_key).map(|der| PublicKey::from_der(&der)),
            },
            annotations: spec.unverified_user_annotations,
        })
    }

    /// About how many bytes it takes, with a key and names of the usual size.
    pub fn weight(&self) -> usize {
        1024 + weight::of_map(&self.annotations)
    }

    /// The merge patch that gives it its certificate.
    pub fn issued(
        &self,
        Signed {
            chain, validity, ..
        }: &Signed,
        now: Timestamp,
    ) -> Value {
        let signed = Notice::new(
            Reason::Signed,
            format_args!("signed by SecretClass {}", self.class),
        );
        let mut patch = self.patch("Issued", &signed, now);
        let status = &mut patch["status"];
        status["certificateChain"] = keyrail_pki::bundle(chain).into();
        status["notBefore"] = json!(validity.not_before);
        status["beginRefreshAt"] = json!(validity.begin_refresh_at);
        status["notAfter"] = json!(validity.not_after);
        patch
    }

    /// The merge patch that denies it.
    pub fn denied(&self, cause: &Notice, now: Timestamp) -> Value {
        self.patch("Denied", cause, now)
    }

    fn patch(
        &self,
        condition: &str,
        Notice {
            reason, message, ..
        }: &Notice,
        now: Timestamp,
    ) -> Value {
        let condition = json!({
            "type": condition,
            "status": "True",
            "reason": reason,
            "message": message[..message.floor_char_boundary(LONGEST_MESSAGE)],
            "lastTransitionTime": format!("{now:.0}"),
        });
        json!({"metadata": {"resourceVersion": self.resource_version}, "status": {"conditions": [condition]}})
    }
}
