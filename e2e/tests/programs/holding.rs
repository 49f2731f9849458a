//! Programs that do not read their new files, and what then becomes of their Pods.

use futures::future::join_all;
use jiff::Timestamp;
use keyrail_e2e::{
    PodSpec, Sandbox, Volume, eventually,
    kinds::{CLASS, DEPLOYMENT},
    name, plugin,
    replicas::{until_evicted, until_serving, workload},
    restart_time, text,
};
use serde_json::{Value, json};

const READS_ONCE: &str = "cat /tls/tls.key /tls/ca.crt >/dev/null; exec sleep infinity";
const LIFETIME: (&str, &str) = ("backend.autotls.cert.lifetime", "60s");

/// A copy of the main container, with its mounts.
fn beside(pod: &PodSpec, name: &str, script: &str) -> Value {
    let mut container = pod.clone().running(script).manifest["spec"]["containers"][0].take();
    container["name"] = name.into();
    container
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_sidecars_reads_a_deaf_program_and_an_init_containers_copy_each_end_in_a_restart() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.quick_class(json!({})).await;
    let pod = |options: &[_]| {
        let options = [&[("class", &*class), LIFETIME], options].concat();
        PodSpec::new("").running(READS_ONCE).inline("tls", &options)
    };
    let signal = [("keyrail.dev/reload-signal", "SIGHUP")];
    let (mut shared, mut copied) = (pod(&[]), pod(&signal));
    let sidecar = beside(
        &shared,
        "sidecar",
        "while sleep 1; do cat /tls/tls.key >/dev/null; done",
    );
    shared.manifest["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(sidecar);
    copied.manifest["spec"]["initContainers"] =
        json!([beside(&copied, "init", "cat /tls/tls.key >/dev/null")]);
    copied = copied.running("exec sleep infinity");
    copied.manifest["spec"]["containers"][0]["volumeMounts"] = json!([]);
    let cases = [
        ("shared", shared, "several containers mount it"),
        ("deaf", pod(&signal), "was not seen to read"),
        ("copied", copied, "was not seen to read"),
    ];
    let check = async |(app, pod, words)| {
        workload(&sandbox, DEPLOYMENT, app, 1, pod).await;
        let first = until_serving(&sandbox, app, 1).await.remove(0);
        sandbox.event(&first, "RestartPlanned", &[words]).await;
        until_evicted(&sandbox, &first).await;
        sandbox.objects(DEPLOYMENT).delete(app).await;
    };
    join_all(cases.map(check)).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn in_place_only_warns_and_a_late_read_ends_the_warning_and_calls_off_a_restart() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.quick_class(json!({})).await;
    let start = async |name: &str, renewal| {
        let options = [
            ("class", &*class),
            LIFETIME,
            ("keyrail.dev/renewal", renewal),
        ];
        let pod = PodSpec::new(name)
            .running(READS_ONCE)
            .inline("tls", &options);
        sandbox.until_ready(&sandbox.create(pod).await).await
    };
    let (warned, auto) = tokio::join!(start("warned", "in-place"), start("auto", "auto"));
    let read = |pod| Volume::of(pod, "tls").read("tls.key");
    let (pods, namespace) = (sandbox.pods(), &sandbox.namespace);

    sandbox
        .event(&warned, "ProgramOutdated", &["still holds old files"])
        .await;
    assert_eq!(restart_time(&pods.get("warned").await), None);
    eventually("inspect to show both certificates", async || {
        let (status, answer) = plugin::json(&format!("inspect warned -n {namespace}")).await;
        let volume = &answer["volumes"][0];
        let expiry = |it: &Value| text(&it["expiresAt"]).parse::<Timestamp>().ok();
        let is_older =
            expiry(&volume["program"]).is_some_and(|it| Some(it) < expiry(&volume["certificate"]));
        anyhow::ensure!(
            status == 1 && volume["class"] == class && is_older,
            "{answer:#}"
        );
        Ok(())
    })
    .await;
    let (status, table) =
        plugin::run(&format!("inspect -n {namespace} --expiring-within 2m")).await;
    assert!(status == 1 && table.contains("older, ends"), "{table}");
    plugin::until_first_line_has(&format!("warned -n {namespace}"), "restart the Pod").await;
    read(&warned);
    sandbox.event(&warned, "VolumeRecovered", &[]).await;

    // Nothing would replace a bare Pod.
    pods.until("auto", "to have a restart time", |it| {
        restart_time(it).is_some()
    })
    .await;
    read(&auto);
    pods.until("auto", "to lose it", |it| restart_time(it).is_none())
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_hurried_rotation_goes_by_the_clock_and_names_the_pod_that_lags() {
    let sandbox = Sandbox::new().await;
    let (class, classes) = (
        sandbox.quick_class(json!({})).await,
        sandbox.cluster.all(CLASS),
    );
    let pod = PodSpec::new("stale")
        .running(READS_ONCE)
        .inline("tls", &[("class", &class)]);
    let stale = sandbox.until_ready(&sandbox.create(pod).await).await;
    let claim = PodSpec::new("")
        .running(READS_ONCE)
        .claim("tls", &[("class", &class)]);
    workload(&sandbox, DEPLOYMENT, "web", 1, claim).await;
    let first = until_serving(&sandbox, "web", 1).await.remove(0);

    let (status, output) = plugin::run(&format!("rotate-ca {class} --within 20s")).await;
    let lagging = format!("  Pod {}/stale\n", sandbox.namespace);
    assert!(
        status == 1 && output.contains("withdrawn") && output.contains(&lagging),
        "{output}"
    );
    until_evicted(&sandbox, &first).await;
    plugin::until_doctor_finds(&format!("secretclass/{class}"), "/stale").await;
    let only_it_lags = |it: &Value| it["status"]["rotation"]["dependentPods"] == 1;
    classes
        .until(&class, "to count only the bare Pod", only_it_lags)
        .await;
    sandbox.objects(DEPLOYMENT).delete("web").await;

    let (status, output) = plugin::run(&format!("rotate-ca {class} --within 8s --no-wait")).await;
    assert!(status == 0 && !output.contains("lags"), "{output}");
    sandbox.pods().delete(name(&stale)).await;
    let is_complete = |it: &Value| it["status"]["rotation"]["phase"] == "Complete";
    classes.until(&class, "to complete", is_complete).await;
}
