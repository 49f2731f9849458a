//! The chart gives the same objects as kustomize.

use std::collections::BTreeMap;

use keyrail_e2e::{
    manifests::{objects, overlay, render, template, workloads},
    name, text,
};
use serde_json::{Value, json};

use crate::{camel_case, components};

const NAMESPACE: &str = "elsewhere";

fn by_kustomize(components: &[&str]) -> Vec<Value> {
    let mut components = components.to_vec();
    if components.contains(&"kubelet-dir") && components.contains(&"secrets-store") {
        components.push("kubelet-dir/secrets-store");
    }
    let mut kustomization = overlay("overlays/example", &components);
    kustomization["namespace"] = NAMESPACE.into();
    // The example has named the base's images already.
    let image = |name| json!({"name": format!("keyrail/{name}"), "newName": format!("REGISTRY/keyrail/{name}"), "newTag": env!("CARGO_PKG_VERSION")});
    kustomization["images"] = [
        "keytab-maker",
        "node-authorizer",
        "store-sync",
        "trust-distributor",
        "workload-api",
    ]
    .map(image)
    .into();
    let mut all = objects(&render(kustomization));
    // The chart leaves the namespace to its user.
    all.retain(|it| it["kind"] != "Namespace");
    for object in &mut all {
        // `secrets-store` labels whatever is listed before it.
        if components.contains(&"secrets-store")
            && name(object).ends_with(".listeners.stackable.tech")
        {
            object["metadata"].as_object_mut().unwrap().remove("labels");
        }
        // kustomize takes these for namespaced, and the API server drops the field.
        if text(&object["kind"]).starts_with("ValidatingAdmissionPolicy") {
            object["metadata"]
                .as_object_mut()
                .unwrap()
                .remove("namespace");
        }
    }
    all
}

fn by_helm(components: &[&str]) -> Vec<Value> {
    let mut values = json!({"image": {"registry": "REGISTRY"}});
    for component in components {
        match *component {
            "kubelet-dir" => values["kubeletDir"] = "/var/lib/k0s/kubelet".into(),
            _ => values["components"][camel_case(component)] = true.into(),
        }
    }
    let mut all = objects(&template(NAMESPACE, &values).unwrap());
    for object in &mut all {
        if object["kind"] == "CustomResourceDefinition" {
            let annotations = object["metadata"]["annotations"].as_object_mut().unwrap();
            let policy = annotations.remove("helm.sh/resource-policy");
            assert_eq!(policy, Some("keep".into()), "{}", name(object));
        }
    }
    all
}

/// Each value by its path. It leaves out what means nothing to Kubernetes: the order of variables,
/// mounts and volumes, whether a RoleBinding spells out its own namespace, and the empty lines that
/// kustomize adds to an expression.
fn flatten(objects: Vec<Value>) -> BTreeMap<String, Value> {
    fn walk(path: String, value: Value, leaves: &mut BTreeMap<String, Value>) {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                for (key, value) in fields {
                    walk(format!("{path}.{key}"), value, leaves);
                }
            }
            Value::Array(mut items) if !items.is_empty() => {
                if [".env", ".volumeMounts", ".volumes"]
                    .iter()
                    .any(|list| path.ends_with(list))
                {
                    items.sort_by_key(|it| text(&it["name"]).to_owned());
                }
                for (index, item) in items.into_iter().enumerate() {
                    walk(format!("{path}[{index}]"), item, leaves);
                }
            }
            Value::String(code) if path.ends_with(".expression") && code.contains("\n\n") => {
                walk(path, code.replace("\n\n", "\n").into(), leaves);
            }
            leaf if path.starts_with("RoleBinding/")
                && path.contains(".subjects[")
                && leaf == NAMESPACE => {}
            leaf => assert_eq!(leaves.insert(path.clone(), leaf), None, "{path} is double"),
        }
    }
    let mut leaves = BTreeMap::new();
    for object in objects {
        let path = format!("{}/{}", text(&object["kind"]), name(&object));
        walk(path, object, &mut leaves);
    }
    leaves
}

fn assert_equal(components: &[&str]) {
    let wanted = by_kustomize(components);
    assert!(workloads(&wanted).count() >= 4);
    let (wanted, got) = (flatten(wanted), flatten(by_helm(components)));
    let differences: BTreeMap<_, _> = wanted
        .keys()
        .chain(got.keys())
        .map(|path| (path, (wanted.get(path), got.get(path))))
        .filter(|(_, (wanted, got))| wanted != got)
        .collect();
    assert!(
        differences.is_empty(),
        "with {components:?}, kustomize and the chart have {differences:#?}"
    );
    let left_behind = got
        .iter()
        .find(|(_, value)| value.to_string().contains("keyrail-system"));
    assert_eq!(left_behind, None, "with {components:?}");
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_chart_equals_the_base_and_each_component() {
    assert_equal(&[]);
    for component in components() {
        let needed = (component == "secret-sync").then_some("secrets-store");
        assert_equal(&Vec::from_iter(needed.into_iter().chain([&*component])));
    }
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_chart_equals_the_components_together() {
    let all = components();
    let mut all: Vec<_> = all.iter().map(String::as_str).collect();
    // The chart refuses it beside `host-network`.
    all.retain(|it| *it != "openshift");
    assert_equal(&all);
    // These two remove what others change.
    all.retain(|it| !["autoscaling", "existing-nats"].contains(it));
    assert_equal(&all);
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_chart_equals_the_signer_alone_and_with_what_goes_with_it() {
    assert_equal(&["signer-only"]);
    assert_equal(&[
        "openshift",
        "trust-distributor",
        "autoscaling",
        "signer-only",
    ]);
}
