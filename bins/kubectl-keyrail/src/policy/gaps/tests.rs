use keyrail_api::{pod::PodView, secret_class::SecretClass};
use keyrail_issuance::policy::ClassPatch;
use keyrail_kube::Key;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::object;

fn search() -> Value {
    json!({"k8sSearch": {"searchNamespace": {"name": "a"}}})
}

fn kerberos() -> Value {
    json!({"kerberosKeytab": {
        "realmName": "R", "kdc": "kdc", "admin": {"mit": {"kadminServer": "kdc"}},
        "adminKeytabSecret": {"namespace": "ns", "name": "admin"}, "adminPrincipal": "keyrail",
    }})
}

fn auto_tls() -> Value {
    json!({"autoTls": {"ca": {"secret": {"namespace": "ns", "name": "ca"}}}})
}

/// With the class `c`, and a Pod for each namespace, phase and option, whose listener is `address`.
fn survey(spec: Value, pods: &[(&str, &str, (&str, &str))], address: &str) -> Survey {
    let class: SecretClass = object(json!({"metadata": {"name": "c"}, "spec": spec}));
    let class = ClassPolicy::of(&class).unwrap();
    let mut survey = Survey::default();
    survey.classes.insert(class.name.clone(), class);
    for (namespace, phase, (key, value)) in pods {
        let mut options =
            json!({"secrets.stackable.tech/class": "c", "secrets.stackable.tech/scope": "node"});
        options[format!("secrets.stackable.tech/{key}")] = (*value).into();
        let pod: PodView = object(json!({
            "metadata": {"namespace": namespace, "name": "web", "uid": "1"},
            "spec": {
                "nodeName": format!("node-{namespace}"),
                "containers": [{"volumeMounts": [{"name": "data"}]}],
                "volumes": [
                    {"name": "data", "csi": {"driver": "secrets.stackable.tech", "volumeAttributes": options}},
                    {"name": "in", "persistentVolumeClaim": {"claimName": "in"}},
                ],
            },
            "status": {"phase": phase},
        }));
        survey.pods.extend(pod.facts());
        let ingress = json!({"address": address, "addressType": "Hostname", "ports": {}});
        let listeners =
            json!({"listeners": {"in": {"scope": "Cluster", "ingressAddresses": [ingress]}}});
        survey
            .listeners
            .insert(Key::new(namespace, "pod-1"), object(listeners));
    }
    survey
}

fn patches(survey: &Survey) -> Value {
    let patch = |gap: &Gap| match gap.addition.patch() {
        ClassPatch::Merge(mut patch) => patch["spec"].take(),
        ClassPatch::Json(steps) => steps,
    };
    Gaps::find(survey, ServedBy::AnyRelease)
        .of_classes()
        .map(patch)
        .collect()
}

#[test]
fn the_patches_allow_what_was_served_and_nothing_else() {
    let (node, listener) = (("scope", "node"), ("scope", "listener-volume=in"));
    let services = |names| ("kerberos.service.names", names);
    let two = |option| {
        vec![
            ("a", "Running", option),
            ("b", "Succeeded", option),
            ("c", "Pending", option),
        ]
    };
    let namespaces = |names: &[&str]| json!([{"policy": {"namespaces": names}}]);
    let none = json!([]);
    for (backend, policy, pods, address, expected) in [
        (
            search(),
            json!(null),
            two(node),
            "",
            namespaces(&["a", "b"]),
        ),
        (
            search(),
            json!({"namespaces": ["a"]}),
            two(node),
            "",
            none.clone(),
        ),
        (
            search(),
            json!(null),
            vec![("a", "Running", node)],
            "",
            none.clone(),
        ),
        (auto_tls(), json!(null), two(node), "", none.clone()),
        (
            auto_tls(),
            json!(null),
            two(listener),
            "lb.example.com",
            none.clone(),
        ),
        (
            auto_tls(),
            json!(null),
            two(listener),
            "db.bank.svc",
            none.clone(),
        ),
        (
            auto_tls(),
            json!(null),
            two(listener),
            "localhost",
            json!([{"policy": {"dnsNames": ["localhost"]}}]),
        ),
        (
            kerberos(),
            json!(null),
            vec![("a", "Running", node)],
            "",
            none.clone(),
        ),
        (
            kerberos(),
            json!(null),
            two(("scope", "service=web")),
            "",
            none.clone(),
        ),
        (
            kerberos(),
            json!(null),
            two(node),
            "",
            namespaces(&["*", "a", "b"]),
        ),
        (
            kerberos(),
            json!(null),
            two(listener),
            "lb.example.com",
            namespaces(&["*", "a", "b"]),
        ),
        (
            kerberos(),
            json!({"namespaces": ["a"]}),
            two(node),
            "",
            none.clone(),
        ),
        (
            kerberos(),
            json!({"namespaces": ["a", "b*"]}),
            two(node),
            "",
            json!([[{"op": "add", "path": "/spec/policy/namespaces/-", "value": "b"}]]),
        ),
        (
            kerberos(),
            json!(null),
            vec![
                ("a", "Running", services("host")),
                ("b", "Running", services("nn")),
            ],
            "",
            json!([{"backend": {"kerberosKeytab": {"allowedServiceNames": ["*", "host", "nn"]}}}]),
        ),
    ] {
        let spec = json!({"backend": backend, "policy": policy});
        assert_eq!(
            patches(&survey(spec.clone(), &pods, address)),
            expected,
            "{spec} {pods:?}"
        );
    }
}

#[test]
fn what_no_policy_allows_is_named_by_its_pod() {
    let spec = json!({"backend": search(), "policy": {"namespaces": ["*"]}});
    let pods = [
        ("a", "Running", ("scope", "")),
        ("b", "Running", ("scope", "")),
        ("c", "Running", ("scope", "service=db")),
        ("d", "Running", ("provision-part", "public")),
    ];
    let mut survey = survey(spec, &pods, "");
    let labels =
        json!({"secrets.stackable.tech/class": "c", "secrets.stackable.tech/service": "db"});
    let secret = object(json!({"name": "db", "labels": labels}));
    survey.secrets.insert("c".parse().unwrap(), vec![secret]);
    let found = Gaps::find(&survey, ServedBy::ThisRelease).of_volumes;
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| &it.subject)),
        ["pod/b/web", "pod/d/web"]
    );
    let fix = "kubectl -n a label secret db secrets.stackable.tech/service-";
    assert_eq!(found[0].fix.as_deref(), Some(fix));
}
