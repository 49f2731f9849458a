//! SDS as Envoy speaks it. `cargo xtask interop` runs the real one.

use keyrail_e2e::{Sandbox, kinds::CLASS, soon, until};
use keyrail_pki::{Certificate, PrivateKey};
use keyrail_spiffe_grpc::sds::{
    DiscoveryRequest, DiscoveryResponse, Secret, discovery_request::ErrorDetail,
    secret_discovery_service_client::SecretDiscoveryServiceClient,
};
use prost::Message;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;

use crate::{assert_refused, run};

fn asking(name: &str, nonce: &str) -> DiscoveryRequest {
    DiscoveryRequest {
        resource_names: vec![name.to_owned()],
        response_nonce: nonce.to_owned(),
        ..DiscoveryRequest::default()
    }
}

fn secret(response: &DiscoveryResponse) -> Secret {
    Secret::decode(&*response.resources[0].value).unwrap()
}

/// It must belong to the key beside it.
fn leaf(response: &DiscoveryResponse) -> Certificate {
    let pair = secret(response).tls_certificate.unwrap();
    let leaf = Certificate::from_pem(&pair.certificate_chain.unwrap().inline_bytes).unwrap();
    let key = PrivateKey::from_pem(&pair.private_key.unwrap().inline_bytes).unwrap();
    assert_eq!(*leaf.public_key(), key.public_key());
    leaf
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_stream_gets_each_renewal_and_no_other_pods_secret() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({"x509Lifetime": "30s"})).await;
    let (pod, socket) = run(&sandbox, "web", &class).await;
    let mut client = SecretDiscoveryServiceClient::new(socket.channel().await);
    let (requests, outgoing) = mpsc::channel(4);
    requests.send(asking("default", "")).await.unwrap();
    let mut responses = client
        .stream_secrets(ReceiverStream::new(outgoing))
        .await
        .unwrap()
        .into_inner();

    let first = responses.message().await.unwrap().unwrap();
    assert_eq!(
        leaf(&first).names()[0].to_string(),
        sandbox.spiffe_id("web")
    );
    let rejection = DiscoveryRequest {
        error_detail: Some(ErrorDetail {}),
        ..asking("default", &first.nonce)
    };
    requests.send(rejection).await.unwrap();
    sandbox.event(&pod, "SecretRejected", &["Envoy"]).await;
    // The rejection is not answered, so what comes next is a renewal.
    let second = soon("a renewal", responses.message())
        .await
        .unwrap()
        .unwrap();
    assert_ne!(leaf(&second).public_key(), leaf(&first).public_key());

    let trust = client
        .fetch_secrets(asking("ROOTCA", ""))
        .await
        .unwrap()
        .into_inner();
    let cas = secret(&trust)
        .validation_context
        .unwrap()
        .trusted_ca
        .unwrap()
        .inline_bytes;
    assert_eq!(
        cas,
        sandbox
            .cluster
            .secret_value(&sandbox.namespace, "ca", "0.ca.crt")
            .await
    );
    let other = sandbox.spiffe_id("db");
    assert_refused(
        client.fetch_secrets(asking(&other, "")).await,
        Code::InvalidArgument,
        "has no secret",
    );
    sandbox
        .event(&pod, "CallRefused", &[&other, "ROOTCA"])
        .await;
    let delta = client.delta_secrets(tokio_stream::empty()).await;
    assert_refused(delta.map(drop), Code::Unimplemented, "api_type");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn rootca_comes_to_mean_all_for_a_running_pod() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({})).await;
    let (_, socket) = run(&sandbox, "web", &class).await;
    let client = SecretDiscoveryServiceClient::new(socket.channel().await);
    let trust = async |name| {
        let response = client.clone().fetch_secrets(asking(name, "")).await;
        secret(response.unwrap().get_ref()).validation_context
    };
    assert!(trust("ROOTCA").await != trust("ALL").await);
    let all = json!({"spec": {"backend": {"autoTls": {"spiffe": {"sdsRootCa": "all"}}}}});
    sandbox.cluster.all(CLASS).patch(&class, all).await;
    until("ROOTCA to change", async || {
        trust("ROOTCA").await == trust("ALL").await
    })
    .await;
}
