//! The annotation `keyrail.dev/inject-ca-from-class`.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_e2e::{
    PodSpec, Sandbox, eventually, eventually_within,
    kinds::{API_SERVICE, CONFIG_MAP, CRD, EVENT, MUTATING_WEBHOOKS, SERVICE, VALIDATING_WEBHOOKS},
    text, uid, unique,
};
use keyrail_pki::Certificate;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::{as_distributor, certificates};

const INJECT: &str = "keyrail.dev/inject-ca-from-class";
const IN_WEBHOOK: &str = "/webhooks/0/clientConfig/caBundle";

fn service(sandbox: &Sandbox) -> Value {
    json!({"namespace": sandbox.namespace, "name": "webhook", "port": 8443})
}

/// It is called for the sandbox's ConfigMaps that have the label `call`.
fn webhook(sandbox: &Sandbox, name: &str) -> Value {
    json!({
        "name": format!("{name}.test.keyrail.dev"),
        "clientConfig": {"service": service(sandbox)},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": sandbox.namespace}},
        "objectSelector": {"matchLabels": {"call": "true"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    })
}

fn bundle(object: &Value, path: &str) -> Vec<Certificate> {
    let pem = BASE64_STANDARD.decode(object.pointer(path).map_or("", text));
    certificates(&String::from_utf8(pem.unwrap()).unwrap())
}

/// The key identifier of the CA that signed the webhook's certificate.
async fn call(sandbox: &Sandbox) -> anyhow::Result<String> {
    let called = json!({"metadata": {"labels": {"call": "true"}}});
    let answer = sandbox
        .objects(CONFIG_MAP)
        .try_create(&unique("call"), called)
        .await;
    let said = answer.err().context("it was not called")?.to_string();
    let (_, signer) = said
        .split_once("denied the request: signed by ")
        .context(said.clone())?;
    Ok(signer.to_owned())
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_webhook_answers_every_call_through_a_rotation() {
    let sandbox = Sandbox::new().await;
    let (class, name) = (sandbox.quick_class(json!({})).await, &sandbox.namespace);
    let options = [
        ("class", &*class),
        ("scope", "service=webhook"),
        ("keyrail.dev/short-names", "true"),
    ];
    let mut pod = PodSpec::new("webhook").inline("tls", &options);
    pod.manifest["metadata"]["labels"] = json!({"app": "webhook"});
    let container = &mut pod.manifest["spec"]["containers"][0];
    (container["image"], container["command"]) = ("localhost/test-webhook:dev".into(), Value::Null);
    sandbox.create(pod).await;
    let spec = json!({"selector": {"app": "webhook"}, "ports": [{"port": 8443}]});
    sandbox
        .objects(SERVICE)
        .create("webhook", json!({"spec": spec}))
        .await;
    let configuration =
        json!({"metadata": {"annotations": {INJECT: class}}, "webhooks": [webhook(&sandbox, "a")]});
    sandbox
        .create_cluster_wide(VALIDATING_WEBHOOKS, name, configuration)
        .await;
    let old = eventually("the first answer", async || call(&sandbox).await).await;

    sandbox.begin_rotation(&class, "80s").await;
    let (configurations, signers) = (
        sandbox.cluster.all(VALIDATING_WEBHOOKS),
        RefCell::new(Vec::new()),
    );
    eventually_within(Duration::from_secs(240), "the old CA to go", async || {
        let trusted = bundle(&configurations.get(name).await, IN_WEBHOOK);
        let signer = call(&sandbox).await.unwrap();
        signers.borrow_mut().push(signer);
        ensure!(
            trusted
                .iter()
                .all(|it| it.authority_key_id().as_ref() != Some(&old))
        );
        Ok(())
    })
    .await;
    let mut signers = signers.into_inner();
    println!("{} calls were answered", signers.len());
    signers.dedup();
    assert!(signers.len() == 2 && signers[0] == old, "{signers:?}");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_kind_gets_its_bundle_and_no_other_field_can_be_changed() {
    let sandbox = Sandbox::new().await;
    let (class, distributor) = (
        sandbox.quick_class(json!({})).await,
        as_distributor(&sandbox).await,
    );
    let (group, service) = (
        format!("{}.example.org", sandbox.namespace),
        service(&sandbox),
    );
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let conversion =
        json!({"conversionReviewVersions": ["v1"], "clientConfig": {"service": service}});
    let crd = json!({"spec": {
        "group": group, "scope": "Cluster", "names": {"kind": "Thing", "plural": "things"}, "versions": [version],
        "conversion": {"strategy": "Webhook", "webhook": conversion},
    }});
    let webhooks = json!({"webhooks": [webhook(&sandbox, "a"), webhook(&sandbox, "b")]});
    let in_webhooks = [
        "/webhooks/1/clientConfig/caBundle",
        "/webhooks/1/timeoutSeconds",
        "/webhooks/0/clientConfig/service/port",
    ];
    let in_crd = [
        "/spec/conversion/webhook/clientConfig/caBundle",
        "/spec/versions/0/schema/openAPIV3Schema/description",
        "/spec/conversion/webhook/clientConfig/service/port",
    ];
    let api_service = json!({"spec": {"group": format!("api.{group}"), "version": "v1", "service": service, "groupPriorityMinimum": 1, "versionPriority": 1}});
    for (kind, name, mut object, [path, others @ ..]) in [
        (
            MUTATING_WEBHOOKS,
            group.clone(),
            webhooks.clone(),
            in_webhooks,
        ),
        (VALIDATING_WEBHOOKS, group.clone(), webhooks, in_webhooks),
        (CRD, format!("things.{group}"), crd, in_crd),
        // Last and briefly: while an APIService does not answer, no namespace can be deleted.
        (
            API_SERVICE,
            format!("v1.api.{group}"),
            api_service,
            [
                "/spec/caBundle",
                "/spec/versionPriority",
                "/spec/service/port",
            ],
        ),
    ] {
        let (as_admin, as_it) = (sandbox.cluster.all(kind), distributor.all(kind));
        let refused = async |path: &str, value: Value, words: &str| {
            let patch = json!([{"op": "add", "path": path, "value": value}]);
            let refusal = as_it
                .try_json_patch(&name, patch)
                .await
                .unwrap_err()
                .to_string();
            assert!(refusal.contains(words), "{path}: {refusal}");
        };
        object["metadata"] = json!({"annotations": {"a": "b"}});
        sandbox.create_cluster_wide(kind, &name, object).await;
        refused(
            "/metadata/annotations",
            json!({INJECT: class}),
            "that have the annotation",
        )
        .await;

        let annotated = json!({"metadata": {"annotations": {INJECT: format!(" {class}\n")}}});
        as_admin.patch(&name, annotated).await;
        let is_injected = |it: &Value| bundle(it, path).len() == 1;
        as_admin.until(&name, "to have the CA", is_injected).await;
        for other in others.into_iter().chain(["/metadata/annotations/a"]) {
            let is_text = other.ends_with("/a") || other.ends_with("description");
            refused(
                other,
                if is_text { json!("c") } else { json!(7) },
                "may only change a caBundle",
            )
            .await;
        }
        as_admin
            .try_json_patch(&name, json!([{"op": "remove", "path": path}]))
            .await
            .unwrap();
        as_admin
            .until(&name, "to have the CA again", is_injected)
            .await;
        if kind.1 == CRD.1 {
            // The manual's way to drop the webhook.
            let manual = include_str!("../../../docs/trust.md");
            let patch = manual.split("--type=merge -p '").nth(1).unwrap();
            let patch = serde_json::from_str(patch.split('\'').next().unwrap()).unwrap();
            as_admin.patch(&name, patch).await;
            assert!(as_admin.get(&name).await.pointer(path).is_none());
        }
        as_admin.delete(&name).await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_object_whose_class_is_missing_is_told_so() {
    let sandbox = Sandbox::new().await;
    let configuration = json!({"metadata": {"annotations": {INJECT: unique("absent")}}});
    let created = sandbox
        .create_cluster_wide(VALIDATING_WEBHOOKS, &sandbox.namespace, configuration)
        .await;
    let about = ListParams::default().fields(&format!("involvedObject.uid={}", uid(&created)));
    let event = eventually("an Event", async || {
        let mut events = sandbox
            .cluster
            .within("default", EVENT)
            .try_list(&about)
            .await?;
        events.pop().context("there is none")
    })
    .await;
    assert_eq!(event["reason"], "WaitingForClass");
    let subject = format!("validatingwebhookconfiguration/{}", sandbox.namespace);
    keyrail_e2e::plugin::until_doctor_finds(&subject, "caBundle is not being kept current").await;
}
