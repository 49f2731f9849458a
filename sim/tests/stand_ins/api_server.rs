use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use keyrail_e2e::{FakeNode, PodSpec, Sandbox};
use keyrail_kube::{CallError, Seen, annotate};
use keyrail_sim::{api, reach::open_line};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams, WatchEvent, WatchParams},
    core::Status,
};
use serde_json::{Value, json};

/// What a server said, step by step.
#[derive(Debug, Default, PartialEq)]
struct Transcript(Vec<String>);

impl Transcript {
    fn note(&mut self, step: &str, said: impl std::fmt::Debug) {
        self.0.push(format!("{step}: {said:?}"));
    }

    fn note_outcome<T>(&mut self, step: &str, outcome: Result<T, impl Into<CallError>>) {
        let code = outcome.map(drop).map_err(|error| match error.into() {
            CallError::Status { code, .. } => code,
            other => panic!("{step}: {other}"),
        });
        self.note(step, code);
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_stand_in_for_the_api_server_answers_as_the_real_one() {
    let sandbox = Sandbox::new().await;
    let node = FakeNode::without_driver(&sandbox.cluster).await;
    let run = async |client: Client| {
        let mut said = Transcript::default();
        write_and_watch(
            Api::namespaced(client.clone(), &sandbox.namespace),
            &mut said,
        )
        .await;
        annotate_and_evict(
            Api::namespaced(client, &sandbox.namespace),
            &node.name,
            &mut said,
        )
        .await;
        said
    };
    let real = run(sandbox.cluster.client.clone()).await;
    assert_eq!(run(api::client(&Arc::default(), open_line())).await, real);
}

async fn write_and_watch(maps: Api<ConfigMap>, said: &mut Transcript) {
    let (post, patch) = (Default::default(), PatchParams::apply("test"));
    let label = |value: Value| Patch::Merge(json!({"metadata": {"labels": {"a.dev/on": value}}}));
    let before = maps.list(&Default::default()).await.unwrap().metadata;
    let new = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "one"}});
    let map: ConfigMap = serde_json::from_value(new).unwrap();

    said.note("get a missing one", maps.get_opt("one").await.unwrap());
    said.note_outcome(
        "patch it",
        maps.patch("one", &patch, &label("x".into())).await,
    );
    let first = maps.create(&post, &map).await.unwrap();
    said.note_outcome("create it again", maps.create(&post, &map).await);
    let same = maps.replace("one", &post, &first).await.unwrap();
    said.note(
        "no change, same version",
        same.resource_version() == first.resource_version(),
    );
    maps.patch("one", &patch, &label("x".into())).await.unwrap();
    said.note_outcome(
        "replace an old version",
        maps.replace("one", &post, &first).await,
    );
    let applied = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "two"}});
    said.note_outcome(
        "apply a new one",
        maps.patch("two", &patch, &Patch::Apply(applied)).await,
    );
    for params in [
        ListParams::default().labels("a.dev/on"),
        ListParams::default().labels("a.dev/on=y"),
        ListParams::default().fields("metadata.name=two"),
        ListParams::default().fields("metadata.name!=two,metadata.name!=kube-root-ca.crt"),
    ] {
        let listed = maps.list(&params).await.unwrap();
        said.note(
            "list",
            listed.iter().map(ResourceExt::name_any).collect::<Vec<_>>(),
        );
    }
    for value in ["y".into(), Value::Null, "z".into()] {
        maps.patch("one", &patch, &label(value)).await.unwrap();
    }
    maps.delete("one", &Default::default()).await.unwrap();

    let (labelled, from) = (
        WatchParams::default().labels("a.dev/on").timeout(30),
        before.resource_version,
    );
    let events = maps.watch(&labelled, &from.unwrap()).await.unwrap();
    let kinds = events.try_filter_map(async |event| {
        Ok(match event {
            WatchEvent::Added(_) => Some("added"),
            WatchEvent::Modified(_) => Some("modified"),
            WatchEvent::Deleted(_) => Some("deleted"),
            WatchEvent::Error(_) => Some("error"),
            WatchEvent::Bookmark(_) => None,
        })
    });
    said.note(
        "watch",
        kinds.take(5).try_collect::<Vec<_>>().await.unwrap(),
    );
}

async fn annotate_and_evict(pods: Api<Pod>, node: &str, said: &mut Transcript) {
    let post = Default::default();
    let mut manifest = PodSpec::new("pod").on(node).manifest;
    manifest["metadata"] = json!({"name": "pod"});
    manifest["spec"]["terminationGracePeriodSeconds"] = 600.into();
    let pod = pods
        .create(&post, &serde_json::from_value(manifest).unwrap())
        .await
        .unwrap();
    let (own, other) = (pod.uid().unwrap(), "11111111-2222-4333-8444-555555555555");
    let annotations = BTreeMap::from([("a.dev/at".to_owned(), "1".to_owned())]);
    let write = async |uid, has_annotations| {
        let seen = Seen {
            name: "pod",
            uid,
            has_annotations,
        };
        annotate(&pods, seen, &annotations).await
    };
    let evict = async |name: &str, uid: &str| {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        pods.create_subresource::<_, Status>("eviction", name, &post, &eviction)
            .await
    };

    said.note_outcome("annotate its predecessor", write(other, false).await);
    said.note_outcome("annotate it", write(&own, false).await);
    said.note_outcome("annotate it from a stale cache", write(&own, false).await);
    said.note_outcome("evict a missing Pod", evict("missing", &own).await);
    said.note_outcome("evict its predecessor", evict("pod", other).await);
    said.note_outcome("evict it", evict("pod", &own).await);
    said.note_outcome("annotate it as it goes", write(&own, true).await);
    let left = pods.get("pod").await.unwrap().metadata;
    said.note(
        "what is left",
        (left.deletion_timestamp.is_some(), left.annotations),
    );
}
