//! Namespaces of Pods that come and go. Every call is tried until the API server takes it.

use std::cell::Cell;

use crate::{
    Objects, PodSpec, Sandbox, Starts, eventually, eventually_within, is_ready,
    kinds::{NAMESPACE, POD, POD_LISTENERS},
    pod_certificate, uid, unique,
};
use anyhow::Context;
use serde_json::{Value, json};

use super::{
    Logs,
    quiet::{Classes, TRUST},
};

const SCOPE: (&str, &str) = ("scope", "listener-volume=listener");
/// After repeated failures the kubelet pauses for two minutes, and no driver can shorten that.
const TO_START: std::time::Duration = std::time::Duration::from_secs(300);

/// A Pod that leaves its name in `shared` if ever its files are not whole and valid, not from the
/// class's CA, or without the name `a.example` that it may have asked for.
pub fn checking(name: &str, shared: &Starts, has_listener: bool) -> PodSpec {
    let check = r#"cd /tls; cd -P ..data 2>/dev/null || :; [ "$(openssl pkey -in tls.key -pubout)" = "$(openssl x509 -in tls.crt -noout -pubkey)" ] \
        && openssl verify -CAfile ca.crt tls.crt && openssl x509 -in tls.crt -noout -text | grep -q rsaEncryption"#;
    let check = match has_listener {
        true => format!("{check} && openssl x509 -in tls.crt -noout -text | grep -q DNS:a.example"),
        false => check.to_owned(),
    };
    PodSpec::new(name)
        .sharing(shared.directory())
        .running(&format!(
            "while :; do ({check}) || touch /host/$HOSTNAME; sleep 4; done"
        ))
}

/// Adds a volume without which the Pod cannot start.
fn with_one_more(pod: PodSpec, classes: &Classes, chance: &mut fastrand::Rng) -> PodSpec {
    match chance.usize(..3) {
        0 => pod.inline("vault", &[("class", &classes.under_vault)]),
        1 => pod.volume("trust", "configMap", json!({"name": TRUST})),
        _ => {
            let source = pod_certificate::source(&classes.signer, "tls", "ECDSAP256", 3600);
            pod.volume("native", "projected", json!({"sources": [source]}))
        }
    }
}

async fn create(objects: &Objects, name: &str, object: &Value) -> Value {
    eventually(name, async || {
        match objects.try_create(name, object.clone()).await {
            Err(error) if error.is_conflict() => Ok(objects.try_get(name).await?),
            created => Ok(created?),
        }
    })
    .await
}

/// Returns the UIDs of its Pods, all of which have gone by then.
pub async fn run(
    sandbox: &Sandbox,
    shared: &Starts,
    classes: &Classes,
    logs: &Logs,
    seed: u64,
    is_over: &Cell<bool>,
) -> Vec<String> {
    let (cluster, mut chance, mut uids) =
        (&sandbox.cluster, fastrand::Rng::with_seed(seed), Vec::new());
    while !is_over.get() {
        let namespace = unique(&sandbox.namespace);
        create(
            &cluster.all(NAMESPACE),
            &namespace,
            &json!({"metadata": {"labels": {TRUST: "true"}}}),
        )
        .await;
        let pods = cluster.within(&namespace, POD);
        for gets_addresses in [true, false, true, false] {
            // A deleted Pod can start with its throwaway certificate if its kubelet is the one
            // that is frozen.
            let pod = if gets_addresses {
                with_one_more(
                    checking(&unique("live"), shared, true),
                    classes,
                    &mut chance,
                )
            } else {
                PodSpec::new(unique("doomed"))
            };
            let node = ["node1", "node2"][chance.usize(..2)];
            let pod = pod
                .socket(Some(&classes.rotating))
                .claim("listener", &[("provision-parts", "public")]);
            // A kubelet that gets a Pod before its two claims are bound can miss the second, and
            // then waits for two minutes. The scheduler holds the Pod until both are.
            let pod = if chance.bool() {
                pod.scheduled_on(node).claim("tls", &[SCOPE])
            } else {
                pod.on(node).inline("tls", &[SCOPE])
            };
            let created = create(&pods, &pod.name, &pod.manifest).await;
            uids.push(uid(&created).to_owned());
            if gets_addresses {
                let listener = json!({"scope": "Cluster", "ingressAddresses": [{"address": "a.example", "addressType": "Hostname", "ports": {}}]});
                let listeners = json!({"spec": {"listeners": {"listener": listener}}});
                create(
                    &cluster.within(&namespace, POD_LISTENERS),
                    &format!("pod-{}", uid(&created)),
                    &listeners,
                )
                .await;
                eventually_within(
                    TO_START,
                    &format!("{namespace}/{} to start", pod.name),
                    async || {
                        is_ready(&pods.try_get(&pod.name).await?)
                            .then_some(())
                            .context("it is not ready")
                    },
                )
                .await;
            }
        }
        eventually("the deletion", async || {
            Ok(cluster
                .all(NAMESPACE)
                .try_delete(&namespace, &Default::default())
                .await?)
        })
        .await;
        logs.note_deletion(&namespace);
        let is_gone = async || {
            cluster
                .all(NAMESPACE)
                .try_get(&namespace)
                .await
                .err()
                .filter(|error| error.is_not_found())
                .context("it is still there")
        };
        eventually_within(TO_START, &format!("{namespace} to go"), is_gone).await;
    }
    uids
}
