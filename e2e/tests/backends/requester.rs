//! A stand-in for cert-manager as the client of another issuer: it makes and approves one namespace's
//! requests, writes their Secrets, and renews when that does.

use std::{collections::HashMap, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    Objects, Sandbox,
    cert_manager::{key_and_request, request},
    condition,
    kinds::{CERTIFICATE, CERTIFICATE_REQUEST, SECRET},
    name, text, uid,
};
use keyrail_pki::Certificate;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::signer;

pub async fn start(sandbox: &Sandbox) -> AbortOnDropHandle<()> {
    signer::install(&sandbox.cluster).await;
    let mut requester = Requester {
        certificates: sandbox.objects(CERTIFICATE),
        requests: sandbox.objects(CERTIFICATE_REQUEST),
        secrets: sandbox.objects(SECRET),
        keys: HashMap::new(),
    };
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut ticks = tokio::time::interval(Duration::from_millis(500));
        loop {
            ticks.tick().await;
            for certificate in requester
                .certificates
                .list()
                .await
                .iter()
                .filter(|it| is_due(it))
            {
                requester.advance(certificate).await;
            }
        }
    }))
}

fn is_due(certificate: &Value) -> bool {
    let renewal = text(&certificate["status"]["renewalTime"]).parse().ok();
    match text(&condition(certificate, "Issuing")["status"]) {
        "" => renewal.is_none_or(|time: Timestamp| time <= Timestamp::now()),
        status => status == "True",
    }
}

struct Requester {
    certificates: Objects,
    requests: Objects,
    secrets: Objects,
    /// By request.
    keys: HashMap<String, String>,
}

impl Requester {
    async fn advance(&mut self, certificate: &Value) {
        let revision = certificate["status"]["revision"].as_u64().unwrap_or(0) + 1;
        let (own, next) = (
            name(certificate),
            format!("{}-{revision}", name(certificate)),
        );
        if !self.keys.contains_key(&next) {
            return self.ask(certificate, &next, revision).await;
        }
        let answered = self.requests.get(&next).await;
        let ready = condition(&answered, "Ready");
        let status = match text(&ready["reason"]) {
            "Issued" => self.store(certificate, &answered, revision).await,
            "Failed" => {
                json!({"conditions": [{"type": "Issuing", "status": "False", "reason": "Failed", "message": ready["message"]}]})
            }
            _ => return,
        };
        self.certificates.patch_status(own, status).await;
        self.requests
            .delete(&format!("{own}-{}", revision - 1))
            .await;
    }

    async fn ask(&mut self, certificate: &Value, next: &str, revision: u64) {
        let (own, spec) = (name(certificate), &certificate["spec"]);
        let (key, pem) = key_and_request(&Vec::from_iter(
            spec["dnsNames"].as_array().unwrap().iter().map(text),
        ));
        let mut request = request(spec["issuerRef"].clone(), &pem);
        request["spec"]["duration"] = format!("{}0m0s", text(&spec["duration"])).into();
        request["metadata"] = json!({
            "annotations": {"cert-manager.io/certificate-name": own, "cert-manager.io/certificate-revision": revision.to_string()},
            "ownerReferences": [{"apiVersion": CERTIFICATE.0, "kind": CERTIFICATE.1, "name": own, "uid": uid(certificate)}],
        });
        self.requests.create(next, request).await;
        let approved = json!({"type": "Approved", "status": "True", "reason": "cert-manager.io"});
        self.requests
            .patch_status(next, json!({"conditions": [approved]}))
            .await;
        self.keys.insert(next.to_owned(), key);
    }

    /// Writes the Secret, and returns the Certificate's status.
    async fn store(&self, certificate: &Value, request: &Value, revision: u64) -> Value {
        let (spec, answer) = (&certificate["spec"], &request["status"]);
        let key = BASE64_STANDARD.encode(&self.keys[name(request)]);
        let secret = json!({"data": {"tls.crt": answer["certificate"], "ca.crt": answer["ca"], "tls.key": key}});
        let secret_name = text(&spec["secretName"]);
        if self
            .secrets
            .try_create(secret_name, secret.clone())
            .await
            .is_err()
        {
            self.secrets.patch(secret_name, secret).await;
        }
        let leaf = Certificate::from_pem(
            &BASE64_STANDARD
                .decode(text(&answer["certificate"]))
                .unwrap(),
        )
        .unwrap();
        let whole = leaf.not_after().duration_since(leaf.not_before());
        let asked: SignedDuration = text(&spec["renewBefore"]).parse().unwrap();
        let before = if asked < whole { asked } else { whole / 3 };
        json!({
            "conditions": [{"type": "Ready", "status": "True", "reason": "Ready"}],
            "revision": revision, "notAfter": leaf.not_after(), "renewalTime": leaf.not_after() - before,
        })
    }
}
