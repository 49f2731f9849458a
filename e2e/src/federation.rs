//! A class that publishes its bundle, as if it were another cluster's.

use anyhow::ensure;
use keyrail_pki::Certificate;
use serde_json::{Value, json};

use crate::{
    NODE1_IP, Relay, SYSTEM, Sandbox, eventually,
    kinds::{CLASS, CONFIG_MAP},
};

pub struct Site {
    pub sandbox: Sandbox,
    pub class: String,
    /// The way to its endpoint.
    pub link: Relay,
}

impl Site {
    /// Its class also serves sockets.
    pub async fn new(refresh_hint: &str) -> Self {
        let sandbox = Sandbox::new().await;
        let mut spec = sandbox.spiffe_spec(json!({}));
        spec["publishBundle"] = json!({"enabled": true, "hostNames": [sandbox.trust_domain()], "refreshHint": refresh_hint});
        let class = sandbox.class(spec).await;
        sandbox.until_class(&class, "Serving").await;
        let link = Relay::on(
            NODE1_IP,
            format!("bundle-endpoint.{SYSTEM}.svc.cluster.local:443"),
        )
        .await;
        Self {
            sandbox,
            class,
            link,
        }
    }

    pub fn id(&self) -> String {
        format!(
            "spiffe://{}/keyrail/bundle-endpoint",
            self.sandbox.trust_domain()
        )
    }

    /// Its first CA, in PEM.
    pub async fn first_ca(&self) -> String {
        let Sandbox {
            cluster, namespace, ..
        } = &self.sandbox;
        String::from_utf8(cluster.secret_value(namespace, "ca", "0.ca.crt").await).unwrap()
    }

    /// Stores a partner's CAs, and returns the `serverCa` that names them.
    pub async fn server_ca(&self, pem: &str) -> Value {
        let config_maps = self.sandbox.objects(CONFIG_MAP);
        config_maps
            .create("partner", json!({"data": {"ca.crt": pem}}))
            .await;
        json!({"configMap": {"namespace": self.sandbox.namespace, "name": "partner"}})
    }

    /// The `bundleEndpoint` by which it reaches `other`.
    pub async fn endpoint_of(&self, other: &Self) -> Value {
        json!({
            "url": format!("https://{}/", other.link.address),
            "serverName": other.sandbox.trust_domain(),
            "spiffeId": other.id(),
            "serverCa": self.server_ca(&other.first_ca().await).await,
        })
    }

    /// Changes its `autoTls`, and waits until `BundlesCurrent` has this reason. Returns its message.
    pub async fn follow(&self, auto_tls: Value, reason: &str) -> String {
        let patch = json!({"spec": {"backend": {"autoTls": auto_tls}}});
        self.sandbox
            .cluster
            .all(CLASS)
            .patch(&self.class, patch)
            .await;
        self.until_bundles(reason).await
    }

    pub async fn until_bundles(&self, reason: &str) -> String {
        let found = self
            .sandbox
            .until_condition(&self.class, "BundlesCurrent", reason)
            .await;
        crate::text(&found["message"]).to_owned()
    }
}

/// Waits until `cas` gives a bundle in PEM that has CAs, and none of `old`.
pub async fn until_without(old: &str, cas: impl AsyncFn() -> String) {
    let old = Certificate::all_from_pem(old.as_bytes()).unwrap();
    eventually("the old CA to go", async || {
        let now = Certificate::all_from_pem(cas().await.as_bytes())?;
        ensure!(
            !now.is_empty() && !now.iter().any(|it| old.contains(it)),
            "there are {} CAs",
            now.len()
        );
        Ok(())
    })
    .await;
}

/// Does `work`, and meanwhile `check` over and over.
pub async fn while_checking(work: impl Future, check: impl AsyncFn()) {
    let checks = async {
        let mut ticks = tokio::time::interval(std::time::Duration::from_millis(500));
        loop {
            ticks.tick().await;
            check().await;
        }
    };
    tokio::select! {
        _ = work => check().await,
        () = checks => {}
    }
}
