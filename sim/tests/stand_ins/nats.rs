use std::{fs, process::Stdio, sync::Arc};

use anyhow::Context;
use async_nats::HeaderMap;
use futures::StreamExt;
use keyrail_bus::transport::{Outgoing, Subscription, Transport};
use keyrail_e2e::{eventually, soon, text};
use keyrail_sim::{nats::Nats, reach::open_line};
use serde_json::Value;
use tempfile::TempDir;

const REQUESTS: usize = 40;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_stand_in_for_nats_delivers_as_the_real_one() {
    let directory = TempDir::new().unwrap();
    let mut command = tokio::process::Command::new("nats-server");
    command.args(["--addr", "127.0.0.1", "--port", "-1", "--ports_file_dir"]);
    let command = command.arg(directory.path()).stderr(Stdio::null());
    let _server = command.kill_on_drop(true).spawn().unwrap();
    let url = eventually("the server's port", async || {
        let file = fs::read_dir(directory.path())?.next();
        let file = file.context("it has written no file")??.path();
        let ports: Value = serde_json::from_slice(&fs::read(file)?)?;
        Ok(text(&ports["nats"][0]).to_owned())
    })
    .await;

    let real = async_nats::connect(url).await.unwrap();
    let real = soon("the real deliveries", deliveries(&real)).await;
    let stand_in = Arc::<Nats>::default().connect(open_line());
    assert_eq!(soon("the stand-in's", deliveries(&stand_in)).await, real);
}

async fn deliveries(nats: &impl Transport) -> Vec<String> {
    let subscribe = async |subject: &str, group: Option<&str>| {
        nats.subscribe(subject.to_owned(), group.map(str::to_owned))
            .await
            .unwrap()
    };
    let send = async |subject: &str, payload: &'static str| {
        let mut headers = HeaderMap::new();
        headers.insert("Keyrail-Test", payload);
        let message = Outgoing {
            subject: subject.to_owned(),
            reply: Some("inbox".to_owned()),
            headers,
            payload: payload.into(),
        };
        nats.publish(message).await.unwrap();
    };
    let next = async |subscription: &mut Subscription| {
        let it = subscription.next().await.unwrap();
        let headers = it.headers.filter(|headers| !headers.is_empty());
        format!(
            "{:?}",
            (it.subject, it.reply, headers, it.status, it.payload)
        )
    };
    let (mut inbox, mut plain) = (subscribe("inbox", None).await, subscribe("a.*", None).await);
    let mut seen = Vec::new();

    // A wildcard is one token, so nobody is there for this.
    send("a.b.c", "deep").await;
    seen.push(next(&mut inbox).await);
    let notification = Outgoing {
        subject: "a.b".to_owned(),
        ..Outgoing::default()
    };
    nats.publish(notification).await.unwrap();
    seen.push(next(&mut plain).await);

    // A group shares what a plain subscriber gets whole.
    let first = subscribe("a.*", Some("group")).await.map(|it| (0, it));
    let second = subscribe("a.*", Some("group")).await.map(|it| (1, it));
    let mut group = futures::stream::select(first, second);
    let mut shares = [0, 0];
    for payload in ["even", "odd"].into_iter().cycle().take(REQUESTS) {
        send("a.b", payload).await;
        seen.push(next(&mut plain).await);
        let (member, message) = group.next().await.unwrap();
        shares[member] += 1;
        seen.push(format!("{:?}", message.payload));
    }
    seen.push(format!("both have a share: {}", !shares.contains(&0)));
    seen
}
