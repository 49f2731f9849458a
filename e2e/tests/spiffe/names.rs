//! DNS names in an SVID.

use keyrail_e2e::{PodSpec, Sandbox, socket::Socket};
use keyrail_pki::Certificate;
use keyrail_volume::keys;
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_socket_gets_the_dns_names_that_a_file_would_and_no_others() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({})).await;
    let asking = |name: &str, key: &str, value: &str| {
        let mut pod = PodSpec::new(name).socket(Some(&class));
        pod.manifest["spec"]["volumes"][0]["csi"]["volumeAttributes"][key] = value.into();
        pod
    };
    let pod = sandbox
        .run_as_itself(asking("web", keys::SCOPE, "service=web,node"))
        .await;
    let svid = Socket::in_pod(&pod)
        .client()
        .await
        .fetch_x509_svid()
        .await
        .unwrap();
    assert_eq!(svid.spiffe_id().to_string(), sandbox.spiffe_id("web"));
    let leaf = Certificate::from_der(svid.leaf().as_bytes().to_vec()).unwrap();
    let names = Vec::from_iter(leaf.names().iter().map(ToString::to_string));
    let service = format!("web.{}.svc.cluster.local", sandbox.namespace);
    assert_eq!(
        names,
        [service, "node1".to_owned(), sandbox.spiffe_id("web")]
    );

    for (name, key, value, words) in [
        ("bank", keys::DNS_NAMES, "bank.example", "policy.dnsNames"),
        (
            "exposed",
            keys::SCOPE,
            "listener-volume=in",
            "a listener's names",
        ),
    ] {
        let pod = sandbox.create(asking(name, key, value)).await;
        sandbox.event(&pod, "InvalidOption", &[words]).await;
    }
}
