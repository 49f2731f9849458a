//! From a Secret to Vault, to another root, and back.

use std::{collections::HashMap, slice::from_ref, time::Duration};

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_e2e::{
    Handshakes, PodSpec, Sandbox, Volume, eventually_within,
    kinds::{CLASS, SECRET},
    name, plugin, text, until,
    vault::{Vault, policy},
};
use keyrail_pki::{Certificate, PrivateKey};
use serde_json::json;

use crate::Scene;

/// Watches a volume's trust and signers change.
struct Follower {
    volume: Volume,
    /// By their fingerprints.
    intermediates: HashMap<String, Certificate>,
}

impl Follower {
    async fn until_its_trust(&mut self, is_right: impl Fn(&[Certificate]) -> bool) {
        eventually_within(Duration::from_secs(300), "the move to end", async || {
            let chain = Certificate::all_from_pem(self.volume.read("tls.crt").as_bytes())?;
            let above = chain.into_iter().skip(1);
            self.intermediates
                .extend(above.map(|it| (it.fingerprint(), it)));
            let trust = self.volume.trust();
            let subjects = Vec::from_iter(trust.iter().map(Certificate::subject));
            ensure!(is_right(&trust), "it trusts {subjects:?}");
            Ok(())
        })
        .await
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_handshake_fails_on_the_way_to_vault_to_a_new_root_and_back() {
    let sandbox = Sandbox::new().await;
    let vault = Vault::start(&sandbox).await;
    // This shortens the margin of each step to 15 s.
    let ca = json!({"caCertificateLifetime": "4m", "caCertificateRetirementDuration": "0s"});
    let class = sandbox
        .quick_class(json!({"ca": ca, "maxCertificateLifetime": "30s"}))
        .await;
    let options = [
        ("class", &*class),
        ("backend.autotls.cert.jitter-factor", "0"),
    ];
    let handshakes = Handshakes::start(&sandbox, &options).await;
    handshakes.until_more_succeed(Handshakes::RELOADING).await;
    let mut follower = Follower {
        volume: Volume::of(&handshakes.server, "tls"),
        intermediates: HashMap::new(),
    };
    let generated = follower.volume.trust().remove(0);
    let scene = Scene {
        sandbox,
        vault,
        class,
    };
    let Scene {
        sandbox,
        vault,
        class,
    } = &scene;

    let mut spec = vault.spec();
    spec["intermediateLifetime"] = "2m".into();
    scene.change(spec).await;
    sandbox.until_class(class, "CaChanging").await;
    let first = vault.root().await;
    follower
        .until_its_trust(|cas| cas == from_ref(&first))
        .await;
    handshakes.until_more_succeed(Handshakes::RELOADING).await;

    let second = vault.new_root().await;
    follower
        .until_its_trust(|cas| cas == from_ref(&second))
        .await;
    handshakes.until_more_succeed(Handshakes::RELOADING).await;
    let intermediates = Vec::from_iter(follower.intermediates.values().cloned());
    assert!(intermediates.len() >= 3, "only {intermediates:?} signed");
    assert!(intermediates.iter().all(|it| it.path_length() == Some(0)));

    sandbox.until_class(class, "Serving").await;
    let secret = sandbox.objects(SECRET).get("ca").await;
    let keys = Vec::from_iter(secret["data"].as_object().unwrap().keys());
    assert_eq!(keys, ["vault-roots.json"]);
    let cas = [&intermediates[..], &[generated, first, second.clone()]].concat();
    assert_no_secret_has_a_key_of(sandbox, &cas).await;

    scene.change(json!(null)).await;
    follower.until_its_trust(|cas| !cas.contains(&second)).await;
    handshakes.until_more_succeed(Handshakes::RELOADING).await;
    let classes = sandbox.cluster.all(CLASS);
    classes
        .until(class, "to forget Vault", |it| {
            it["status"]["vaults"].is_null()
        })
        .await;
    eprintln!(
        "{} connections, under {} intermediates",
        handshakes.answers(Handshakes::RELOADING),
        follower.intermediates.len()
    );
    handshakes.assert_none_failed();
}

async fn assert_no_secret_has_a_key_of(sandbox: &Sandbox, cas: &[Certificate]) {
    let mut keys = 0;
    for secret in sandbox.cluster.all(SECRET).list().await {
        for value in secret["data"]
            .as_object()
            .into_iter()
            .flat_map(|it| it.values())
        {
            let bytes = BASE64_STANDARD.decode(text(value)).unwrap();
            let is_here = secret["metadata"]["namespace"] == sandbox.namespace;
            assert!(!(is_here && String::from_utf8_lossy(&bytes).contains("PRIVATE KEY")));
            if let Ok(key) = PrivateKey::from_pem(&bytes) {
                keys += 1;
                let is_ours = cas.iter().any(|ca| *ca.public_key() == key.public_key());
                assert!(!is_ours, "Secret {} has a CA's key", name(&secret));
            }
        }
    }
    assert!(
        keys > 0,
        "the search does not even find the default class's key"
    );
}

/// As docs/stolen-keys.md says.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_root_that_was_stolen_is_out_of_a_running_pod_within_the_time_asked_for() {
    let scene = Scene::new(json!({})).await;
    let (_, volume) = scene.mount().await;
    let secrets = scene.sandbox.objects(SECRET);
    let backup = secrets.get("ca").await;
    let (status, said) =
        plugin::run(&format!("rotate-ca {} --within 20s --no-wait", scene.class)).await;
    assert!(
        status == 0 && said.contains("waiting for a new root"),
        "{said}"
    );

    let root = scene.vault.new_root().await;
    // The test is the program here, and the rotation ends only once it has read its new files.
    let (command, has_new) = (format!("rotate-ca {}", scene.class), async || {
        volume.check().is_ok() && volume.trust() == [root.clone()]
    });
    let ((status, said), ()) =
        tokio::join!(plugin::run(&command), until("the old root to go", has_new));
    assert_eq!(status, 0, "{said}");

    // An old backup does not bring it back.
    secrets.restore(&backup).await;
    let lost = scene.sandbox.until_class(&scene.class, "CaLost").await;
    assert!(
        text(&lost["message"]).contains("delete the Secret"),
        "{lost}"
    );
    secrets.delete("ca").await;
    scene.sandbox.until_class(&scene.class, "Serving").await;
    assert_eq!(
        [volume.trust(), scene.mount().await.1.trust()],
        [[root.clone()], [root]]
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_mount_that_learns_of_its_root_still_signs_under_the_old_anchor() {
    let scene = Scene::new(json!({})).await;
    let (vault, sandbox) = (&scene.vault, &scene.sandbox);
    let root = vault.root().await;
    vault.run("secrets enable -path=sub pki").await;
    vault.run("secrets tune -max-lease-ttl=87600h pki").await;
    let request = vault
        .run("write sub/intermediate/generate/internal common_name=sub key_type=ec")
        .await;
    vault.write("sub.csr", text(&request["data"]["csr"]));
    let signed = vault
        .run("write pki/root/sign-intermediate csr=@sub.csr ttl=8000h")
        .await;
    vault.write("sub.crt", text(&signed["data"]["certificate"]));
    vault
        .run("write sub/intermediate/set-signed certificate=@sub.crt")
        .await;
    vault.allow(&policy().replace("pki/", "sub/")).await;

    let mut spec = vault.spec();
    (spec["pkiMount"], spec["intermediateLifetime"]) = ("sub".into(), "2h".into());
    let secret = json!({"namespace": sandbox.namespace, "name": "sub"});
    let ca = json!({"ca": {"autoGenerate": false, "secret": secret, "vault": spec}});
    let class = sandbox.quick_class(ca.clone()).await;
    sandbox.until_class(&class, "CaFlawed").await;
    // Its certificate keeps the move from ending.
    let pod = PodSpec::new("first").inline("tls", &[("class", &class)]);
    let first = sandbox.until_ready(&sandbox.create(pod).await).await;
    vault.write("root.crt", &root.to_pem());
    vault
        .run("write sub/issuers/import/cert pem_bundle=@root.crt")
        .await;
    let has_root = async || Volume::of(&first, "tls").trust().contains(&root);
    until("the root to be trusted", has_root).await;

    // It has no intermediate yet, like an issuer that has just started.
    let class = sandbox.quick_class(ca).await;
    sandbox.until_class(&class, "CaChanging").await;
    let scene = Scene { class, ..scene };
    scene.mount().await;
}
