//! No Pod gets another's identity, and no node another node's.

use keyrail_bus::Retries;
use keyrail_e2e::{
    Cluster, FakeNode, PodSpec, Records, Sandbox, eventually,
    kinds::{CLASS, POD},
    plugin,
    socket::{VOLUME, call, token},
    soon, text,
};
use keyrail_messages::svids::{IssueJwtSvid, IssueX509Svid, Reply, Socket};
use keyrail_pki::{KeyType, PrivateKey};
use keyrail_spiffe_grpc::workload::{JwtsvidRequest, X509svidRequest};
use serde_json::{Value, json};
use tonic::Code;

use crate::{assert_refused, decoded, run};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_gets_only_its_own_identity_and_only_while_the_policy_allows() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({})).await;
    let ((pod, socket), (_, neighbour)) =
        tokio::join!(run(&sandbox, "web", &class), run(&sandbox, "db", &class));
    let (mut client, others) = (socket.raw().await, sandbox.spiffe_id("db"));
    assert_eq!(
        decoded(&token(&mut neighbour.raw().await, "api").await.unwrap())[1]["sub"],
        others
    );
    assert_eq!(
        decoded(&token(&mut client, "api").await.unwrap())[1]["sub"],
        sandbox.spiffe_id("web")
    );

    let request = JwtsvidRequest {
        audience: vec!["api".to_owned()],
        spiffe_id: others.clone(),
    };
    assert_refused(
        client.fetch_jwtsvid(call(request)).await,
        Code::PermissionDenied,
        &others,
    );
    sandbox.event(&pod, "CallRefused", &[&others]).await;
    let record = Records::of(&pod, "refused").await;
    assert!(
        record["reason"] == "Forbidden" && text(&record["message"]).contains(&others),
        "{record}"
    );

    let mut svids = client
        .fetch_x509svid(call(X509svidRequest {}))
        .await
        .unwrap()
        .into_inner();
    let admit = async |namespaces: Value| {
        let patch = json!({"spec": {"policy": {"namespaces": namespaces}}});
        sandbox.cluster.all(CLASS).patch(&class, patch).await;
    };
    admit(json!(["other"])).await;
    let end = soon("the stream to end", async {
        while svids.message().await?.is_some() {}
        Ok(())
    });
    let cause = "may not use SecretClass";
    assert_refused(end.await, Code::PermissionDenied, cause);
    assert_refused(
        token(&mut client, "api").await,
        Code::PermissionDenied,
        cause,
    );
    sandbox.event(&pod, "IdentityWithdrawn", &[cause]).await;
    plugin::until_it_explains(&sandbox.namespace, "web", "socket", cause, "describe pod").await;

    admit(Value::Null).await;
    eventually("the identity to be back", async || {
        Ok(token(&mut client, "api").await?)
    })
    .await;
    sandbox.event(&pod, "VolumeRecovered", &[]).await;
}

/// `granted`, or the cause.
fn gist<T>(reply: Reply<T>) -> String {
    match reply {
        Reply::Granted(_) => "granted".to_owned(),
        Reply::Waiting(cause) | Reply::Refused(cause) => cause.message,
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_nodes_credentials_open_only_its_own_pods_sockets() {
    let sandbox = Sandbox::new().await;
    let (cluster, class) = (&sandbox.cluster, sandbox.spiffe_class(json!({})).await);
    let node = FakeNode::for_binary("workload-api", cluster).await;
    let of_csi_node = FakeNode::without_driver(cluster).await;
    let on = |name, node: &str| PodSpec::new(name).on(node).socket(Some(&class));
    let own = sandbox
        .create(on("own", &node.name).inline("tls", &[("class", &class)]))
        .await;
    let elsewhere = sandbox.create(on("elsewhere", &of_csi_node.name)).await;
    let mut mirror = on("mirror", &node.name);
    mirror.manifest["metadata"] = json!({"annotations": {"kubernetes.io/config.mirror": "1"}});
    let mirror = sandbox.create(mirror).await;

    let (bus, key) = (
        node.bus(cluster).await,
        PrivateKey::generate(KeyType::P256).unwrap(),
    );
    for (token, pod, volume, expected) in [
        (&node.issuer_token, &own, VOLUME, "granted"),
        (
            &node.issuer_token,
            &elsewhere,
            VOLUME,
            "no such Pod is on node",
        ),
        (&node.issuer_token, &own, "tls", "no such volume"),
        (&node.issuer_token, &mirror, VOLUME, "static Pod"),
        (&node.api_token, &own, VOLUME, "audience"),
        (
            &of_csi_node.issuer_token,
            &elsewhere,
            VOLUME,
            "is not one of",
        ),
    ] {
        let socket = Socket {
            token: token.as_str().into(),
            pod: serde_json::from_value(pod["metadata"].clone()).unwrap(),
            volume: volume.parse().unwrap(),
        };
        let x509 = IssueX509Svid {
            socket: socket.clone(),
            public_key: Some(key.public_key()),
            is_renewal: true,
            check: None,
        };
        let jwt = IssueJwtSvid {
            socket,
            audiences: vec!["db".to_owned()].try_into().unwrap(),
            subject: None,
        };
        eventually(&format!("the issuer to say {expected:?}"), async || {
            let time = Retries::default().timeout();
            let said = [
                gist(bus.ask_sealed(&x509, time).await?),
                gist(bus.ask_sealed(&jwt, time).await?),
            ];
            assert!(
                expected == "granted" || said.iter().all(|it| it != "granted"),
                "{pod}"
            );
            anyhow::ensure!(
                said.iter().all(|it| it.contains(expected)),
                "it says {said:?}"
            );
            Ok(())
        })
        .await;
    }
    assert_eq!(Records::of(&mirror, "refused").await["node"], node.name);

    let as_node =
        Cluster::with(cluster.kubeconfig(&cluster.address(), Some(&node.api_token))).await;
    let pods = as_node.within(&sandbox.namespace, POD);
    let refusal = pods.try_list(&Default::default()).await.unwrap_err();
    assert!(refusal.to_string().contains("spec.nodeName"), "{refusal}");
    let report = json!({"metadata": {"annotations": {"keyrail.dev/socket-report": "[]"}}});
    pods.try_patch("own", report.clone()).await.unwrap();
    let refusal = pods.try_patch("elsewhere", report).await.unwrap_err();
    assert!(refusal.to_string().contains("its own node"), "{refusal}");
}
