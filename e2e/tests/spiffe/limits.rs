//! A Pod that is careless with its socket is told why, and its neighbour goes on.

use keyrail_e2e::{
    Sandbox, eventually, promptly,
    socket::{RawClient, call, token},
};
use keyrail_spiffe_grpc::workload::{JwtsvidRequest, ValidateJwtsvidRequest, X509svidRequest};
use serde_json::json;
use tokio::{io::AsyncReadExt, net::UnixStream};
use tonic::Code;

use crate::{assert_refused, run};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_refusal_names_its_cause_and_costs_only_that_pod() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({})).await;
    let ((pod, socket), (_, neighbour)) = tokio::join!(
        run(&sandbox, "noisy", &class),
        run(&sandbox, "quiet", &class)
    );
    let (mut client, mut neighbour) = (socket.raw().await, neighbour.raw().await);

    assert_refused(
        client.fetch_x509svid(X509svidRequest {}).await,
        Code::InvalidArgument,
        "workload.spiffe.io: true",
    );
    for (audiences, id, words) in [
        (0, "", "needs an audience"),
        (17, "", "16 audiences"),
        (1, "web", "spiffe://"),
    ] {
        let request = JwtsvidRequest {
            audience: vec!["db".to_owned(); audiences],
            spiffe_id: id.to_owned(),
        };
        assert_refused(
            client.fetch_jwtsvid(call(request)).await,
            Code::InvalidArgument,
            words,
        );
        sandbox.event(&pod, "CallRefused", &[words]).await;
    }
    let large = ValidateJwtsvidRequest {
        audience: "db".to_owned(),
        svid: "a".repeat(40_000),
    };
    assert_refused(
        client.validate_jwtsvid(call(large)).await,
        Code::OutOfRange,
        "32768",
    );

    // In batches, so that busy cores cannot keep the calls under the rate.
    let mut refusal = None;
    for batch in 0..10 {
        let ask = |number| {
            let mut client = client.clone();
            async move { token(&mut client, &format!("{batch}-{number}")).await }
        };
        let answers = futures::future::join_all((0..50).map(ask)).await;
        refusal = answers.into_iter().find(|it| {
            it.as_ref()
                .is_err_and(|it| it.code() == Code::ResourceExhausted)
        });
        if refusal.is_some() {
            break;
        }
    }
    assert_refused(
        refusal.unwrap(),
        Code::ResourceExhausted,
        "10 new tokens a second",
    );
    sandbox
        .event(&pod, "CallRefused", &["10 new tokens a second"])
        .await;
    token(&mut neighbour, "db").await.unwrap();

    let mut streams = Vec::new();
    for _ in 0..64 {
        streams.push(
            client
                .fetch_x509svid(call(X509svidRequest {}))
                .await
                .unwrap(),
        );
    }
    assert_refused(
        token(&mut client, "db").await,
        Code::ResourceExhausted,
        "64 calls and streams",
    );
    neighbour
        .fetch_x509svid(call(X509svidRequest {}))
        .await
        .unwrap();
    streams.pop();
    eventually("a closed stream to make room", async || {
        Ok(token(&mut client, "db").await?)
    })
    .await;

    let (path, mut idle) = (socket.path("socket"), Vec::new());
    for _ in 0..32 {
        idle.push(UnixStream::connect(&path).await.unwrap());
    }
    // With the client's, the last is one too many.
    let read = promptly("its end", idle.pop().unwrap().read(&mut [0])).await;
    assert_eq!(read.unwrap(), 0);
    sandbox
        .event(&pod, "CallRefused", &["32 connections"])
        .await;
    drop((idle, streams));
    eventually("closed connections to make room", async || {
        let mut client = RawClient::new(socket.try_channel().await?);
        Ok(token(&mut client, "db").await?)
    })
    .await;
}
