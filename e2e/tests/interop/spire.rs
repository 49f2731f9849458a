//! Federation with a real SPIRE server. Each fetches the other's bundle, with the profile `https_spiffe`.

use std::{fs, process::Command};

use keyrail_e2e::{
    NODE1_IP, PodSpec, Relay, eventually,
    federation::{Site, until_without, while_checking},
    openssl::verify,
    output,
    outside::{Server, free_address, given},
    socket::Socket,
    text, until,
};
use serde_json::{Value, json};
use tempfile::TempDir;

const DOMAIN: &str = "spire.example";

struct Spire {
    directory: TempDir,
    link: Relay,
    _server: Server,
}

impl Spire {
    async fn start(partner: &Site) -> Self {
        let (directory, endpoint) = (tempfile::tempdir().unwrap(), free_address());
        let port = |address: &str| address.rsplit(':').next().unwrap().to_owned();
        let (home, own, theirs) = (
            directory.path().display(),
            port(&free_address()),
            port(&endpoint),
        );
        let config = format!(
            r#"server {{
                bind_address = "127.0.0.1"
                bind_port = {own}
                socket_path = "{home}/api.sock"
                data_dir = "{home}"
                trust_domain = "{DOMAIN}"
                federation {{
                    bundle_endpoint {{
                        address = "{NODE1_IP}"
                        port = {theirs}
                        refresh_hint = "10s"
                        profile "https_spiffe" {{}}
                    }}
                }}
            }}
            plugins {{
                DataStore "sql" {{ plugin_data {{ database_type = "sqlite3" connection_string = "{home}/db" }} }}
                KeyManager "memory" {{}}
                NodeAttestor "join_token" {{}}
            }}"#
        );
        fs::write(directory.path().join("server.conf"), config).unwrap();
        fs::write(
            directory.path().join("partner.pem"),
            partner.first_ca().await,
        )
        .unwrap();
        let mut command = Command::new(given("spire-server"));
        command
            .current_dir(&directory)
            .args(["run", "-config", "server.conf"]);
        let spire = Self {
            _server: Server::start("spire-server", &mut command)
                .listening(&endpoint)
                .await,
            link: Relay::on(NODE1_IP, endpoint).await,
            directory,
        };
        let (domain, url, id) = (
            partner.sandbox.trust_domain(),
            &partner.link.address,
            partner.id(),
        );
        let federate = format!(
            "federation create -trustDomain {domain} -bundleEndpointURL https://{url} -bundleEndpointProfile https_spiffe \
             -endpointSpiffeID {id} -trustDomainBundlePath partner.pem"
        );
        eventually("SPIRE's API", async || spire.try_run(&federate)).await;
        spire
    }

    fn try_run(&self, arguments: &str) -> anyhow::Result<String> {
        let mut command = Command::new(given("spire-server"));
        command
            .current_dir(&self.directory)
            .args(arguments.split_whitespace());
        output(
            command
                .arg("-socketPath")
                .arg(self.directory.path().join("api.sock")),
        )
    }

    fn run(&self, arguments: &str) -> String {
        self.try_run(arguments).unwrap()
    }

    fn svid(&self) -> String {
        self.run(&format!(
            "x509 mint -spiffeID spiffe://{DOMAIN}/db -write ."
        ));
        fs::read_to_string(self.directory.path().join("svid.pem")).unwrap()
    }

    /// `state` is `active` or `prepared`.
    fn authority(&self, state: &str) -> String {
        let shown: Value =
            serde_json::from_str(&self.run("localauthority x509 show -output json")).unwrap();
        text(&shown[state]["authority_id"]).to_owned()
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn each_accepts_the_others_svids_through_a_rotation_of_each_and_an_outage() {
    // SPIRE takes no shorter hint.
    let site = Site::new("1m").await;
    let (spire, domain) = (Spire::start(&site).await, site.sandbox.trust_domain());
    let (old_of_ours, old_of_spire) = (site.first_ca().await, spire.run("bundle show"));
    let endpoint = json!({
        "url": format!("https://{}", spire.link.address),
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
            .and(verify(&spire.svid(), &cas))
            .unwrap();
    };
    let steps = async {
        site.sandbox.begin_rotation(&site.class, "1m").await;
        spire.link.cut();
        site.until_bundles("BundleStale").await;
        spire.link.mend();
        site.until_bundles("Fetched").await;

        let old = spire.authority("active");
        spire.run("localauthority x509 prepare");
        until("SPIRE's next CA", async || {
            ours_of_spire().await.matches("BEGIN").count() == 2
        })
        .await;
        spire.run(&format!(
            "localauthority x509 activate -authorityID {}",
            spire.authority("prepared")
        ));
        spire.run(&format!("localauthority x509 taint -authorityID {old}"));
        // By now it serves its bundle with an SVID of the new CA, which `serverCa` does not have.
        let fetches = spire.link.connections();
        until("more fetches", async || {
            spire.link.connections() > fetches + 3
        })
        .await;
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
