//! Rules of GKE, EKS and OpenShift, as far as the dev cluster can imitate them.

use keyrail_e2e::{
    Cluster, FakeNode, PodSpec, SYSTEM, Sandbox, Workload,
    kinds::{DAEMON_SET, NAMESPACE, NODE, POD, POLICY, POLICY_BINDING},
    name, unique, until,
};
use kube::api::{Api, PostParams};
use serde_json::{Value, json};

/// Asks for a Pod without making it.
async fn admit(cluster: &Cluster, namespace: &str, spec: &Value) -> Result<(), String> {
    let pod: k8s_openapi::api::core::v1::Pod =
        serde_json::from_value(json!({"metadata": {"name": unique("trial")}, "spec": spec}))
            .unwrap();
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let pods = Api::namespaced(cluster.client.clone(), namespace);
    let outcome = pods.create(&dry_run, &pod).await;
    outcome.map(drop).map_err(|error| error.to_string())
}

async fn pod_spec(workload: &Workload) -> Value {
    workload.controllers().get(&workload.name).await["spec"]["template"]["spec"].take()
}

/// The dev cluster's API server has GKE's rule.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn critical_pods_have_the_quota_that_gke_demands() {
    let sandbox = Sandbox::new().await;
    let cluster = &sandbox.cluster;
    let critical = PodSpec::new("critical").with("priorityClassName", "system-node-critical");
    let refusal = admit(cluster, &sandbox.namespace, &critical.manifest["spec"]).await;
    assert!(refusal.unwrap_err().contains("insufficient quota"));

    for workload in Workload::all(cluster).await {
        let outcome = admit(cluster, SYSTEM, &pod_spec(&workload).await).await;
        assert_eq!(outcome, Ok(()), "{}", workload.name);
    }
}

/// Enforces `restricted`, and as OpenShift does, also for the drivers of inline volumes.
async fn restrict(sandbox: &Sandbox) {
    let here = &sandbox.namespace;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let namespaces = sandbox.cluster.all(NAMESPACE);
    namespaces
        .patch(here, json!({"metadata": {"labels": labels}}))
        .await;
    let policy = json!({
        "paramKind": {"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver"},
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": here}},
            "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        },
        "validations": [
            {"expression": "!has(object.spec.hostname)", "message": "the policy is in force"},
            {
                "expression": "!object.spec.?volumes.orValue([]).exists(it, has(it.csi) && it.csi.driver == params.metadata.name) \
                    || params.metadata.?labels[?'security.openshift.io/csi-ephemeral-volume-profile'].orValue('') == 'restricted'",
                "message": "the driver of an inline volume counts as privileged",
            },
        ],
    });
    let binding = json!({
        "policyName": here,
        "validationActions": ["Deny"],
        "paramRef": {"selector": {}, "parameterNotFoundAction": "Deny"},
    });
    for (kind, spec) in [(POLICY, policy), (POLICY_BINDING, binding)] {
        sandbox
            .create_cluster_wide(kind, here, json!({"spec": spec}))
            .await;
    }
    let (usual, marked) = (
        PodSpec::new("usual"),
        restricted("marked").with("hostname", "marked"),
    );
    for (pod, words) in [(usual, "restricted:latest"), (marked, "is in force")] {
        until(words, async || {
            let outcome = admit(&sandbox.cluster, here, &pod.manifest["spec"]).await;
            outcome.is_err_and(|refusal| refusal.contains(words))
        })
        .await;
    }
}

/// Its user and group are of the kind that OpenShift assigns.
fn restricted(name: &str) -> PodSpec {
    let id = 1_000_680_000;
    let context = json!({"runAsNonRoot": true, "runAsUser": id, "fsGroup": id, "seccompProfile": {"type": "RuntimeDefault"}});
    let mut pod = PodSpec::new(name).with("securityContext", context);
    pod.manifest["spec"]["containers"][0]["securityContext"] =
        json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    pod
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_restricted_pod_gets_every_kind_of_volume() {
    let sandbox = Sandbox::new().await;
    restrict(&sandbox).await;

    let pod = restricted("web")
        .inline("inline", &[])
        .claim("claimed", &[]);
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    sandbox
        .exec(&pod, "test -r /inline/tls.key -a -r /claimed/tls.key")
        .unwrap();

    let source = json!({"driver": keyrail_api::secrets_store::DRIVER, "readOnly": true});
    let outside = restricted("outside").volume("store", "csi", source);
    let outcome = admit(
        &sandbox.cluster,
        &sandbox.namespace,
        &outside.manifest["spec"],
    );
    assert_eq!(outcome.await, Ok(()));
}

/// OpenShift adds this change to csi-node's patch, before the policies see it.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_node_may_annotate_a_pod_whose_security_context_openshift_chooses_again() {
    let sandbox = Sandbox::new().await;
    let node = FakeNode::without_driver(&sandbox.cluster).await;
    let mut pod = PodSpec::new("web").on(&node.name);
    pod.manifest["metadata"]["annotations"] = json!({"openshift.io/scc": "anyuid"});
    sandbox.create(pod).await;

    let as_node = sandbox
        .cluster
        .kubeconfig(&sandbox.cluster.address(), Some(&node.api_token));
    let pods = Cluster::with(as_node).await.within(&sandbox.namespace, POD);
    let annotate = async |annotations: Value| {
        pods.try_patch("web", json!({"metadata": {"annotations": annotations}}))
            .await
    };
    annotate(json!({
        "keyrail.dev/mounted-at": "2026-01-01T00:00:00Z",
        "openshift.io/scc": "restricted-v2",
        "security.openshift.io/validated-scc-subject-type": "serviceaccount",
    }))
    .await
    .unwrap();
    let other = annotate(json!({"openshift.io/required-scc": "privileged"})).await;
    assert!(
        other
            .unwrap_err()
            .to_string()
            .contains("its own annotations")
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_pod_goes_to_a_node_that_cannot_run_it() {
    let sandbox = Sandbox::new().await;
    let kinds = [
        ("eks.amazonaws.com/compute-type", "fargate"),
        ("type", "virtual-kubelet"),
        ("kubernetes.io/arch", "s390x"),
    ];
    for (key, value) in kinds {
        let mut labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", "test": sandbox.namespace});
        labels[key] = value.into();
        let node = json!({"metadata": {"labels": labels}, "spec": {"unschedulable": true}});
        sandbox
            .create_cluster_wide(NODE, &unique(value), node)
            .await;
    }

    // A DaemonSet's status counts the nodes that its placement admits.
    let sets = sandbox.objects(DAEMON_SET);
    let create = async |name: &str, affinity: Value| {
        let mut template = PodSpec::new(name)
            .with("nodeSelector", json!({"test": sandbox.namespace}))
            .with("affinity", affinity)
            .with("tolerations", json!([{"operator": "Exists"}]))
            // No kubelet would confirm their end.
            .with("terminationGracePeriodSeconds", 0)
            .manifest;
        template["metadata"]["labels"] = json!({"name": name});
        let spec = json!({"selector": {"matchLabels": {"name": name}}, "template": template});
        sets.create(name, json!({"spec": spec})).await
    };
    let admitted = |set: &Value| set["status"]["desiredNumberScheduled"].as_u64();
    create("anywhere", Value::Null).await;
    sets.until("anywhere", "to see the nodes", |it| admitted(it) == Some(3))
        .await;

    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    let copy = create("copy", pod_spec(&csi_node).await["affinity"].take()).await;
    let is_seen = |it: &Value| it["status"]["observedGeneration"] == 1;
    let copy = sets.until(name(&copy), "to be seen", is_seen).await;
    assert_eq!(admitted(&copy), Some(0));
    let installed = csi_node.controllers().get("csi-node").await;
    assert_eq!(admitted(&installed), Some(2));
}
