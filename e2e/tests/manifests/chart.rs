//! The chart's values.

use std::fs;

use keyrail_e2e::{
    manifests::{objects, template, workloads},
    name, text,
};
use serde_json::{Value, json};

use crate::camel_case;

fn render(mut values: Value) -> Vec<Value> {
    if values["image"]["registry"].is_null() {
        values["image"]["registry"] = "registry.example".into();
    }
    objects(&template("keyrail-system", &values).unwrap())
}

fn spec<'a>(all: &'a [Value], workload: &str) -> &'a Value {
    &workloads(all).find(|it| name(it) == workload).unwrap()["spec"]
}

fn container<'a>(all: &'a [Value], workload: &str) -> &'a Value {
    &spec(all, workload)["template"]["spec"]["containers"][0]
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_chart_has_the_workspaces_version() {
    let chart = &objects(&fs::read_to_string("../deploy/helm/keyrail/Chart.yaml").unwrap())[0];
    assert_eq!(chart["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(chart["appVersion"], env!("CARGO_PKG_VERSION"));
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn every_binary_takes_its_own_values() {
    let mut values = json!({
        "image": {"registry": "registry.example:5000/team/", "pullSecrets": ["plain", {"name": "usual"}]},
        "architectures": ["arm64"],
        "components": {"kerberos": true, "nodeAuthorizer": true, "secretsStore": true, "trustDistributor": true, "workloadApi": true},
    });
    let binaries: Vec<_> = fs::read_dir("../bins")
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|name| !name.starts_with("kubectl-"))
        .collect();
    for binary in &binaries {
        values[camel_case(binary)] = json!({
            "tag": format!("of-{binary}"),
            "resources": {"limits": {"memory": "3Gi"}},
            "tolerations": [{"key": binary}],
            "nodeSelector": {"pool": binary},
        });
    }
    let all = render(values);
    for binary in &binaries {
        let (pod, container) = (
            &spec(&all, binary)["template"]["spec"],
            container(&all, binary),
        );
        assert_eq!(
            container["image"],
            format!("registry.example:5000/team/keyrail/{binary}:of-{binary}")
        );
        assert_eq!(container["resources"]["limits"]["memory"], "3Gi");
        assert!(container["resources"]["requests"]["cpu"].is_string());
        let tolerations = pod["tolerations"].as_array().unwrap();
        assert!(tolerations.len() > 1 && tolerations.contains(&json!({"key": binary})));
        assert_eq!(pod["nodeSelector"]["pool"], **binary);
    }
    for workload in workloads(&all) {
        let pod = &workload["spec"]["template"]["spec"];
        assert_eq!(
            pod["imagePullSecrets"],
            json!([{"name": "plain"}, {"name": "usual"}])
        );
        assert!(pod["affinity"].to_string().contains(r#"["arm64"]"#));
    }
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn values_overrule_the_manifests_and_the_components() {
    let all = render(json!({
        "image": {"tag": "common"},
        "components": {"small": true, "postgresOperator": true},
        "tolerations": [{"key": "all"}],
        "kubeletDir": "/data/kubelet/",
        "issuer": {"replicas": 3, "env": {"KEYRAIL_NODE_RATE": 1_000_000, "KEYRAIL_DEFAULT_CLASS": false}},
        "restarter": {"replicas": 0},
        "clusterGate": {"env": {"KEYRAIL_POSTGRES_OPERATOR": "db/operator"}},
        "nats": {"image": {"repository": "mirror.example:5000/nats"}},
    }));
    let replicas = ["issuer", "restarter", "nats"].map(|it| spec(&all, it)["replicas"].as_u64());
    assert_eq!(replicas, [Some(3), Some(0), Some(1)]);
    assert!(text(&container(&all, "issuer")["image"]).ends_with("/issuer:common"));
    assert!(text(&container(&all, "nats")["image"]).starts_with("mirror.example:5000/nats:2."));
    let tolerations = spec(&all, "nats")["template"]["spec"]["tolerations"].as_array();
    assert!(tolerations.unwrap().contains(&json!({"key": "all"})));
    for (workload, variable, value) in [
        ("issuer", "KEYRAIL_NODE_RATE", "1000000"),
        ("issuer", "KEYRAIL_DEFAULT_CLASS", "false"),
        ("cluster-gate", "KEYRAIL_POSTGRES_OPERATOR", "db/operator"),
        ("csi-node", "KEYRAIL_KUBELET_DIR", "/data/kubelet"),
    ] {
        let variables = container(&all, workload)["env"].as_array().unwrap().iter();
        let values: Vec<_> = variables
            .filter(|it| it["name"] == variable)
            .map(|it| &it["value"])
            .collect();
        assert_eq!(values, [value]);
    }
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn a_namespace_that_reads_as_a_number_stays_text() {
    let values =
        json!({"image": {"registry": "registry.example"}, "components": {"kerberos": true}});
    let all = objects(&template("007", &values).unwrap());
    assert!(workloads(&all).all(|it| it["metadata"]["namespace"] == "007"));
    let conversions = all.iter().map(|it| &it["spec"]["conversion"]["webhook"]);
    let services: Vec<_> = conversions
        .filter_map(|it| it["clientConfig"]["service"].get("namespace"))
        .collect();
    assert_eq!(services, ["007"]);
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn a_wrong_value_is_refused_by_its_name() {
    for (mut values, words) in [
        (json!({"image": {"registry": ""}}), "set image.registry"),
        (
            json!({"image": {"registry": "https://r.example"}}),
            "registry",
        ),
        (json!({"image": {"tag": 1.1}}), "tag"),
        (
            json!({"components": {"secrets-store": true}}),
            "secrets-store",
        ),
        (
            json!({"components": {"openshift": true, "hostNetwork": true}}),
            "turn components.hostNetwork off",
        ),
        (json!({"secretNamespaces": ["shop"]}), "confinedIssuer"),
        (json!({"csiNode": {"replicas": 2}}), "replicas"),
        (json!({"issuer": {"replicaCount": 2}}), "replicaCount"),
        (json!({"kubeletDir": "var/lib/kubelet"}), "kubeletDir"),
        (
            json!({"components": {"autoscaling": true}, "issuer": {"replicas": 3}}),
            "components.autoscaling sets the replicas of issuer",
        ),
    ] {
        if values["image"]["registry"].is_null() {
            values["image"]["registry"] = "r.example".into();
        }
        let error = template("keyrail-system", &values).unwrap_err().to_string();
        let (_, said) = error.split_once("Error:").unwrap();
        assert!(said.contains(words), "{values}: {said}");
    }
}
