use std::fs;

use jiff::Timestamp;
use keyrail_e2e::{PodSpec, Sandbox, Volume, Workload, plugin};

use crate::LIFETIME;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_expired_certificate_shows_everywhere_even_if_it_is_not_the_one_that_we_wrote() {
    let sandbox = Sandbox::new().await;
    let pod = PodSpec::new("web")
        .inline("tls", &[])
        .inline("short", &[(LIFETIME, "2s")]);
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let old = Volume::of(&pod, "short").read("tls.crt");
    // Its first looks are over once it has the Pod's IP, and it is not due for hours.
    Volume::of(&pod, "short").until_renewed().await;
    Volume::of(&pod, "short").until_renewed().await;
    fs::write(Volume::of(&pod, "tls").0.join("tls.crt"), old).unwrap();

    sandbox
        .event(&pod, "CertificateExpired", &["volume tls", "expired at"])
        .await;
    let namespace = format!("namespace={:?}", sandbox.namespace);
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    assert!(
        csi_node
            .metric(&format!(
                r#"keyrail_volumes_in_trouble{{state="expired",{namespace}}}"#
            ))
            .await
            .iter()
            .sum::<f64>()
            >= 1.0
    );
    let expiries = csi_node
        .metric(&format!(
            "keyrail_certificate_expiry_timestamp_seconds{{{namespace}}}"
        ))
        .await;
    assert!(
        expiries
            .iter()
            .any(|expiry| (1.0..=Timestamp::now().as_second() as f64).contains(expiry))
    );
    plugin::until_it_explains(
        &sandbox.namespace,
        "web",
        "files",
        "expired at",
        "describe pod web",
    )
    .await;
    let (status, table) = plugin::run(&format!("inspect web -n {}", sandbox.namespace)).await;
    assert!(
        status == 1 && table.contains("CertificateExpired: volume tls"),
        "{table}"
    );
    plugin::until_doctor_finds(
        &format!("pod/{}/web", sandbox.namespace),
        "volume tls: its certificate expired",
    )
    .await;
}
