//! The SecretClass `tls`, which Stackable's products expect.

use std::time::Duration;

use keyrail_api::secret_class::{AutoTls, Backend, Reference, SecretClass, SecretClassSpec};
use keyrail_kube::call;
use keyrail_runtime::Check;
use kube::{Api, Client, api::PostParams};

const RETRY: Duration = Duration::from_secs(1);

/// Creates the class. One that exists is its owner's, and is never changed.
pub async fn ensure(client: &Client, ca_namespace: &str) {
    let secret = Reference {
        name: "secret-provisioner-tls-ca".to_owned(),
        namespace: ca_namespace.to_owned(),
    };
    let backend = Backend::AutoTls(AutoTls::generated_in(secret));
    let mut class = SecretClass::new(
        "tls",
        SecretClassSpec {
            backend,
            renewal: None,
            policy: None,
        },
    );
    class.metadata.labels = Some(
        [(
            "app.kubernetes.io/managed-by".to_owned(),
            "keyrail".to_owned(),
        )]
        .into(),
    );
    let (classes, exists) = (
        Api::<SecretClass>::all(client.clone()),
        Check::detached("SecretClass tls"),
    );
    loop {
        match call(classes.create(&PostParams::default(), &class)).await {
            Err(error) if !error.is_conflict() => exists.pend(error),
            _ => return exists.pass(),
        }
        tokio::time::sleep(RETRY).await;
    }
}
