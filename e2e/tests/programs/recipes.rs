//! The manual's recipes, with Debian's PostgreSQL, nginx and haproxy.

use std::{collections::HashSet, time::Duration};

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use keyrail_e2e::{
    PodSpec, Sandbox, Volume, eventually, eventually_within,
    kinds::{CONFIG_MAP, Kind, POD, SECRET, SERVICE, SERVICE_ACCOUNT},
    manual, name, text, until,
};
use serde_json::{Value, json};

const WEBHOOKS: Kind = Kind(
    "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
);

/// The README's class, with `ca` laid over its CA.
async fn class(sandbox: &Sandbox, ca: Value) -> String {
    let mut examples = manual::examples("README.md").into_iter();
    let mut spec = examples.find(|it| it["kind"] == "SecretClass").unwrap()["spec"].take();
    // So that a neighbour gets as far as the server's own rules.
    spec["policy"]["namespaces"] = json!(["test-*"]);
    let own = &mut spec["backend"]["autoTls"]["ca"];
    own["secret"]["namespace"] = sandbox.namespace.clone().into();
    own.as_object_mut()
        .unwrap()
        .extend(ca.as_object().unwrap().clone());
    sandbox.class(spec).await
}

/// Applies the recipes' objects of this name, and returns their Pod when it is ready.
async fn apply(
    sandbox: &Sandbox,
    class: &str,
    recipe: &str,
    edit: impl Fn(String) -> String,
) -> Value {
    let mut pod = Value::Null;
    for object in manual::examples("docs/recipes.md")
        .iter()
        .filter(|it| name(it) == recipe)
    {
        let mut manifest = edit(object.to_string())
            .replace("shop", &sandbox.namespace)
            .replace("\"services\"", &format!("{class:?}"));
        for image in ["postgres", "nginx", "haproxy"] {
            manifest = manifest.replace(
                &format!("\"image\":{image:?}"),
                "\"image\":\"localhost/servers:dev\"",
            );
        }
        let mut object: Value = serde_json::from_str(&manifest).unwrap();
        let kind = [CONFIG_MAP, POD, SERVICE, SERVICE_ACCOUNT]
            .into_iter()
            .find(|it| object["kind"] == it.1)
            .unwrap();
        if object["kind"] == "Pod" {
            object["spec"]["nodeName"] = "node1".into();
            object["spec"]["terminationGracePeriodSeconds"] = 1.into();
            pod = sandbox.objects(kind).create(recipe, object).await;
        } else {
            sandbox.objects(kind).create(recipe, object).await;
        }
    }
    sandbox.until_ready(&pod).await
}

/// Logs each answer, or the error. It trusts what its own volume has at that moment.
fn https_client(class: &str, host: &str) -> PodSpec {
    let call = format!(
        "openssl s_client -quiet -verify_quiet -connect {host}:443 -verify_hostname {host} -verify_return_error -CAfile /tls/ca.crt"
    );
    let script = format!(
        "while sleep 0.5; do printf 'GET / HTTP/1.0\\r\\n\\r\\n' | {call} >/tmp/out 2>&1 || :; grep ^hello /tmp/out || echo failed: $(cat /tmp/out); done"
    );
    PodSpec::new(format!("{host}-client"))
        .running(&script)
        .inline("tls", &[("class", class)])
}

/// Waits until a Pod can reach the Service, which is later than its server is ready.
async fn until_reachable(sandbox: &Sandbox, from: &Value, address: &str) {
    eventually(address, async || {
        sandbox.exec(from, &format!("nc -w 2 {address} </dev/null"))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn three_servers_answer_every_client_through_five_renewals_and_a_ca_rotation() {
    let (sandbox, neighbour) = (Sandbox::new().await, Sandbox::new().await);
    // Certificates last a quarter of this.
    let class = class(
        &sandbox,
        json!({"caCertificateLifetime": "160s", "caCertificateRetirementDuration": "0s"}),
    )
    .await;
    let servers =
        join_all(["db", "web", "proxy"].map(|it| apply(&sandbox, &class, it, |text| text))).await;
    // Each from another Pod, since a Pod's own name hides a Service's.
    for (from, address) in servers.iter().zip(["web 443", "proxy 443", "db 5432"]) {
        until_reachable(&sandbox, from, address).await;
    }
    let app = apply(&sandbox, &class, "app", |text| text).await;
    for host in ["web", "proxy"] {
        sandbox.create(https_client(&class, host)).await;
    }
    let host = format!("host=db.{}", sandbox.namespace);
    apply(&neighbour, &class, "app", |text| {
        text.replace("host=db", &host)
    })
    .await;

    // From the client's volume, since to open a server's would count as its own read.
    let trust = || Volume::of(&app, "tls").trust();
    let first_ca = trust().remove(0);
    let outlive_first_ca = async |server: &Value| {
        let (volume, mut leaves) = (Volume::of(server, "tls"), HashSet::new());
        eventually_within(
            Duration::from_secs(300),
            "five renewals and a new CA",
            async || {
                leaves.insert(volume.leaf().fingerprint());
                ensure!(
                    leaves.len() > 5 && !trust().contains(&first_ca),
                    "{} certificates",
                    leaves.len()
                );
                Ok(())
            },
        )
        .await;
    };
    join_all(servers.iter().map(outlive_first_ca)).await;

    let log = async |sandbox: &Sandbox, pod: &str| sandbox.pods().logs(pod).await.unwrap();
    for (client, answer) in [
        ("app", "app"),
        ("web-client", "hello"),
        ("proxy-client", "hello"),
    ] {
        let so_far = log(&sandbox, client).await.lines().count();
        until("more connections", async || {
            log(&sandbox, client).await.lines().count() > so_far + 2
        })
        .await;
        let log = log(&sandbox, client).await;
        eprintln!("{client}: {} connections", log.lines().count());
        assert_eq!(
            log.lines()
                .filter(|line| *line != answer)
                .collect::<Vec<_>>(),
            [""; 0],
            "{client}"
        );
    }
    let refused = log(&neighbour, "app").await;
    assert!(
        refused.contains("certificate authentication failed")
            && !refused.lines().any(|line| line == "app"),
        "{refused}"
    );
    for server in &servers {
        let now = sandbox.pods().get(name(server)).await;
        assert_eq!(now["status"]["containerStatuses"][0]["restartCount"], 0);
        let events = sandbox.events(server).await;
        assert!(
            !events
                .iter()
                .any(|(reason, _)| reason.starts_with("Reload")),
            "{events:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_api_server_calls_a_webhook_that_serves_our_certificate() {
    let sandbox = Sandbox::new().await;
    let class = class(&sandbox, json!({})).await;
    let review = r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"%[req.body,json_query($.request.uid)]","allowed":false,"status":{"message":"heard-you"}}}"#;
    let as_webhook = |manifest: String| {
        let reply = json!(format!(
            "application/json lf-string '{review}'\n  option http-buffer-request"
        ))
        .to_string();
        manifest.replace(r#"text/plain string \"hello\\n\""#, reply.trim_matches('"'))
    };
    let pod = apply(&sandbox, &class, "proxy", as_webhook).await;
    let volume = Volume::of(&pod, "tls");
    assert_eq!(volume.leaf().issuer(), "CN=Services CA");
    let webhook = json!({
        "name": "test.keyrail.dev",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": sandbox.namespace, "name": "proxy"}, "caBundle": BASE64_STANDARD.encode(volume.read("ca.crt"))},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": sandbox.namespace}},
        "objectSelector": {"matchLabels": {"ask": "webhook"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["CREATE"]}],
    });
    sandbox
        .create_cluster_wide(WEBHOOKS, &sandbox.namespace, json!({"webhooks": [webhook]}))
        .await;
    eventually("the webhook's own refusal", async || {
        let secret = json!({"metadata": {"labels": {"ask": "webhook"}}});
        let answer = sandbox
            .objects(SECRET)
            .try_create(&keyrail_e2e::unique("asked"), secret)
            .await;
        let answer =
            answer.map_or_else(|error| error.to_string(), |it| text(&it["kind"]).to_owned());
        ensure!(
            answer.ends_with("denied the request: heard-you"),
            "{answer}"
        );
        Ok(())
    })
    .await;
}
