//! Federation with a real SPIRE server. Each fetches the other's bundle, with the profile `https_spiffe`.

use std::fs;

use keyrail_e2e::{
    NODE1_IP, PodSpec, Relay,
    federation::{Site, until_without, while_checking},
    openssl::verify,
    outside::{free_port, given},
    socket::Socket,
    spire::{DOMAIN, Spire},
    text, until,
};
use serde_json::{Value, json};

/// With the link to its bundle endpoint.
async fn start(partner: &Site) -> (Spire, Relay) {
    let port = free_port();
    let endpoint = format!(
        r#"federation {{
            bundle_endpoint {{
                address = "{NODE1_IP}"
                port = {port}
                refresh_hint = "10s"
                profile "https_spiffe" {{}}
            }}
        }}"#
    );
    let spire = Spire::start(&given("spire-server"), &endpoint).await;
    fs::write(
        spire.directory.path().join("partner.pem"),
        partner.first_ca().await,
    )
    .unwrap();
    let (domain, url, id) = (
        partner.sandbox.trust_domain(),
        &partner.link.address,
        partner.id(),
    );
    spire.run(&format!(
        "federation create -trustDomain {domain} -bundleEndpointURL https://{url} -bundleEndpointProfile https_spiffe \
         -endpointSpiffeID {id} -trustDomainBundlePath partner.pem"
    ));
    (
        spire,
        Relay::on(NODE1_IP, format!("{NODE1_IP}:{port}")).await,
    )
}

fn svid_of(spire: &Spire) -> String {
    spire.run(&format!(
        "x509 mint -spiffeID spiffe://{DOMAIN}/db -write ."
    ));
    fs::read_to_string(spire.directory.path().join("svid.pem")).unwrap()
}

/// `state` is `active` or `prepared`.
fn authority(spire: &Spire, state: &str) -> String {
    let shown: Value =
        serde_json::from_str(&spire.run("localauthority x509 show -output json")).unwrap();
    text(&shown[state]["authority_id"]).to_owned()
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn each_accepts_the_others_svids_through_a_rotation_of_each_and_an_outage() {
    // SPIRE takes no shorter hint.
    let site = Site::new("1m").await;
    let ((spire, link), domain) = (start(&site).await, site.sandbox.trust_domain());
    let (old_of_ours, old_of_spire) = (site.first_ca().await, spire.run("bundle show"));
    let endpoint = json!({
        "url": format!("https://{}", link.address),
        "spiffeId": format!("spiffe://{DOMAIN}/spire/server"),
        "serverCa": site.server_ca(&old_of_spire).await,
    });
    let domains = json!([{"trustDomain": DOMAIN, "bundleEndpoint": endpoint}]);
    site.follow(json!({"spiffe": {"federatedDomains": domains}}), "Fetched")
        .await;
    let pod = site
        .sandbox
        .run_as_itself(PodSpec::new("web").socket(Some(&site.class)))
        .await;
    let socket = Socket::in_pod(&pod);

    let ours_of_spire = async || socket.svid_and_cas_of(DOMAIN).await.1;
    let spires_of_ours = async || spire.run(&format!("bundle list -id spiffe://{domain}"));
    let check = async || {
        let (svid, cas) = socket.svid_and_cas_of(DOMAIN).await;
        verify(&svid, &spires_of_ours().await)
            .and(verify(&svid_of(&spire), &cas))
            .unwrap();
    };
    let steps = async {
        site.sandbox.begin_rotation(&site.class, "1m").await;
        link.cut();
        site.until_bundles("BundleStale").await;
        link.mend();
        site.until_bundles("Fetched").await;

        let old = authority(&spire, "active");
        spire.run("localauthority x509 prepare");
        until("SPIRE's next CA", async || {
            ours_of_spire().await.matches("BEGIN").count() == 2
        })
        .await;
        spire.run(&format!(
            "localauthority x509 activate -authorityID {}",
            authority(&spire, "prepared")
        ));
        spire.run(&format!("localauthority x509 taint -authorityID {old}"));
        // By now it serves its bundle with an SVID of the new CA, which `serverCa` does not have.
        let fetches = link.connections();
        until("more fetches", async || link.connections() > fetches + 3).await;
        spire.run(&format!("localauthority x509 revoke -authorityID {old}"));
        until_without(&old_of_spire, ours_of_spire).await;

        let classes = site.sandbox.cluster.all(keyrail_e2e::kinds::CLASS);
        for phase in ["Replacing", "Complete"] {
            let what = format!("our rotation to be {phase}");
            keyrail_e2e::eventually_within(
                std::time::Duration::from_secs(180),
                &what,
                async || {
                    anyhow::ensure!(
                        classes.get(&site.class).await["status"]["rotation"]["phase"] == phase
                    );
                    Ok(())
                },
            )
            .await;
        }
        until_without(&old_of_ours, spires_of_ours).await;
    };
    while_checking(steps, check).await;
    site.until_bundles("Fetched").await;
}
