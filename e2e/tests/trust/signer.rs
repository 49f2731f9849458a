//! What a class signs for the kubelet, and what it publishes.

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    PodSpec, Records, Sandbox, eventually,
    kinds::{
        CLASS, CLUSTER_TRUST_BUNDLE, CONFIG_MAP, POD_CERTIFICATE_REQUEST, POLICY, POLICY_BINDING,
    },
    name,
    openssl::Ca,
    plugin,
    pod_certificate::{answer, request, signing_class, source, trust, until_signer},
    text, until,
    vault::Vault,
};
use keyrail_pki::Certificate;
use serde_json::{Value, json};

use crate::certificates;

const TLS: &str =
    "-cert tls.crt -cert_chain tls.crt -key tls.key -CAfile ca.crt -verify_return_error";
const KEY_TYPES: [&str; 6] = [
    "RSA3072",
    "RSA4096",
    "ECDSAP256",
    "ECDSAP384",
    "ECDSAP521",
    "ED25519",
];
const LONGEST: u32 = 7_862_400;

fn leaf(sandbox: &Sandbox, pod: &Value) -> Certificate {
    certificates(&sandbox.exec(pod, "cat /tls/tls.crt").unwrap()).remove(0)
}

async fn run(sandbox: &Sandbox, pod: PodSpec) -> Value {
    sandbox.until_ready(&sandbox.create(pod).await).await
}

/// Sends a request in the kubelet's place, and waits for its answer.
async fn answered(sandbox: &Sandbox, name: &str, request: Value) -> Value {
    let requests = sandbox.objects(POD_CERTIFICATE_REQUEST);
    requests.create(name, request).await;
    requests
        .until(name, "to be answered", |it| !answer(it).is_empty())
        .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_projected_volume_talks_mutual_tls_with_a_csi_volume_and_has_no_other_names() {
    let sandbox = Sandbox::new().await;
    let policy = json!({"spiffeTrustDomain": "example.org", "dnsNames": ["*.example.org"]});
    let class = signing_class(&sandbox, json!({"policy": policy})).await;
    until_signer(&sandbox, &class, "Signing").await;
    let asked = [
        ("secrets.stackable.tech/scope", "service=web,node"),
        ("keyrail.dev/dns-names", "www.example.org"),
        ("keyrail.dev/short-names", "true"),
    ];
    let serve = format!("cd /tls; openssl s_server -accept 8443 -www -Verify 2 {TLS}");
    let server = PodSpec::new("server")
        .annotated(asked.into_iter().collect())
        .projecting([source(&class, "tls", "ECDSAP256", 86400), trust(&class)]);
    let defaults = [
        ("class", &*class),
        ("keyrail.dev/subject", "service-account"),
        ("keyrail.dev/spiffe", "true"),
    ];
    let client = PodSpec::new("client").inline("tls", &[&defaults[..], &asked].concat());
    let (server, client) =
        tokio::join!(run(&sandbox, server.running(&serve)), run(&sandbox, client));

    let (namespace, address) = (&sandbox.namespace, text(&server["status"]["podIP"]));
    let call = format!(
        "cd /tls; printf 'GET / HTTP/1.0\\r\\n\\r\\n' \
         | openssl s_client -quiet -connect {address}:8443 -verify_hostname web.{namespace}.svc {TLS}"
    );
    let page = eventually("a handshake", async || sandbox.exec(&client, &call)).await;
    assert!(page.contains(&format!("CN={namespace}:default")), "{page}");

    let (projected, mounted) = (leaf(&sandbox, &server), leaf(&sandbox, &client));
    assert_eq!(
        (projected.subject(), projected.names()),
        (mounted.subject(), mounted.names())
    );
    let record = Records::of(&server, "issued").await;
    assert_eq!(record["certificate"]["sha256"], projected.sha256());
    assert_eq!([&record["volume"], &record["node"]], ["tls", "node1"]);
    let requests = sandbox.objects(POD_CERTIFICATE_REQUEST).list().await;
    assert_eq!(record["podCertificateRequest"], name(&requests[0]));
    let (status, said) = plugin::run(&format!("explain server -n {namespace}")).await;
    assert_eq!(status, 0, "{said}");

    // The API server lets a node ask for these, although no Pod's spec does.
    let mut longer = request(&sandbox, &server, &class).await;
    longer["spec"]["maxExpirationSeconds"] = LONGEST.into();
    for (name, request) in [
        ("longer", longer),
        ("other-class", request(&sandbox, &server, "tls").await),
        ("no-source", request(&sandbox, &client, &class).await),
    ] {
        assert_eq!(
            answer(&answered(&sandbox, name, request).await),
            "Denied",
            "{name}"
        );
    }
    assert_eq!(Records::of(&client, "refused").await["reason"], "Forbidden");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn every_key_type_and_lifetime_is_accepted() {
    let sandbox = Sandbox::new().await;
    let auto_tls = json!({"maxCertificateLifetime": "91d"});
    let class = signing_class(&sandbox, json!({"backend": {"autoTls": auto_tls}})).await;
    until_signer(&sandbox, &class, "Signing").await;
    let sources = KEY_TYPES.map(|it| source(&class, it, it, LONGEST));
    let pod = run(
        &sandbox,
        PodSpec::new("web").projecting(sources.into_iter().chain([trust(&class)])),
    )
    .await;
    let check = format!(
        "cd /tls; for it in {}; do openssl verify -x509_strict -purpose sslclient -CAfile ca.crt $it.crt; \
         test \"$(openssl pkey -in $it.key -pubout)\" = \"$(openssl x509 -in $it.crt -noout -pubkey)\"; done",
        KEY_TYPES.join(" ")
    );
    assert_eq!(
        sandbox.exec(&pod, &check).unwrap().matches(": OK").count(),
        KEY_TYPES.len()
    );

    let mut chance = fastrand::Rng::with_seed(18);
    let edges = [3600, 3601, 3719, 3720, 3721, 86400, LONGEST - 1, LONGEST];
    for seconds in edges
        .into_iter()
        .chain((0..24).map(|_| chance.u32(3600..LONGEST)))
    {
        let mut request = request(&sandbox, &pod, &class).await;
        request["spec"]["maxExpirationSeconds"] = seconds.into();
        let status = &answered(&sandbox, &format!("for-{seconds}"), request).await["status"];
        let leaf = &certificates(text(&status["certificateChain"]))[0];
        let lifetime = leaf.not_after().duration_since(leaf.not_before());
        assert_eq!(lifetime.as_secs(), i64::from(seconds));
        assert!(leaf.not_before() < Timestamp::now() - SignedDuration::from_mins(1));
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_bundle_follows_the_class_and_a_successor_waits_for_kubelets_to_have_it() {
    let sandbox = Sandbox::new().await;
    let root = Ca::new("root", 30);
    let class = signing_class(&sandbox, json!({})).await;
    until_signer(&sandbox, &class, "Signing").await;
    let pod = run(
        &sandbox,
        PodSpec::new("web").projecting([source(&class, "tls", "ED25519", 86400)]),
    )
    .await;

    // The API server would refuse a bundle with the Pod's certificate in it, or with that serial.
    let negative = Ca::with("-newkey ed25519 -subj /CN=negative -set_serial -5", None).certificate;
    let mixed = root.certificate.clone() + &leaf(&sandbox, &pod).to_pem() + &negative;
    sandbox
        .objects(CONFIG_MAP)
        .create("roots", json!({"data": {"ca.crt": mixed}}))
        .await;
    let roots = json!([{"configMap": {"namespace": sandbox.namespace, "name": "roots"}}]);
    let (classes, bundles) = (
        sandbox.cluster.all(CLASS),
        sandbox.cluster.all(CLUSTER_TRUST_BUNDLE),
    );
    classes
        .patch(
            &class,
            json!({"spec": {"backend": {"autoTls": {"additionalTrustRoots": roots}}}}),
        )
        .await;
    until_signer(&sandbox, &class, "TrustRootSkipped").await;
    let bundle = format!("keyrail.dev:{class}:bundle");
    let has =
        |count| move |it: &Value| certificates(text(&it["spec"]["trustBundle"])).len() == count;
    let published = bundles.until(&bundle, "to have the root", has(2)).await;
    assert!(text(&published["spec"]["trustBundle"]).ends_with(&root.certificate));

    let asked = Timestamp::now();
    sandbox.begin_rotation(&class, "2s").await;
    bundles
        .until(&bundle, "to have the successor", has(3))
        .await;
    let warning = sandbox.event(&pod, "RestartNeeded", &["volume tls"]).await;
    let signs_from: Timestamp = warning.rsplit(' ').next().unwrap().parse().unwrap();
    assert!(
        signs_from.duration_since(asked).as_secs() >= 299,
        "{warning}"
    );
    // The old CA has less than Kubernetes' least lifetime left, so a renewal waits.
    until_signer(&sandbox, &class, "LifetimeTooShort").await;
    let renewal = request(&sandbox, &pod, &class).await;
    sandbox
        .objects(POD_CERTIFICATE_REQUEST)
        .create("renewal", renewal)
        .await;
    plugin::until_first_line_has(&format!("web -n {}", sandbox.namespace), "CA's successor").await;
    let subject = format!("pod/{}/web", sandbox.namespace);
    plugin::until_doctor_finds(&subject, "CA's successor").await;

    classes
        .patch(
            &class,
            json!({"spec": {"podCertificates": {"enabled": false}}}),
        )
        .await;
    bundles.until_gone(&bundle).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_class_under_vault_signs_with_its_intermediate_and_publishes_the_root() {
    let sandbox = Sandbox::new().await;
    let vault = Vault::start(&sandbox).await;
    let class = sandbox
        .quick_class(json!({"ca": {"autoGenerate": false, "vault": vault.spec()}}))
        .await;
    let enabled = json!({"spec": {"podCertificates": {"enabled": true}}});
    sandbox.cluster.all(CLASS).patch(&class, enabled).await;
    until_signer(&sandbox, &class, "Signing").await;
    let sources = [source(&class, "tls", "ECDSAP256", LONGEST), trust(&class)];
    let pod = run(&sandbox, PodSpec::new("web").projecting(sources)).await;

    let read = |file| certificates(&sandbox.exec(&pod, &format!("cat /tls/{file}")).unwrap());
    assert_eq!(read("ca.crt"), [vault.root().await]);
    assert!(matches!(&read("tls.crt")[..], [leaf, ca] if leaf.not_after() <= ca.not_after()));
    sandbox
        .exec(
            &pod,
            "cd /tls; openssl verify -CAfile ca.crt -untrusted tls.crt tls.crt",
        )
        .unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_cluster_trust_bundle_that_is_refused_is_trouble_until_it_is_written() {
    let sandbox = Sandbox::new().await;
    let (old, new) = (Ca::new("old", 2), Ca::new("new", 300));
    let supplied = json!({"0.ca.crt": old.certificate, "0.ca.key": old.key});
    sandbox.put_secret("ca", Value::Null, supplied).await;
    let mut spec = sandbox.auto_tls(false);
    spec["podCertificates"] = json!({"enabled": true});
    let class = sandbox.class(spec).await;
    let (bundles, bundle) = (
        sandbox.cluster.all(CLUSTER_TRUST_BUNDLE),
        format!("keyrail.dev:{class}:bundle"),
    );
    bundles.until(&bundle, "to be written", |_| true).await;

    let rule = json!({
        "apiGroups": ["certificates.k8s.io"], "apiVersions": ["*"], "operations": ["UPDATE"],
        "resources": ["clustertrustbundles"], "resourceNames": [bundle],
    });
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false", "message": "frozen"}]});
    sandbox
        .create_cluster_wide(POLICY, &class, json!({"spec": policy}))
        .await;
    let binding = json!({"policyName": class, "validationActions": ["Deny"]});
    sandbox
        .create_cluster_wide(POLICY_BINDING, &class, json!({"spec": binding}))
        .await;
    until("the policy", async || {
        bundles.try_patch(&bundle, json!({})).await.is_err()
    })
    .await;

    sandbox.put_secret("ca", Value::Null, json!({"1.ca.crt": new.certificate, "1.ca.key": new.key, "0.ca.crt": old.certificate, "0.ca.key": old.key})).await;
    until_signer(&sandbox, &class, "WriteFailed").await;
    plugin::until_doctor_finds(&format!("secretclass/{class}"), "frozen").await;
    sandbox.cluster.all(POLICY_BINDING).delete(&class).await;
    until_signer(&sandbox, &class, "Signing").await;
    assert!(text(&bundles.get(&bundle).await["spec"]["trustBundle"]).contains(&new.certificate));
}
