//! kerberosKeytab, against MIT's KDC and kadmind.

use std::{fs, net::TcpListener, time::Duration};

use keyrail_bus::{Identity, credentials};
use keyrail_e2e::{
    NODE1_IP, PodSpec, Records, SYSTEM, Sandbox, Volume, Workload, eventually,
    kinds::{CLASS, SECRET},
    name, promptly,
    realm::{ADMIN, Kdc, REALM, assert_works, entries, free_port},
    text, until,
};
use keyrail_kerberos::{Keytab, Principal};
use keyrail_messages::keytabs::{Access, Database, MakeKeytab};
use serde_json::{Value, json};

use crate::{Scene, realm};

/// A KDC, and a class for it after `change`.
async fn scene(change: impl FnOnce(&mut Value)) -> (Scene, Kdc) {
    let sandbox = Sandbox::new().await;
    let kdc = Kdc::start(&sandbox).await;
    let mut settings = kdc.settings.clone();
    change(&mut settings);
    (
        Scene::new(sandbox, json!({"kerberosKeytab": settings})).await,
        kdc,
    )
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn every_scope_passes_kinit_and_twenty_pods_share_a_principal() {
    let (scene, _kdc) = scene(|_| {}).await;
    realm::a_nodes_principal_is_one_namespaces_until_the_class_names_both(&scene).await;
    realm::every_scope_works_on_a_dual_stack_node(&scene).await;
    realm::twenty_pods_share_a_new_principal(&scene).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_machines_own_key_needs_its_service_listed() {
    let (scene, kdc) = scene(|_| {}).await;
    // As when a web server is set up: its keys go into a keytab on the machine.
    let intranet = "HTTP/intranet.example.com";
    kdc.servers
        .run(&["kadmin.local", "add_principal", "-randkey", intranet])
        .await;
    kdc.servers
        .run(&["kadmin.local", "ktadd", "-k", "machine", intranet])
        .await;
    let host = format!("host/{}", scene.node.name);
    for (service, scope, principal) in [
        ("host", "node", &*host),
        ("HTTP", "listener-volume=listener", intranet),
    ] {
        let options = [("scope", scope), ("kerberos.service.names", service)];
        let options = scene.options(&options);
        let pod = PodSpec::new(service.to_lowercase())
            .with_listener()
            .inline("data", &options);
        let (pod, mount) = scene.place(pod).await;
        scene
            .sandbox
            .give_addresses(&pod, &["intranet.example.com"])
            .await;
        let call = mount.begin();
        scene
            .sandbox
            .event(&pod, "NotAllowed", &[principal, "a machine's own"])
            .await;
        assert!(!mount.volume.0.exists());
        scene
            .sandbox
            .allow_as_told(&pod, &["allowedServiceNames"])
            .await;
        call.await.unwrap().unwrap();
        assert_eq!(entries(&mount.volume)[0].0, principal);
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_real_pod_gets_its_keytab_while_the_first_of_two_kdcs_is_down() {
    let (scene, kdc) = scene(|class| {
        class["additionalKdcs"] = json!([class["kdc"]]);
        class["kdc"] = format!("{NODE1_IP}:{}", free_port()).into();
    })
    .await;
    // A principal that was there before keeps its keys.
    let principals = ["nn", "HTTP"].map(|service| format!("{service}/{}", scene.service("hdfs")));
    kdc.servers
        .run(&[
            "kadmin.local",
            "add_principal",
            "-randkey",
            "-kvno",
            "7",
            &principals[0],
        ])
        .await;
    let options = scene.options(&[
        ("scope", "service=hdfs"),
        ("kerberos.service.names", "nn, HTTP"),
    ]);
    let pod = scene
        .sandbox
        .create(PodSpec::new("real").inline("data", &options))
        .await;
    scene.sandbox.until_ready(&pod).await;
    let volume = Volume::of(&pod, "data");
    assert_works(&volume, &principals);
    assert_eq!(entries(&volume)[0].1, 7);
    let [nn, http] = principals.each_ref().map(|it| format!("{it}@{REALM}"));
    assert_eq!(
        Records::of(&pod, "issued").await["principals"],
        json!([http, nn])
    );

    scene
        .change_class(
            json!({"kerberosKeytab": {"extraKrb5Conf": "[libdefaults]\nforwardable = true"}}),
        )
        .await;
    let has_setting = async || {
        scene
            .sandbox
            .exec(&pod, "grep 'forwardable = true' /data/krb5.conf")
            .is_ok()
    };
    until("the setting to reach the Pod", has_setting).await;
    assert_works(&volume, &principals);

    let logs = Workload::new(&scene.sandbox.cluster, "keytab-maker")
        .logs()
        .await;
    let admin_keytab = scene.sandbox.objects(SECRET).get("admin").await;
    assert!(
        logs.contains(&principals[1])
            && !logs.contains(&text(&admin_keytab["data"]["keytab"])[..8])
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_fault_of_a_class_is_named_until_it_is_mended() {
    let (scene, kdc) = scene(|class| class["adminKeytabSecret"]["name"] = "absent".into()).await;
    let (_, public) = scene
        .inline(
            "public",
            &[("scope", "node"), ("provision-parts", "public")],
        )
        .await;
    assert_eq!(public.publish().await.listing(), ["krb5.conf"]);
    let (pod, mount) = scene.inline("waiting", &[("scope", "service=web")]).await;
    let call = mount.begin();
    scene
        .sandbox
        .event(
            &pod,
            "WaitingForSecret",
            &["absent", "adminKeytabSecret", "does not exist"],
        )
        .await;
    let is_unready =
        |class: &Value| class["status"]["conditions"][0]["reason"] == "WaitingForSecret";
    scene
        .sandbox
        .cluster
        .all(CLASS)
        .until(&scene.class, "to say so", is_unready)
        .await;
    for (field, value, reason, words) in [
        (
            "adminPrincipal",
            "nobody".to_owned(),
            "WaitingForSecret",
            "no key for nobody@MIT.TEST",
        ),
        (
            "adminPrincipal",
            "powerless".to_owned(),
            "KerberosFailed",
            "kadm5.acl",
        ),
        (
            "kdc",
            format!("{NODE1_IP}:{}", free_port()),
            "KerberosFailed",
            "Cannot contact any KDC",
        ),
        (
            "kdc",
            "two words".to_owned(),
            "InvalidClass",
            "kdc is \"two words\"",
        ),
    ] {
        let mut settings = kdc.settings.clone();
        settings[field] = value.into();
        scene
            .change_class(json!({"kerberosKeytab": settings}))
            .await;
        scene.sandbox.event(&pod, reason, &[words]).await;
    }
    scene
        .change_class(json!({"kerberosKeytab": kdc.settings}))
        .await;
    call.await.unwrap().unwrap();
    assert_works(&mount.volume, &[format!("HTTP/{}", scene.service("web"))]);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_gets_no_principal_that_is_not_for_pods() {
    let (scene, kdc) =
        scene(|class| class["allowedServiceNames"] = json!(["HTTP", "krbtgt"])).await;
    for (service, host, words) in [
        ("host", "a.example.com", "allowedServiceNames"),
        ("krbtgt", REALM, "never given to Pods"),
        ("HTTP", "a;getprinc", "a principal's host"),
    ] {
        let options = [
            ("scope", "listener-volume=listener"),
            ("kerberos.service.names", service),
        ];
        let pod = PodSpec::new(service.to_lowercase())
            .with_listener()
            .inline("data", &scene.options(&options));
        let (pod, mount) = scene.place(pod).await;
        scene.sandbox.give_addresses(&pod, &[host]).await;
        let refusal = mount.try_publish().await.unwrap_err();
        assert!(refusal.message().contains(words), "{refusal}");
    }
    let principals = kdc.servers.run(&["kadmin.local", "list_principals"]).await;
    assert!(
        principals.contains(ADMIN)
            && !principals.contains("HTTP/")
            && !principals.contains("host/")
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_silent_kdc_holds_up_no_other_class_and_no_deletion() {
    let silent = TcpListener::bind((NODE1_IP, 0)).unwrap();
    let (scene, kdc) =
        scene(|class| class["kdc"] = silent.local_addr().unwrap().to_string().into()).await;
    let (pod, stuck) = scene
        .inline(
            "stuck",
            &[("scope", "node"), ("kerberos.service.names", "a,b,c,d,e")],
        )
        .await;
    let call = stuck.begin();
    scene.sandbox.event(&pod, "WaitingForKdc", &[REALM]).await;

    let working = scene
        .sandbox
        .class(json!({"backend": {"kerberosKeytab": kdc.settings}}))
        .await;
    let (_, keytab) = scene
        .inline("keytab", &[("class", &working), ("scope", "service=web")])
        .await;
    assert_works(
        &keytab.publish().await,
        &[format!("HTTP/{}", scene.service("web"))],
    );
    scene
        .inline("tls", &[("class", "tls")])
        .await
        .1
        .publish()
        .await
        .check()
        .unwrap();
    assert!(!call.is_finished());

    scene.sandbox.pods().delete(name(&pod)).await;
    promptly("the deleting Pod", call)
        .await
        .unwrap()
        .unwrap_err();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_keytab_maker_answers_only_with_the_issuers_pass() {
    let (cluster, directory) = (
        keyrail_e2e::Cluster::as_admin().await,
        tempfile::tempdir().unwrap(),
    );
    cluster
        .copy_secret(SYSTEM, "bus-issuer", directory.path())
        .await;
    let bus = keyrail_e2e::bus::connect(&cluster, Identity::Issuer, directory.path()).await;
    let (realm, kadmin) = (REALM.parse().unwrap(), NODE1_IP.parse().unwrap());
    let (admin, database) = (
        Principal::typed(ADMIN, &realm).unwrap(),
        Database::Mit { kadmin },
    );
    let access = Access {
        realm,
        kdcs: Vec::new(),
        admin,
        admin_keytab: Keytab::default(),
        database,
    };
    let ask = async || {
        let question = MakeKeytab {
            pass: bus.pass()?,
            access: access.clone(),
            accounts: Vec::new(),
        };
        Ok(bus
            .ask_sealed(&question, Duration::from_secs(2))
            .await?
            .into_result())
    };
    assert_eq!(eventually("an answer", ask).await, Ok(Keytab::default()));
    for pass in ["", "outdated"] {
        fs::write(directory.path().join(credentials::PASS), pass).unwrap();
        assert!(
            eventually("an answer", ask)
                .await
                .unwrap_err()
                .message
                .contains("does not know the issuer's pass")
        );
    }
}
