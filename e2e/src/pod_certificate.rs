//! Classes that sign Pod certificates, Pods that have them, and requests in a kubelet's place.

use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{
    PodSpec, Sandbox,
    kinds::{CLASS, NODE, SERVICE_ACCOUNT},
    name, text, uid,
};

/// Creates a class with a generated P-256 CA that signs them, with `more` merged into its `spec`.
pub async fn signing_class(sandbox: &Sandbox, more: Value) -> String {
    let class = sandbox.quick_class(json!({})).await;
    for spec in [json!({"podCertificates": {"enabled": true}}), more] {
        sandbox
            .cluster
            .all(CLASS)
            .patch(&class, json!({"spec": spec}))
            .await;
    }
    class
}

/// Waits until the class's condition `SignsPodCertificates` has this reason.
pub async fn until_signer(sandbox: &Sandbox, class: &str, reason: &str) {
    let has_reason = |it: &Value| it["status"]["conditions"][1]["reason"] == reason;
    let classes = sandbox.cluster.all(CLASS);
    classes
        .until(class, &format!("to be {reason}"), has_reason)
        .await;
}

/// A source of a projected volume, which writes `<stem>.crt` and `<stem>.key`.
pub fn source(class: &str, stem: &str, key_type: &str, seconds: u32) -> Value {
    json!({"podCertificate": {
        "signerName": format!("keyrail.dev/{class}"),
        "keyType": key_type,
        "maxExpirationSeconds": seconds,
        "certificateChainPath": format!("{stem}.crt"),
        "keyPath": format!("{stem}.key"),
    }})
}

/// The source that writes the class's `ca.crt`.
pub fn trust(class: &str) -> Value {
    json!({"clusterTrustBundle": {"name": format!("keyrail.dev:{class}:bundle"), "path": "ca.crt"}})
}

impl PodSpec {
    /// Adds the projected volume `tls`.
    pub fn projecting(self, sources: impl IntoIterator<Item = Value>) -> Self {
        self.volume(
            "tls",
            "projected",
            json!({"sources": Vec::from_iter(sources)}),
        )
    }

    pub fn annotated(mut self, annotations: Value) -> Self {
        self.manifest["metadata"]["annotations"] = annotations;
        self
    }
}

/// What the kubelet of a scheduled `pod` would send for a day's certificate, with a new key.
pub async fn request(sandbox: &Sandbox, pod: &Value, class: &str) -> Value {
    let (node, account) = (
        text(&pod["spec"]["nodeName"]),
        text(&pod["spec"]["serviceAccountName"]),
    );
    let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).unwrap();
    let proof = key.sign(&SystemRandom::new(), uid(pod).as_bytes()).unwrap();
    json!({"spec": {
        "signerName": format!("keyrail.dev/{class}"),
        "podName": name(pod),
        "podUID": uid(pod),
        "serviceAccountName": account,
        "serviceAccountUID": uid(&sandbox.objects(SERVICE_ACCOUNT).get(account).await),
        "nodeName": node,
        "nodeUID": uid(&sandbox.cluster.all(NODE).get(node).await),
        "maxExpirationSeconds": 86400,
        "pkixPublicKey": BASE64_STANDARD.encode(key.public_key().as_der().unwrap().as_ref()),
        "proofOfPossession": BASE64_STANDARD.encode(proof),
    }})
}

/// `Issued`, `Denied`, or nothing while the request is open.
pub fn answer(request: &Value) -> &str {
    text(&request["status"]["conditions"][0]["type"])
}
