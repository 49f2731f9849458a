//! The SecretClass `tls`, which Stackable's products expect. If it is deleted, it comes back as it
//! was.
//!
//! Its copy is in Keyrail's own namespace, where no tenant can plant one.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use keyrail_api::secret_class::{
    AutoTls, Backend, CA_SECRET, DEFAULT_CLASS, ROTATE_CA, ROTATE_CA_WITHIN, Reference,
    SecretClass, SecretClassSpec,
};
use keyrail_kube::{call, save};
use keyrail_runtime::Check;
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::context::Context;

const CONFIG_MAP: &str = "default-class";
const ENTRY: &str = "secretclass.json";
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// In case someone has deleted the copy.
const COMPARE_EVERY: Duration = Duration::from_secs(30);
/// Lets `kubectl replace --force` put its own class in.
const GRACE: Duration = Duration::from_secs(3);

/// A class that exists is its owner's, and is never changed.
pub async fn reconcile(context: &Context, namespace: &str, ca_namespace: &str) {
    let copies = Api::<ConfigMap>::namespaced(context.client.clone(), namespace);
    let (mut changes, in_order) = (
        context.classes.changes(),
        Check::detached("SecretClass tls"),
    );
    let mut saved = None::<(String, Instant)>;
    context.classes.until_loaded().await;
    loop {
        let outcome = match context.classes.default_class() {
            None => create(context, &copies, ca_namespace).await,
            Some(entry) => match entry
                .object
                .as_deref()
                .map(|class| json!(manifest(class)).to_string())
            {
                Some(copy)
                    if saved.as_ref().is_none_or(|(text, at)| {
                        *text != copy || at.elapsed() >= COMPARE_EVERY
                    }) =>
                {
                    save_copy(&copies, &copy)
                        .await
                        .map(|()| saved = Some((copy, Instant::now())))
                }
                _ => Ok(()),
            },
        };
        let pause = outcome.as_ref().map_or(RETRY_AFTER, |()| COMPARE_EVERY);
        in_order.report(outcome);
        let _ = timeout(pause, changes.any()).await;
    }
}

/// What it takes to create `class` again.
fn manifest(class: &SecretClass) -> SecretClass {
    let mut copy = SecretClass::new(DEFAULT_CLASS, class.spec.clone());
    copy.metadata.labels.clone_from(&class.metadata.labels);
    copy.metadata
        .annotations
        .clone_from(&class.metadata.annotations);
    // Without the status, an old request would pass for a new one, and a lost CA for one that was
    // never made.
    copy.annotations_mut()
        .retain(|key, _| ![ROTATE_CA, ROTATE_CA_WITHIN].contains(&key.as_str()));
    let ca_secret = class
        .status
        .as_ref()
        .and_then(|status| status.ca_secret.clone());
    copy.annotations_mut()
        .extend(ca_secret.map(|secret| (CA_SECRET.to_owned(), secret)));
    copy
}

async fn save_copy(copies: &Api<ConfigMap>, manifest: &str) -> anyhow::Result<()> {
    let mut copy = call(copies.get_opt(CONFIG_MAP)).await?.unwrap_or_default();
    let data = Some([(ENTRY.to_owned(), manifest.to_owned())].into());
    if copy.data != data {
        (copy.metadata.name, copy.data) = (Some(CONFIG_MAP.to_owned()), data);
        save(copies, &copy).await?;
    }
    Ok(())
}

async fn create(
    context: &Context,
    copies: &Api<ConfigMap>,
    ca_namespace: &str,
) -> anyhow::Result<()> {
    let class = match call(copies.get_opt(CONFIG_MAP))
        .await?
        .and_then(|copy| copy.data?.remove(ENTRY))
    {
        None => first(ca_namespace),
        Some(text) => {
            sleep(GRACE).await;
            let unreadable = |_| {
                anyhow::anyhow!("its copy in ConfigMap {CONFIG_MAP} is damaged: create the class")
            };
            serde_json::from_str(&text).map_err(unreadable)?
        }
    };
    match call(
        Api::<SecretClass>::all(context.client.clone()).create(&PostParams::default(), &class),
    )
    .await
    {
        Ok(_) => tracing::info!("created SecretClass {DEFAULT_CLASS}, which was absent"),
        Err(error) if error.is_conflict() => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

fn first(ca_namespace: &str) -> SecretClass {
    let secret = Reference {
        name: "secret-provisioner-tls-ca".to_owned(),
        namespace: ca_namespace.to_owned(),
    };
    let backend = Backend::AutoTls(AutoTls::generated_in(secret));
    let mut class = SecretClass::new(DEFAULT_CLASS, SecretClassSpec::new(backend));
    class.labels_mut().insert(
        "app.kubernetes.io/managed-by".to_owned(),
        "keyrail".to_owned(),
    );
    class
}
