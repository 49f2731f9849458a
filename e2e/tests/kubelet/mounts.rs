use anyhow::Context;
use jiff::Timestamp;
use keyrail_e2e::{
    PodSpec, Sandbox, Volume, eventually,
    kinds::{CLAIM, EVENT, PERSISTENT_VOLUME},
    text, uid, until,
};
use kube::api::ListParams;
use serde_json::{Value, json};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_stackable_pod_gets_secret_operators_certificate_and_leaves_nothing_behind() {
    let sandbox = Sandbox::new().await;
    let pod = PodSpec::new("web-0")
        .with("subdomain", "web")
        .claim("tls", &[("scope", "node,pod,service=front")]);
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let inside = |script: &str| sandbox.exec(&pod, &format!("cd /tls; {script}")).unwrap();
    assert_eq!(
        inside("id -u; stat -c '%n %a %u:%g' . *"),
        "1000\n. 2770 0:1000\nca.crt 660 0:1000\ntls.crt 660 0:1000\ntls.key 660 0:1000\n"
    );
    let verify = format!(
        "openssl verify -x509_strict -CAfile ca.crt -verify_hostname front.{}.svc.cluster.local",
        sandbox.namespace
    );
    inside(&format!(
        "{verify} -purpose sslserver tls.crt; {verify} -purpose sslclient tls.crt; echo note > own"
    ));

    let names = ["web", "web-0.web", "front"]
        .map(|name| sandbox.service_name(name))
        .join(", ");
    let printed = inside("openssl x509 -in tls.crt -noout -text -nameopt oneline");
    let printed = printed.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "Signature Algorithm: sha256WithRSAEncryption Issuer: CN = secret-operator self-signed Validity",
        "Subject: CN = generated certificate for pod Subject Public Key Info",
        "X509v3 Basic Constraints: critical CA:FALSE X509v3 Key Usage: critical Digital Signature, Key Encipherment \
         X509v3 Extended Key Usage: TLS Web Server Authentication, TLS Web Client Authentication X509v3 Subject Key",
        &format!(
            "X509v3 Subject Alternative Name: DNS:node1, IP Address:10.200.0.11, {names} Signature"
        ),
    ] {
        assert!(
            printed.contains(expected),
            "{expected:?} is not in {printed}"
        );
    }

    let claim = sandbox.objects(CLAIM).get("web-0-tls").await;
    let (volume_name, volume) = (
        text(&claim["spec"]["volumeName"]),
        Volume::of(&pod, text(&claim["spec"]["volumeName"])),
    );
    assert_eq!(volume.mounts().len(), 1);
    sandbox.pods().delete("web-0").await;
    sandbox
        .cluster
        .all(PERSISTENT_VOLUME)
        .until_gone(volume_name)
        .await;
    until("the unmount", async || {
        volume.mounts().is_empty() && !volume.0.exists()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_read_only_inline_volume_on_the_other_node_is_readable_through_its_group() {
    let sandbox = Sandbox::new().await;
    let mut pod = PodSpec::new("web")
        .on("node2")
        .inline("tls", &[("scope", "node")]);
    pod.manifest["spec"]["volumes"][0]["csi"]["readOnly"] = true.into();
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    sandbox
        .exec(
            &pod,
            "cd /tls; openssl pkey -in tls.key -noout; openssl verify -CAfile ca.crt -verify_ip 10.200.0.12 tls.crt",
        )
        .unwrap();
    sandbox.exec(&pod, "touch /tls/own").unwrap_err();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn faults_are_told_on_the_pod_which_does_not_start_and_can_be_deleted() {
    let sandbox = Sandbox::new().await;
    let pod = PodSpec::new("web")
        .claim("a", &[("scope", "nod")])
        .inline("b", &[("class", "absent"), ("scop", "pod")]);
    let pod = sandbox.create(pod).await;
    sandbox
        .event(
            &pod,
            "InvalidOption",
            &[
                "volume a",
                "secrets.stackable.tech/scope",
                "\"nod\"",
                "list node",
            ],
        )
        .await;
    sandbox
        .event(
            &pod,
            "WaitingForClass",
            &["volume b", "\"absent\"", "create it"],
        )
        .await;
    sandbox
        .event(
            &pod,
            "UnknownOption",
            &["volume b", "Did you mean secrets.stackable.tech/scope?"],
        )
        .await;
    assert_eq!(
        sandbox.pods().get("web").await["status"]["phase"],
        "Pending"
    );
    sandbox.pods().delete("web").await;
    sandbox.objects(CLAIM).until_gone("web-a").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_claim_that_no_pod_owns_is_told_why_it_stays_unbound() {
    let sandbox = Sandbox::new().await;
    let template =
        PodSpec::new("web").claim("tls", &[]).manifest["spec"]["volumes"][0]["ephemeral"].take();
    let claim = sandbox
        .objects(CLAIM)
        .create("alone", json!(template["volumeClaimTemplate"]))
        .await;
    sandbox
        .event(
            &claim,
            "InvalidClaim",
            &["no Pod owns this claim", "volumeClaimTemplate"],
        )
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_kubelet_that_could_not_read_a_pods_claim_is_woken() {
    let sandbox = Sandbox::new().await;
    let pod = PodSpec::new("web").on("node1").claim("tls", &[]);
    // The kubelet refuses a claim that is not the Pod's own, and pauses as if it had been refused.
    let template = &pod.manifest["spec"]["volumes"][0]["ephemeral"]["volumeClaimTemplate"];
    let claims = sandbox.objects(CLAIM);
    claims.create("web-tls", template.clone()).await;
    let pod = sandbox.create(pod).await;
    let is_woken = |pod: &Value| pod["metadata"]["annotations"]["keyrail.dev/woken-at"].is_string();
    sandbox.pods().until("web", "to be woken", is_woken).await;

    // The kubelet counts its tries in one Event. Left alone, it rests at least 10 s after each.
    let of_kubelet = format!("involvedObject.uid={},reason=FailedMount", uid(&pod));
    let of_kubelet = ListParams::default().fields(&of_kubelet);
    let (rests, time) = eventually("the kubelet to try again", async || {
        let events = sandbox.objects(EVENT).try_list(&of_kubelet).await?;
        let repeated = events.iter().find(|it| it["count"].as_i64() > Some(1));
        let event = repeated.with_context(|| format!("there are only {events:#?}"))?;
        let second = |field| text(&event[field]).parse().map(Timestamp::as_second);
        let time = second("lastTimestamp")? - second("firstTimestamp")?;
        Ok((event["count"].as_i64().unwrap() - 1, time))
    })
    .await;
    assert!(time < 10 * rests, "{rests} rests took {time} s");
}
