//! What one node's credentials cannot do.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_nats::{ConnectOptions, Event};
use futures::StreamExt;
use keyrail_e2e::{
    Cluster, FakeNode, PodSpec, SYSTEM, bus, eventually,
    kinds::{EVENT, POD, SECRET},
    name, openssl, uid, unique, until,
};
use keyrail_kube::CallError;
use keyrail_messages::{
    follow::{Follow, Followed},
    issue::{AUDIENCE, Issue, Verdict},
    svids::Reply,
};
use keyrail_pki::{KeyType, PrivateKey};
use serde_json::{Value, json};

use crate::Scene;

fn question(token: &str, pod: &Value) -> Issue {
    bus::question(
        token,
        pod,
        &PrivateKey::generate(KeyType::Rsa2048).unwrap().public_key(),
    )
}

/// Asks the issuer as `node`'s csi-node would, and returns `issued` or the reason why not.
async fn outcome(cluster: &Cluster, node: &FakeNode, question: &Issue) -> String {
    let bus = node.bus(cluster).await;
    match eventually("an answer", async || {
        Ok(bus.ask_sealed(question, Duration::from_secs(10)).await?)
    })
    .await
    {
        Verdict::Issued(_) => "issued".to_owned(),
        Verdict::Waiting(notice) | Verdict::Refused(notice) => notice.reason,
        other => format!("{other:?}"),
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_issuer_serves_a_node_only_its_own_pods() {
    let scene = Scene::new().await;
    let (cluster, node) = (&scene.sandbox.cluster, &scene.node);
    let other = FakeNode::without_driver(cluster).await;
    let (pod, _) = scene.inline(&[]).await;
    assert_eq!(
        outcome(cluster, node, &question(&node.issuer_token, &pod)).await,
        "issued"
    );
    assert_eq!(
        outcome(cluster, &other, &question(&other.issuer_token, &pod)).await,
        "Forbidden"
    );
    let pretending = Issue {
        pod_is_deleting: true,
        ..question(&node.issuer_token, &pod)
    };
    assert_eq!(outcome(cluster, node, &pretending).await, "Forbidden");

    let for_issuer = json!({"audiences": [AUDIENCE]});
    let (unbound, foreign) = (
        cluster.token("csi-node", for_issuer.clone()).await,
        cluster.token("provisioner", for_issuer).await,
    );
    for token in [&unbound, &foreign, &node.api_token, "nonsense"] {
        assert_eq!(
            outcome(cluster, node, &question(token, &pod)).await,
            "NodeNotAuthenticated"
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_node_can_follow_only_the_classes_that_its_own_pods_use() {
    let scene = Scene::new().await;
    let (cluster, node) = (&scene.sandbox.cluster, &scene.node);
    let other = FakeNode::without_driver(cluster).await;
    let class = scene.sandbox.quick_class(json!({})).await;
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    mount.publish().await;
    for (node, kind, class, expected) in [
        (node, "files", class.as_str(), "1 of 1, and 1 trust"),
        (node, "files", "tls", "0 of 1, and 0 trust"),
        (&other, "files", &class, "0 of 1, and 0 trust"),
        (node, "socket", &class, "NodeNotAuthenticated"),
    ] {
        let uses = json!([{"class": class, "pod": pod["metadata"], "volume": "tls"}]);
        let question = json!({"token": node.issuer_token, "kind": kind, "uses": uses, "held": {}});
        let question: Follow = serde_json::from_value(question).unwrap();
        let bus = node.bus(cluster).await;
        let asking = async || Ok(bus.ask_sealed(&question, Duration::from_secs(10)).await?);
        let outcome = match eventually("an answer", asking).await {
            Reply::Granted(Followed { sources, trust, .. }) => {
                let known = sources.iter().flatten().count();
                format!("{known} of {}, and {} trust", sources.len(), trust.len())
            }
            Reply::Waiting(cause) | Reply::Refused(cause) => cause.reason,
        };
        assert_eq!(outcome, expected, "{kind} of {class}");
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn names_come_from_the_pod_and_never_from_the_call() {
    let scene = Scene::new().await;
    let (_, mut mount) = scene.claim(&[("scope", "service=own")]).await;
    mount.request.volume_context.insert(
        "secrets.stackable.tech/scope".to_owned(),
        "service=other,node".to_owned(),
    );
    assert_eq!(
        mount.publish().await.names(),
        [scene.sandbox.service_name("own")]
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_node_neither_overhears_another_nor_speaks_for_a_server() {
    let scene = Scene::new().await;
    let cluster = &scene.sandbox.cluster;
    let other = FakeNode::without_driver(cluster).await;
    let (files, complaints) = (
        other.root.path().join("bus"),
        Arc::new(Mutex::new(String::new())),
    );
    let heard = complaints.clone();
    let nats = ConnectOptions::new()
        .add_root_certificates(files.join("ca.crt"))
        .add_client_certificate(files.join("identity.pem"), files.join("identity.pem"))
        .event_callback(move |event| {
            if let Event::ServerError(error) = event {
                *heard.lock().unwrap() += &format!("{error}\n").to_lowercase();
            }
            async {}
        });
    let nats = nats.connect(cluster.bus_url()).await.unwrap();
    let mut answers = nats.subscribe("keyrail.v1.inbox.csi-node.*").await.unwrap();
    let refused = async |what: String| {
        until(&what, async || complaints.lock().unwrap().contains(&what)).await
    };
    for subject in [
        ">",
        "$srv.>",
        "keyrail.v1.issue.*",
        "keyrail.v1.listeners-ready.*",
        "keyrail.v1.inbox.issuer.*",
    ] {
        let _subscription = nats.subscribe(subject).await.unwrap();
        refused(format!(
            "permissions violation for subscription to \"{subject}\""
        ))
        .await;
    }
    for subject in [
        "inbox.csi-node.a",
        "inbox.issuer.a",
        "listener-addresses.issuer",
        "listeners-changed.a",
    ] {
        nats.publish(format!("keyrail.v1.{subject}"), "{}".into())
            .await
            .unwrap();
        refused(format!(
            "permissions violation for publish to \"keyrail.v1.{subject}\""
        ))
        .await;
    }

    let (pod, mount) = scene.listening("web", "tls").await;
    scene
        .sandbox
        .give_addresses(&pod, &["private.example"])
        .await;
    mount.publish().await;
    // Up to the sealed answer that is long enough to hold certificates.
    loop {
        let answer = tokio::time::timeout(Duration::from_secs(120), answers.next())
            .await
            .unwrap()
            .unwrap()
            .payload;
        let readable = String::from_utf8_lossy(&answer);
        assert!(!readable.contains("CERTIFICATE") && !readable.contains("private.example"));
        if answer.len() > 2000 {
            break;
        }
    }

    // A NATS server would bypass all permissions, so a node must not pass for one.
    cluster.copy_secret(SYSTEM, "bus-nats", &files).await;
    openssl::run(&files, "verify -CAfile client-ca.crt identity.pem").unwrap();
    openssl::run(&files, "verify -CAfile route-ca.crt identity.pem").unwrap_err();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_node_reads_no_secret_and_writes_only_about_its_own_pods() {
    let scene = Scene::new().await;
    let (admin, namespace) = (&scene.sandbox.cluster, &scene.sandbox.namespace);
    let other = FakeNode::without_driver(admin).await;
    let node = Cluster::with(admin.kubeconfig(&admin.address(), Some(&scene.node.api_token))).await;
    let denied = |outcome: Result<(), CallError>| {
        matches!(
            outcome,
            Err(CallError::Status {
                code: 403 | 422,
                ..
            })
        )
    };
    assert!(denied(
        node.within(SYSTEM, SECRET)
            .try_get("bus-csi-node")
            .await
            .map(drop)
    ));
    assert!(denied(
        node.all(SECRET)
            .try_list(&Default::default())
            .await
            .map(drop)
    ));

    let (own, _) = scene.inline(&[]).await;
    let foreign = scene
        .sandbox
        .create(PodSpec::new("foreign").on(&other.name))
        .await;
    let patch = async |pod: &Value, patch: Value| {
        node.within(namespace, POD)
            .try_patch(name(pod), patch)
            .await
            .map(drop)
    };
    let restart = json!({"metadata": {"annotations": {"restarter.stackable.tech/expires-at.0": "2030-01-01T00:00:00Z"}}});
    patch(&own, restart.clone()).await.unwrap();
    assert!(denied(patch(&foreign, restart).await));
    for change in [
        json!({"metadata": {"labels": {"app": "bank"}}}),
        json!({"metadata": {"annotations": {"other": "x"}}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
        json!({"spec": {"activeDeadlineSeconds": 1}}),
    ] {
        assert!(denied(patch(&own, change.clone()).await), "{change}");
    }

    let report = async |pod: &Value, host: &str| {
        let event = json!({
            "metadata": {"labels": {"keyrail.dev/from-node": "true"}},
            "involvedObject": {"kind": "Pod", "namespace": namespace, "name": name(pod), "uid": uid(pod)},
            "source": {"component": "keyrail-csi-node", "host": host},
        });
        node.within(namespace, EVENT)
            .try_create(&unique("event"), event)
            .await
            .map(drop)
    };
    eventually("its own Event", async || {
        Ok(report(&own, &scene.node.name).await?)
    })
    .await;
    assert!(denied(report(&foreign, &other.name).await));
    // The policy learns of Pods through a watch.
    until("the policy to know the Pod", async || {
        denied(report(&foreign, &scene.node.name).await)
    })
    .await;
}
