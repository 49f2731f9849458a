//! A tenant's SecretSyncs, templates and rolls.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::Tenant;
use crate::{
    kinds::{DAEMON_SET, DEPLOYMENT, Kind, PROVIDER_CLASS, ROLE_BINDING, SECRET, SECRET_SYNC},
    provider,
    syncs::{class_spec, consent, following, only, put, secret_sync},
    unique,
};

impl Tenant {
    pub(super) async fn secret_syncs(&mut self, count: usize, hangs: bool) {
        let (name, store) = (unique("hostile"), tempfile::tempdir().unwrap());
        put(store.path(), "password", "x".repeat(1000));
        if hangs {
            put(store.path(), ".hang", "");
        }
        let set = provider::everywhere(provider::test_daemon_set(&name, store.path()));
        self.put(DAEMON_SET, &name, set).await;
        self.put(ROLE_BINDING, &name, consent()).await;
        let mut spec = class_spec(&name, store.path());
        let swelling = r#"{{ .password | replace "x" .password | upper | urlquery }}"#;
        spec["templates"] = Value::from_iter((0..2).map(|it| (format!("t{it}"), swelling)));
        let metadata = json!({"annotations": {"keyrail.dev/rotation-interval": "1s"}});
        self.put(
            PROVIDER_CLASS,
            &name,
            json!({"metadata": metadata, "spec": spec}),
        )
        .await;
        self.stores.push(store);
        self.put_many(
            SECRET_SYNC,
            &name,
            count,
            secret_sync(&name, only("password")),
        )
        .await;
    }

    pub(super) async fn restless_rolls(&mut self, count: usize) {
        let stem = unique("restless");
        let first = format!("{stem}-0");
        self.put_many(
            SECRET,
            &stem,
            count.min(200),
            json!({"stringData": {"key": "1"}}),
        )
        .await;
        let mut deployment = following(&stem, &first, "key");
        deployment["spec"]["replicas"] = 0.into();
        deployment["metadata"]["annotations"] =
            json!({"secret.reloader.stakater.com/reload": format!("(.*)*{stem}(-|[0-9]*)*")});
        self.put_many(DEPLOYMENT, &stem, count, deployment).await;
        let secrets = self.sandbox.objects(SECRET);
        self.tasks.spawn(async move {
            loop {
                let _ = secrets
                    .try_patch(&first, json!({"stringData": {"key": unique("value")}}))
                    .await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
    }

    async fn put_many(&self, kind: Kind, stem: &str, count: usize, object: Value) {
        let put = async |number| {
            drop(
                self.put(kind, &format!("{stem}-{number}"), object.clone())
                    .await,
            )
        };
        stream::iter(0..count).for_each_concurrent(4, put).await;
    }
}
