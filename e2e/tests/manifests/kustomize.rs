//! Rules that hold for all of the manifests.

use keyrail_e2e::{
    manifests::{objects, overlay, relative, render, workloads},
    name, text,
};
use serde_json::{Value, json};

use crate::components;

/// The base, with every component but those named.
fn all_but(left_out: &[&str]) -> Vec<Value> {
    let all = components();
    let kept = all.iter().map(String::as_str);
    let kept: Vec<_> = kept.filter(|it| !left_out.contains(it)).collect();
    objects(&render(overlay("base", &kept)))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn an_overlay_renames_the_nats_image_by_its_full_or_its_short_name() {
    let image = |name: &str| {
        let built = render(
            json!({"resources": [relative("base")], "images": [{"name": name, "newName": "mirror/nats"}]}),
        );
        let mut images = built
            .lines()
            .filter_map(|line| line.trim().strip_prefix("image: "));
        images
            .find_map(|image| Some(image.split_once("nats:")?.0.to_owned()))
            .unwrap()
    };
    assert_eq!(
        ["other", "nats", "docker.io/library/nats"].map(image),
        ["docker.io/library/", "mirror/", "mirror/"]
    );
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn every_pod_avoids_the_same_nodes_and_starts_under_the_start_up_taints() {
    let all = all_but(&["existing-nats"]);
    let csi_node = workloads(&all).find(|it| name(it) == "csi-node").unwrap();
    let affinity = &csi_node["spec"]["template"]["spec"]["affinity"];
    assert!(affinity.is_object());
    for workload in workloads(&all) {
        let mut pod = workload["spec"]["template"]["spec"].clone();
        let rules = pod["affinity"]["nodeAffinity"].as_object_mut().unwrap();
        let preference = rules.remove("preferredDuringSchedulingIgnoredDuringExecution");
        assert_eq!(pod["affinity"], *affinity, "{}", name(workload));
        let prefers_trusted = preference.is_some_and(|it| it.to_string().contains("trusted"))
            && items(&pod["tolerations"]).any(|it| it["key"] == "keyrail.dev/trusted");
        assert_eq!(
            prefers_trusted,
            workload["kind"] != "DaemonSet",
            "{}",
            name(workload)
        );
        for taint in [
            "keyrail.dev/not-ready",
            "startup-taint.cluster-autoscaler.kubernetes.io/keyrail-not-ready",
        ] {
            let tolerates = |it: &Value| it["key"].is_null() || it["key"] == taint;
            assert!(
                items(&pod["tolerations"]).any(tolerates),
                "{} under {taint}",
                name(workload)
            );
        }
    }
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn network_policies_open_each_port_by_its_number() {
    let all = all_but(&["existing-nats", "host-network", "node-authorizer"]);
    let policies = all.iter().filter(|it| it["kind"] == "NetworkPolicy");
    let open: Vec<_> = policies
        .flat_map(|it| items(&it["spec"]["ingress"]))
        .flat_map(|rule| items(&rule["ports"]))
        .map(|it| &it["port"])
        .collect();
    assert!(open.iter().all(|port| port.is_number()), "{open:?}");
    for workload in workloads(&all) {
        for port in items(&workload["spec"]["template"]["spec"]["containers"][0]["ports"]) {
            // Only the kubelet asks NATS's monitor, which has no authentication.
            assert_eq!(
                open.contains(&&port["containerPort"]),
                port["name"] != "monitor",
                "{port} of {}",
                name(workload)
            );
        }
    }
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_openshift_component_gives_every_account_one_security_context() {
    // OpenShift's API servers take no authorizer of ours.
    let all = all_but(&["existing-nats", "node-authorizer"]);
    let grants = all
        .iter()
        .filter(|it| it["kind"] == "RoleBinding" && name(it).starts_with("scc-"));
    for workload in workloads(&all) {
        let account = text(&workload["spec"]["template"]["spec"]["serviceAccountName"]);
        let granted: Vec<_> = grants
            .clone()
            .filter(|it| items(&it["subjects"]).any(|subject| subject["name"] == account))
            .map(name)
            .collect();
        let wanted = if ["csi-node", "workload-api"].contains(&account) {
            "scc-privileged"
        } else {
            "scc-nonroot"
        };
        assert_eq!(granted, [wanted], "{account}");
    }
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_small_overlay_has_one_of_each_server() {
    let all = objects(&render(overlay("overlays/small", &[])));
    let servers = workloads(&all).filter(|it| it["kind"] != "DaemonSet");
    let replicas: Vec<_> = servers.map(|it| it["spec"]["replicas"].as_u64()).collect();
    assert_eq!(replicas, [Some(1); 7]);
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_signer_only_overlay_has_nothing_on_the_nodes() {
    let rendered = render(overlay("overlays/signer-only", &[]));
    let all = objects(&rendered);
    let mut servers: Vec<_> = workloads(&all).map(name).collect();
    servers.sort_unstable();
    assert_eq!(
        servers,
        ["cluster-gate", "conversion-webhook", "issuer", "nats"]
    );
    for word in [
        "privileged",
        "hostPath",
        "CSIDriver",
        "kind: StorageClass",
        "name: csi-node",
    ] {
        assert!(!rendered.contains(word), "it has {word}");
    }
}
