//! Each file in `requests/` has a source, its request and our answers, as one release of Kubernetes
//! spells them. Only 1.34 runs in the dev cluster.

use keyrail_api::pod::{PodFacts, PodView};
use keyrail_issuance::{pod_certificate::Validity, policy::Policy};
use keyrail_pki::Certificate;
use keyrail_volume::{duration::DAY, keys, scope::Scope};
use kube::core::GroupVersionKind;
use serde_json::{from_value, json};

use super::*;
use crate::front::authorize::{check_can_have_secrets, on_node};

const RELEASES: [&str; 4] = [
    include_str!("requests/1.34.json"),
    include_str!("requests/1.35.json"),
    include_str!("requests/1.36.json"),
    include_str!("requests/1.37.json"),
];

/// A release's file, with a Pod that has its source.
fn scene(release: &str) -> Value {
    let mut scene: Value = serde_json::from_str(release).unwrap();
    let volume =
        json!({"name": "tls", "projected": {"sources": [{"podCertificate": scene["source"]}]}});
    scene["pod"] = json!({
        "metadata": {"namespace": "shop", "name": "web", "uid": "1", "annotations": scene["podAnnotations"]},
        "spec": {"nodeName": "node1", "serviceAccountName": "web", "volumes": [volume]},
        "status": {"phase": "Pending"},
    });
    scene
}

fn read(scene: &Value) -> (Option<Request>, Option<PodFacts>, ApiResource) {
    let (group, version) = scene["request"]["apiVersion"]
        .as_str()
        .unwrap()
        .split_once('/')
        .unwrap();
    let pod: PodView = from_value(scene["pod"].clone()).unwrap();
    (
        Request::if_open(from_value(scene["request"].clone()).unwrap()),
        pod.facts_for_issuer(),
        ApiResource::from_gvk(&GroupVersionKind::gvk(
            group,
            version,
            "PodCertificateRequest",
        )),
    )
}

#[test]
fn the_request_of_each_release_is_read_and_answered() {
    for scene in RELEASES.map(scene) {
        let (request, pod, resource) = read(&scene);
        let (request, now) = (request.unwrap(), "2026-01-01T00:00:00.5Z".parse().unwrap());
        let checked = Case::new(&request, pod.as_ref()).check(&resource).unwrap();
        let options = checked.options.into_options(&Policy::default());
        assert_eq!(options.scopes, [Scope::Service("web".to_owned())]);

        // OpenSSL made it, for the request's key.
        let leaf: Certificate = from_value(scene["issued"]["certificateChain"].clone()).unwrap();
        assert_eq!(checked.public_key, leaf.public_key());
        let signed = Signed {
            chain: vec![leaf],
            validity: Validity::plan(request.longest, DAY, None, now).unwrap(),
            warnings: Vec::new(),
        };
        assert_eq!(request.issued(&signed, now)["status"], scene["issued"]);
        let denial = request.denied(&Notice::new(Reason::Forbidden, "no"), now);
        assert_eq!(denial["status"], scene["denied"]);
    }
}

#[test]
fn an_answered_request_and_another_signers_are_left_alone() {
    let scene = scene(RELEASES[3]);
    let mut changed = [scene.clone(), scene.clone(), scene.clone()];
    changed[0]["request"]["status"] = scene["issued"].clone();
    changed[1]["request"]["status"] = scene["denied"].clone();
    changed[2]["request"]["spec"]["signerName"] = "example.org/tls".into();
    assert!(changed.iter().all(|scene| read(scene).0.is_none()));
}

#[test]
fn only_what_can_never_work_is_denied() {
    const ASKED: &str = "/request/spec/unverifiedUserAnnotations";
    const SOURCE: &str = "/pod/spec/volumes/0/projected/sources/0/podCertificate/userAnnotations";
    const ON_POD: &str = "/pod/metadata/annotations";
    const SPEC: &str = "/request/spec";
    let (old, new) = (RELEASES[0], RELEASES[3]);
    let in_both = |annotations: Value| vec![(ASKED, annotations.clone()), (SOURCE, annotations)];
    let field = |name, value: Value| vec![(name, value)];
    let (forbidden, invalid) = (
        "denied Forbidden",
        "denied InvalidUnverifiedUserAnnotations",
    );
    let spec = [
        "signerName",
        "nodeName",
        "serviceAccountName",
        "maxExpirationSeconds",
        "stubPKCS10Request",
    ];
    let [signer, node, account, seconds, key] = &spec.map(|name| format!("{SPEC}/{name}"));
    for (release, changes, expected) in [
        // What the Pod's spec does not ask for.
        (
            new,
            field(ASKED, json!({keys::SCOPE: "service=bank"})),
            forbidden,
        ),
        (new, field(ASKED, json!({})), forbidden),
        (old, field(signer, json!("keyrail.dev/other")), forbidden),
        (new, field(node, json!("node2")), forbidden),
        (new, field(account, json!("admin")), forbidden),
        (new, field(seconds, json!(7201)), forbidden),
        (new, field(seconds, json!(3600)), "signed"),
        (new, field("/pod/spec/volumes", json!([])), forbidden),
        (
            new,
            field(ON_POD, json!({"kubernetes.io/config.mirror": ""})),
            forbidden,
        ),
        (
            new,
            field("/pod/status/phase", json!("Succeeded")),
            forbidden,
        ),
        (new, field("/pod/status/phase", json!("Running")), "signed"),
        // Keys.
        (new, field(key, json!("AAAA")), "denied UnsupportedKeyType"),
        (new, field(key, json!(null)), "open ApiNotServed"),
        // Options.
        (new, in_both(json!({keys::SCOPE: "nodes"})), invalid),
        (new, in_both(json!({"example.org/team": "a"})), invalid),
        (new, field(ON_POD, json!({keys::SCOPE: "nodes"})), "signed"),
        (
            new,
            [
                in_both(json!({})),
                field(ON_POD, json!({keys::SCOPE: "pod"})),
            ]
            .concat(),
            "open InvalidOption",
        ),
        (
            old,
            field(ON_POD, json!({keys::SCOPE: "nodes"})),
            "open InvalidOption",
        ),
        (
            old,
            field(
                ON_POD,
                json!({"keyrail.dev/restart": "false", "keyrail.dev/mounted-at": "1"}),
            ),
            "signed",
        ),
        (
            old,
            field(ON_POD, json!({"keyrail.dev/scope": "pod"})),
            "signed UnknownOption",
        ),
    ] {
        let mut scene = scene(release);
        for (path, value) in &changes {
            *scene.pointer_mut(path).unwrap() = value.clone();
        }
        let (request, pod, resource) = read(&scene);
        let request = request.unwrap();
        let pod = on_node(pod.map(Arc::new), &request.node).ok();
        let pod = pod.filter(|it| check_can_have_secrets(it, Claimed::default()).is_ok());
        let outcome = match Case::new(&request, pod.as_deref()).check(&resource) {
            Ok(checked) => checked
                .warnings
                .iter()
                .fold("signed".to_owned(), |all, it| all + " " + &it.reason),
            Err(Unsigned::Denied(cause)) => format!("denied {}", cause.reason),
            Err(Unsigned::Open(cause)) => format!("open {}", cause.into_cause().reason),
        };
        assert_eq!(outcome, expected, "{changes:?}");
    }
}
