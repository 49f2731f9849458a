//! What a changed Secret means for the Pods that have a copy of it in plain files.

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{name, openssl::Ca, until};
use serde_json::json;

use crate::{Scene, lifecycle::restart_time};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_new_password_restarts_only_the_pod_that_asked_for_it() {
    let scene = Scene::new().await;
    let (sandbox, password) = (&scene.sandbox, |text| json!({"password": text}));
    let class = sandbox.copying_class(password("old")).await;
    let (asked, mount) = scene
        .claim(&[("class", &class), ("keyrail.dev/renewal", "restart")])
        .await;
    mount.publish().await;
    let (claim, mount) = scene.claim(&[("class", &class)]).await;
    let volume = mount.publish().await;

    // A new label is no new content.
    let labels = json!({"secrets.stackable.tech/class": class, "team": "shop"});
    sandbox.put_secret(&class, labels, password("old")).await;
    let renewals = r#"keyrail_renewals_total{outcome="renewed"}"#;
    until("both to follow", async || {
        scene.node.driver().metric(renewals).await == 2.0
    })
    .await;

    let changed_at = Timestamp::now();
    sandbox.put_source(&class, password("new")).await;
    let restart = restart_time(&scene, &asked).await;
    assert!(
        (changed_at..=Timestamp::now()).contains(&restart),
        "{restart}"
    );
    sandbox
        .event(&claim, "FilesChanged", &["restart the Pod"])
        .await;
    assert_eq!(volume.read("password"), "new");
    assert_eq!(
        keyrail_e2e::restart_time(&sandbox.pods().get(name(&claim)).await),
        None
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_claim_is_restarted_for_its_secrets_new_certificate() {
    let scene = Scene::new().await;
    let keys = |days| {
        let own = Ca::new("web", days);
        json!({"tls.crt": own.certificate, "tls.key": own.key})
    };
    let class = scene.sandbox.copying_class(keys(30)).await;
    let (pod, mount) = scene.claim(&[("class", &class)]).await;
    mount.publish().await;
    scene.sandbox.put_source(&class, keys(90)).await;
    let restart = restart_time(&scene, &pod).await;
    assert!(
        restart < Timestamp::now() + SignedDuration::from_mins(30),
        "{restart}"
    );
}
