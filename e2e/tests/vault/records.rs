//! What a certificate under Vault may name, and who is found to have it.

use keyrail_e2e::{PodSpec, Records, name, plugin, text};
use serde_json::json;

use crate::Scene;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_certificate_is_traced_to_its_pod_and_a_name_outside_the_constraints_is_refused() {
    let constraints = json!({"permittedDnsDomains": ["svc.cluster.local"], "permittedIpRanges": ["10.0.0.0/8"], "permittedUriDomains": ["example.org"]});
    let scene = Scene::new(constraints).await;
    let (sandbox, (pod, volume)) = (&scene.sandbox, scene.mount().await);
    assert_eq!(volume.trust(), [scene.vault.root().await]);
    let chain = volume
        .openssl("storeutl -noout -text -certs tls.crt")
        .unwrap();
    for words in [
        "pathlen:0",
        "DNS:svc.cluster.local",
        "IP:10.0.0.0/255.0.0.0",
        "URI:example.org",
    ] {
        assert!(chain.contains(words), "{words} is not in {chain}");
    }

    let shown = |what: &str| {
        volume
            .openssl(&format!("x509 -in tls.crt -noout {what}"))
            .unwrap()
    };
    let hex = |text: String| {
        text.trim()
            .rsplit('=')
            .next()
            .unwrap()
            .replace(':', "")
            .to_lowercase()
    };
    let (serial, sha256) = (hex(shown("-serial")), hex(shown("-fingerprint -sha256")));
    let mut records = Records::default();
    let record = keyrail_e2e::eventually("its record", async || {
        let found = records
            .all()
            .into_iter()
            .find(|it| it["certificate"]["serial"] == serial);
        found.ok_or_else(|| anyhow::anyhow!("none has {serial}"))
    })
    .await;
    let facts =
        ["class", "backend", "node", "serviceAccount", "volume"].map(|it| text(&record[it]));
    assert_eq!(facts, [&*scene.class, "autoTls", "node1", "default", "tls"]);
    assert_eq!(record["certificate"]["sha256"], sha256);
    assert_eq!(
        record["certificate"]["names"],
        json!([sandbox.service_name("web").trim_start_matches("DNS:")])
    );
    assert_eq!(
        record["certificate"]["ca"],
        format!("CN=Keyrail {}", scene.class)
    );
    assert_eq!(text(&record["trace"]).len(), 32, "{record}");

    let (holder, tenant) = (
        format!("Pod {}/{}", sandbox.namespace, name(&pod)),
        plugin::as_user_with(sandbox, "edit").await,
    );
    let file = volume.0.join("tls.crt").display().to_string();
    for arguments in [shown("-serial"), file, format!("{serial} {tenant}")] {
        let (status, said) = plugin::run(&format!("whois {arguments}")).await;
        assert!(
            status == 0 && said.starts_with(&format!("{holder} holds it")),
            "{arguments}: {said}"
        );
    }
    let (_, table) = plugin::run(&format!("inspect {} {tenant}", name(&pod))).await;
    assert!(
        table.contains(&serial) && table.contains("CN=generated certificate for pod"),
        "{table}"
    );

    sandbox.pods().delete(name(&pod)).await;
    sandbox.pods().until_gone(name(&pod)).await;
    let (status, said) = plugin::run(&format!("whois {serial}")).await;
    assert!(
        status == 1 && said.contains(&format!("It was given to {holder}")),
        "{said}"
    );
    // A namespace's user learns nothing from the issuers' logs.
    let (status, answer) = plugin::json(&format!("whois {serial} {tenant}")).await;
    assert_eq!((status, &answer["records"]), (1, &json!([])));

    let outside =
        PodSpec::new("outside").inline("tls", &[("class", &scene.class), ("scope", "node")]);
    let refusal = Records::of(&sandbox.create(outside).await, "refused").await;
    assert_eq!(refusal["reason"], "NameNotPermitted");
    assert!(text(&refusal["message"]).contains("node1"), "{refusal}");
}
