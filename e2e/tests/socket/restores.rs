//! An old backup of a CA Secret, restored over a newer one.

use keyrail_e2e::{
    Volume,
    kinds::{CLASS, SECRET},
    openssl::Ca,
    plugin, run_advice, text, until,
};
use serde_json::{Value, json};

use crate::{Scene, losses::until_class_is_told};

/// A class whose first CA has been withdrawn, and then restored.
struct RolledBack {
    scene: Scene,
    class: String,
    /// It trusts only the second CA.
    volume: Volume,
    /// The Secret with each of the two.
    backups: [Value; 2],
    message: String,
}

impl RolledBack {
    async fn new() -> Self {
        let scene = Scene::new().await;
        let (class, secrets) = (
            scene.sandbox.quick_class(json!({})).await,
            scene.sandbox.objects(SECRET),
        );
        let (pod, mount) = scene.inline(&[("class", &class)]).await;
        let volume = mount.publish().await;
        let (stolen, before) = (volume.trust().remove(0), secrets.get("ca").await);
        // The test is the program here, and the rotation ends only once it has read its new trust.
        let command = format!("rotate-ca {class} --within 2s");
        let reading = until("the old CA to go", async || {
            !volume.trust().contains(&stolen)
        });
        assert_eq!(tokio::join!(plugin::run(&command), reading).0.0, 0);
        let is_pruned = |it: &Value| it["data"].as_object().unwrap().len() == 2;
        let (trust, after) = (
            volume.trust(),
            secrets.until("ca", "to be pruned", is_pruned).await,
        );

        secrets.restore(&before).await;
        let lost = scene.sandbox.until_class(&class, "CaLost").await;
        let object = scene.sandbox.cluster.all(CLASS).get(&class).await;
        until_class_is_told(&scene, &object, "CaLost").await;
        scene
            .sandbox
            .event(
                &pod,
                "RenewalFailed",
                &["the old files stay", "has retired"],
            )
            .await;
        assert_eq!(volume.trust(), trust);
        assert_eq!(secrets.get("ca").await["data"], before["data"]);
        assert_eq!(object["status"]["rotation"]["phase"], "Complete");
        Self {
            scene,
            class,
            volume,
            backups: [before, after],
            message: text(&lost["message"]).to_owned(),
        }
    }

    async fn mount(&self) -> Volume {
        self.scene.sandbox.until_class(&self.class, "Serving").await;
        self.scene
            .inline(&[("class", &self.class)])
            .await
            .1
            .publish()
            .await
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_retired_ca_is_not_served_until_a_newer_backup_or_a_new_ca_replaces_it() {
    let it = RolledBack::new().await;
    let (secrets, current) = (it.scene.sandbox.objects(SECRET), it.volume.trust());
    secrets.restore(&it.backups[1]).await;
    assert_eq!(it.mount().await.trust(), current);

    secrets.restore(&it.backups[0]).await;
    it.scene.sandbox.until_class(&it.class, "CaLost").await;
    assert_eq!(
        plugin::run(&format!("rotate-ca {} --no-wait", it.class))
            .await
            .0,
        0
    );
    let fresh = it.mount().await.trust();
    assert!(fresh.len() == 1 && fresh != current);
    assert_ne!(secrets.get("ca").await["data"], it.backups[0]["data"]);
    until("the new CA", async || it.volume.trust() == fresh).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_retired_ca_can_be_accepted_and_the_old_request_then_stays_done() {
    let it = RolledBack::new().await;
    let current = it.volume.trust();
    run_advice(&it.message);
    let trust = it.mount().await.trust();
    assert!(trust.len() == 1 && trust != current);
    until("the old CA", async || it.volume.trust() == trust).await;
    let secret = it.scene.sandbox.objects(SECRET).get("ca").await;
    assert_eq!(secret["data"], it.backups[0]["data"]);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_supplied_ca_that_comes_back_is_served_with_an_event() {
    let scene = Scene::new().await;
    let (sandbox, classes) = (&scene.sandbox, scene.sandbox.cluster.all(CLASS));
    let class = sandbox.class(sandbox.auto_tls(false)).await;
    let (old, new) = (Ca::new("old", 365), Ca::new("new", 365));
    let mut object = Value::Null;
    for ca in [&old, &new, &old] {
        let keys = json!({"0.ca.crt": ca.certificate, "0.ca.key": ca.key});
        sandbox.put_secret("ca", json!({}), keys).await;
        let last = object["status"]["cas"].take();
        object = classes
            .until(&class, "to note it", |it| it["status"]["cas"] != last)
            .await;
    }
    until_class_is_told(&scene, &object, "RetiredCaReturned").await;
    sandbox.until_class(&class, "Serving").await;
}
