//! Stackable's manifests, with classes that have no policy.

use keyrail_e2e::{
    NODE1_IP, PodSpec, Sandbox, Volume,
    kinds::{CLAIM, CLASS, TRUST_STORE},
    migration::migrate,
    name, plugin,
    realm::{Kdc, assert_works},
    text, unique,
};
use serde_json::{Value, json};

struct Classes {
    search: String,
    kerberos: String,
}

impl Classes {
    /// A Pod with the three volumes that a product's operator writes.
    async fn create_pod(&self, sandbox: &Sandbox) -> Value {
        let scope = ("scope", "pod,node,service=hdfs");
        let pod = PodSpec::new(unique("hdfs"))
            .claim("tls", &[scope, ("format", "tls-pkcs12")])
            .claim("bind", &[("class", &self.search)])
            .claim(
                "kerberos",
                &[
                    ("class", &self.kerberos),
                    scope,
                    ("kerberos.service.names", "nn,HTTP"),
                ],
            );
        sandbox.create(pod).await
    }

    async fn run_pod(&self, sandbox: &Sandbox) -> Value {
        let pod = sandbox.until_ready(&self.create_pod(sandbox).await).await;
        let script = "test -s /tls/keystore.p12; cat /bind/user";
        assert_eq!(sandbox.exec(&pod, script).unwrap(), "stackable");
        let claim = sandbox
            .objects(CLAIM)
            .get(&format!("{}-kerberos", name(&pod)))
            .await;
        let hosts = [
            "node1",
            NODE1_IP,
            &format!("hdfs.{}.svc.cluster.local", sandbox.namespace),
        ];
        let principals =
            ["nn", "HTTP"].map(|service| hosts.map(|host| format!("{service}/{host}")));
        assert_works(
            &Volume::of(&pod, text(&claim["spec"]["volumeName"])),
            principals.as_flattened(),
        );
        pod
    }

    /// Opens the classes to all, as they are under secret-operator, or takes that back.
    async fn set_open(&self, sandbox: &Sandbox, is_open: bool) {
        let search = json!({"policy": is_open.then(|| json!({"namespaces": ["*"]}))});
        let kerberos =
            json!({"backend": {"kerberosKeytab": {"sharePrincipals": is_open.then_some(true)}}});
        for (class, spec) in [(&self.search, search), (&self.kerberos, kerberos)] {
            sandbox
                .cluster
                .all(CLASS)
                .patch(class, json!({"spec": spec}))
                .await;
            sandbox.until_class(class, "Serving").await;
        }
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn one_namespace_needs_no_policy_and_migrate_writes_that_of_several() {
    let (home, second, reader, intruder) = tokio::join!(
        Sandbox::new(),
        Sandbox::new(),
        Sandbox::new(),
        Sandbox::new()
    );
    let kdc = Kdc::start(&home).await;
    let search = json!({"searchNamespace": {"name": home.namespace}, "trustStoreConfigMapName": "kube-root-ca.crt"});
    let classes = Classes {
        search: home.class(json!({"backend": {"k8sSearch": search}})).await,
        kerberos: home
            .class(json!({"backend": {"kerberosKeytab": kdc.settings}}))
            .await,
    };
    home.put_source(&classes.search, json!({"user": "stackable"}))
        .await;
    classes.run_pod(&home).await;

    classes.set_open(&home, true).await;
    let running = classes.run_pod(&second).await;
    classes.set_open(&home, false).await;
    // Neither of these two has been served, so neither counts as a use.
    let waiting = PodSpec::new("intruder")
        .inline("bind", &[("class", &classes.search)])
        .inline(
            "kerberos",
            &[("class", &classes.kerberos), ("scope", "node")],
        );
    let waiting = intruder.create(waiting).await;
    for words in ["may not use", "has the key of HTTP/node1"] {
        intruder.event(&waiting, "NotAllowed", &[words]).await;
    }
    assert_eq!(
        second.exec(&running, "cat /bind/user").unwrap(),
        "stackable"
    );
    let stores = reader.objects(TRUST_STORE);
    stores
        .create(
            "trust",
            json!({"spec": {"secretClassName": classes.search}}),
        )
        .await;
    stores
        .until("trust", "to be refused", |it| {
            it["status"]["conditions"][0]["reason"] == "NotAllowed"
        })
        .await;

    for class in [&classes.search, &classes.kerberos] {
        plugin::until_doctor_finds(&format!("secretclass/{class}"), &second.namespace).await;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut users = [&home.namespace, &second.namespace];
    users.sort();
    migrate(&folder.path().join("cas.json"), "--yes").await;
    for (class, namespaces) in [
        (&classes.search, json!(users)),
        (&classes.kerberos, json!(["*", users[0], users[1]])),
    ] {
        let policy = home.cluster.all(CLASS).get(class).await["spec"]["policy"].take();
        assert_eq!(policy, json!({"namespaces": namespaces}));
    }
    tokio::join!(classes.run_pod(&home), classes.run_pod(&second));
}
