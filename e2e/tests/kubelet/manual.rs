//! What the manual and the components tell users to apply.

use std::{fs, process::Command};

use keyrail_e2e::{
    SYSTEM, Sandbox,
    kinds::SERVICE_ACCOUNT,
    kubectl,
    manifests::{objects, overlay, render},
    manual, name, output, text,
};
use serde_json::{Value, json};

fn examples() -> Vec<Value> {
    let pages = fs::read_dir("../docs").unwrap();
    let pages = pages.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    pages
        .chain(["README.md".to_owned()])
        .flat_map(|page| manual::examples(&page))
        .collect()
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn every_object_in_the_manual_is_accepted_and_its_pod_runs() {
    let (sandbox, directory) = (Sandbox::new().await, tempfile::tempdir().unwrap());
    let mut objects: Vec<_> = examples()
        .into_iter()
        .filter(|it| it["kind"].is_string() && it["metadata"].is_object())
        .collect();
    assert!(objects.len() >= 6);
    objects
        .iter_mut()
        .for_each(|object| object["metadata"]["namespace"] = sandbox.namespace.clone().into());
    // A Pod is refused without its ServiceAccount, also in a dry run.
    for account in objects.iter().filter(|it| it["kind"] == "ServiceAccount") {
        sandbox
            .objects(SERVICE_ACCOUNT)
            .create(name(account), json!({}))
            .await;
    }
    let list = directory.path().join("list.json");
    fs::write(
        &list,
        json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    )
    .unwrap();
    kubectl(&format!(
        "apply --server-side --dry-run=server -f {}",
        list.display()
    ))
    .unwrap();

    let mut pod = objects
        .into_iter()
        .find(|it| it["kind"] == "Pod" && it["spec"]["containers"][0]["image"] == "busybox")
        .unwrap();
    pod["spec"]["containers"][0]["image"] = "localhost/busybox:dev".into();
    pod["spec"]["terminationGracePeriodSeconds"] = 1.into();
    let pod = sandbox
        .until_ready(&sandbox.pods().create("web", pod).await)
        .await;
    sandbox
        .exec(&pod, "test -r /inline/tls.key -a -r /claimed/tls.key")
        .unwrap();
}

#[test]
fn every_class_in_the_manual_is_safe_to_copy() {
    let mut classes = examples();
    classes.retain(|it| it["kind"] == "SecretClass");
    assert!(classes.len() >= 6);
    for class in classes {
        let (policy, backend) = (&class["spec"]["policy"], &class["spec"]["backend"]);
        let namespaces = policy["namespaces"]
            .as_array()
            .filter(|_| policy["namespaceSelector"].is_null());
        let is_one_namespaces =
            namespaces.is_some_and(|all| all.len() == 1 && !all[0].to_string().contains('*'));
        // A name without `{namespace}` is the same for all that may use the class.
        let mut names = policy["dnsNames"].as_array().into_iter().flatten();
        let has_common_names = policy["unqualifiedNames"] == true
            || names.any(|it| !it.to_string().contains("{namespace}"));
        assert!(is_one_namespaces || !has_common_names, "{class}");
        // Whoever can read a CA's Secret can sign any name.
        for secret in [
            &backend["autoTls"]["ca"]["secret"],
            &backend["kerberosKeytab"]["adminKeytabSecret"],
        ] {
            assert!(secret.is_null() || secret["namespace"] == SYSTEM, "{class}");
        }
        // Listing a service gives out a machine's key of that name, and listing all gives them to all.
        let kerberos = &backend["kerberosKeytab"];
        assert!(
            kerberos["allowedServiceNames"].is_null() && kerberos["sharePrincipals"].is_null(),
            "{class}"
        );
    }
}

/// The dev overlay with `components` on top.
fn build(components: &[&str]) -> String {
    render(overlay("overlays/dev", components))
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_components_that_the_dev_cluster_lacks_build_and_are_accepted() {
    let built = build(&[
        "autoscaling",
        "existing-nats",
        "host-network",
        "kubelet-dir",
        "kubelet-dir/secrets-store",
        "openshift",
        "trusted-nodes",
        "unprivileged",
    ]);
    assert!(
        !built.contains("/var/lib/kubelet")
            && !built.contains("\nkind: StatefulSet")
            && !built.contains("privileged: true")
    );
    assert_eq!(
        built.matches("name: KEYRAIL_BUS_TLS").count(),
        built.matches("  keyrail.dev/bus-identity: ").count()
    );
    assert!(
        built.contains("node-restriction.kubernetes.io/keyrail: trusted")
            && built.contains("HorizontalPodAutoscaler")
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    let rehearse = |command: &str, content: String| {
        fs::write(&file, content).unwrap();
        kubectl(&format!("{command} -f {}", file.path().display())).unwrap();
    };
    // Workloads are replaced. An apply would keep the fields that other tests have applied too.
    let mut others = objects(&built);
    for workload in others.extract_if(.., |it| it["spec"]["template"]["spec"].is_object()) {
        let (kind, name) = (text(&workload["kind"]).to_lowercase(), name(&workload));
        let path = format!("/apis/apps/v1/namespaces/{SYSTEM}/{kind}s/{name}");
        rehearse(
            &format!("replace --raw {path}?dryRun=All"),
            workload.to_string(),
        );
    }
    rehearse(
        "apply --server-side --force-conflicts --field-manager=xtask --dry-run=server",
        others.iter().map(|it| format!("---\n{it}\n")).collect(),
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn promtool_accepts_every_alert_and_panel_and_their_metrics_exist() {
    assert!(build(&["monitoring"]).contains("grafana_dashboard"));
    let read = |file: &str| {
        fs::read_to_string(format!("../deploy/kustomize/components/monitoring/{file}")).unwrap()
    };
    let mut rules = serde_saphyr::from_str::<Value>(&read("alerts.yaml")).unwrap()["spec"].take();
    let dashboard: Value =
        serde_json::from_str(&read("dashboard.json").replace("$__rate_interval", "1m")).unwrap();
    let as_rule = |panel: &Value| json!({"record": format!("panel{}", panel["id"]), "expr": panel["targets"][0]["expr"]});
    let panels: Vec<_> = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .map(as_rule)
        .collect();
    rules["groups"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "panels", "rules": panels}));
    let (file, rules) = (tempfile::NamedTempFile::new().unwrap(), rules.to_string());
    fs::write(&file, &rules).unwrap();
    output(
        Command::new("promtool")
            .args(["check", "rules"])
            .arg(file.path()),
    )
    .unwrap();

    for rest in rules.split("keyrail_").skip(1) {
        let name = rest
            .split(|c: char| !c.is_ascii_lowercase() && c != '_')
            .next()
            .unwrap();
        let family = name
            .trim_end_matches("_total")
            .trim_end_matches("_count")
            .trim_end_matches("_bucket");
        // A name may follow a `{prefix}`.
        output(Command::new("grep").args([
            "-rqE",
            &format!("[\"}}]{family}\""),
            "../bins",
            "../shared",
        ]))
        .unwrap();
    }
}
