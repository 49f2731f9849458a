use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;

fn node(taints: Value) -> NodeFacts {
    let labels = [("pool", "db"), ("cores", "8")]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into();
    NodeFacts {
        name: "n1".to_owned(),
        labels,
        taints: serde_json::from_value(taints).unwrap(),
    }
}

fn supplier(name: &str, mut pod: Value) -> Supplier {
    pod["volumes"] =
        json!([{"name": "v", "hostPath": {"path": "/var/run/secrets-store-csi-providers/"}}]);
    pod["containers"] = json!([{"name": "c", "image": "images.azure.example/plugin:1"}]);
    let set = json!({"metadata": {"name": name, "namespace": "ns"}, "spec": {"selector": {}, "template": {"spec": pod}}});
    Supplier::of(&serde_json::from_value(set).unwrap()).unwrap()
}

#[test]
fn the_cause_of_a_gap_is_named() {
    let node = node(json!([
        {"key": "dedicated", "value": "db", "effect": "NoSchedule"},
        {"key": "soft", "effect": "PreferNoSchedule"},
        {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},
        {"key": STARTUP_TAINT, "effect": "NoSchedule"},
        {"key": AUTOSCALER_STARTUP_TAINT, "effect": "NoSchedule"},
    ]));
    let affinity = |term: Value| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}});
    let label = |key, operator, value| {
        affinity(
            json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}),
        )
    };
    let (tainted, left_out) = (
        "tolerate the taint dedicated=db:NoSchedule. Add",
        "leaves that node out",
    );
    for (pod, words) in [
        (json!({}), tainted),
        (
            json!({"tolerations": [{"key": "dedicated", "value": "web"}]}),
            tainted,
        ),
        (
            json!({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}),
            tainted,
        ),
        (
            json!({"tolerations": [{"key": "dedicated", "value": "db"}]}),
            "check its Pod",
        ),
        (
            json!({"tolerations": [{"operator": "Exists"}]}),
            "check its Pod",
        ),
        (json!({"nodeSelector": {"pool": "web"}}), left_out),
        (label("pool", "NotIn", "db"), left_out),
        (label("absent", "NotIn", "db"), tainted),
        (label("cores", "Gt", "8"), left_out),
        (label("cores", "Lt", "16"), tainted),
        (affinity(json!({})), left_out),
        (
            affinity(
                json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}),
            ),
            tainted,
        ),
    ] {
        let windows = supplier(
            "a-provider-aws-windows",
            json!({"nodeSelector": {"os": "windows"}}),
        );
        let gap = explain(
            Need::Provider("aws"),
            &node,
            [&windows, &supplier("csi-provider-aws", pod.clone())],
        );
        assert!(gap.to_string().contains(words), "{pod}: {gap}");
    }
}

#[test]
fn a_provider_is_known_by_a_whole_word_outside_the_registry() {
    let set = supplier("keyvault-csi-provider", json!({}));
    for (name, is_it) in [
        ("keyvault", true),
        ("plugin", true),
        ("vault", false),
        ("azure", false),
    ] {
        assert_eq!(set.supplies(Need::Provider(name)), is_it, "{name}");
    }
}

#[test]
fn a_drivers_daemon_set_is_no_provider_although_it_mounts_their_sockets() {
    let paths = [
        "/k/plugins_registry",
        "/k/plugins/a.csi.io",
        "/var/run/secrets-store-csi-providers",
    ];
    let pod = json!({"containers": [], "volumes": paths.map(|path| json!({"name": "v", "hostPath": {"path": path}}))});
    let set = json!({"metadata": {"name": "csi-node", "namespace": "ns"}, "spec": {"selector": {}, "template": {"spec": pod}}});
    let set = Supplier::of(&serde_json::from_value(set).unwrap()).unwrap();
    let node = node(json!([{"key": "gpu", "effect": "NoExecute"}]));
    assert!(
        explain(Need::Driver("a.csi.io"), &node, [&set])
            .to_string()
            .contains("ns/csi-node does not tolerate")
    );
    for other in [Need::Driver("b.csi.io"), Need::Provider("csi")] {
        assert_eq!(explain(other, &node, [&set]), Gap::NoDaemonSet);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_suggested_tolerations_close_the_gap(
        taints in prop::collection::vec(("[a-z]{1,3}", "true|no|[a-z0-9]{0,2}", "NoSchedule|NoExecute"), 1..4),
    ) {
        let node = node(taints.iter().map(|(key, value, effect)| json!({"key": key, "value": value, "effect": effect})).collect());
        let advice = explain(Need::Provider("p"), &node, [&supplier("p", json!({}))]).to_string();
        let pasted: Value = serde_saphyr::from_str(&format!("[{}]", advice.split_once("tolerations: ").unwrap().1)).unwrap();
        let mended = supplier("p", json!({"tolerations": pasted}));
        prop_assert!(mended.placement.admits(&node));
    }
}
