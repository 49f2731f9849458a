//! The `spiffe` crate and py-spiffe, unmodified.

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
use keyrail_e2e::{
    PodSpec, Records, Sandbox, eventually, eventually_within, name, plugin,
    socket::{Socket, restart_workload_api},
    text,
    vault::Vault,
};
use keyrail_pki::Certificate;
use rustls::{
    RootCertStore, ServerConfig, pki_types::PrivatePkcs8KeyDer, server::WebPkiClientVerifier,
};
use serde_json::json;
use spiffe::{WorkloadApiClient, X509Source};
use tokio::{io::AsyncWriteExt, net::TcpListener};
use tokio_rustls::TlsAcceptor;

use crate::{decoded, published, python::Python, run};

fn certificate(der: &[u8]) -> Certificate {
    Certificate::from_der(der.to_vec()).unwrap()
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_written_for_spire_gets_its_identity_and_each_svid_has_a_record() {
    let sandbox = Sandbox::new().await;
    let pod = PodSpec::new("web").socket(None).inline("tls", &[]);
    let pod = sandbox.run_as_itself(pod).await;
    let id = format!("spiffe://cluster.local/ns/{}/sa/web", sandbox.namespace);
    let usable = "cd /spiffe; test -S socket -a -w socket -a -w spire-agent.sock; ! touch file";
    sandbox.exec(&pod, usable).unwrap();

    let socket = Socket::in_pod(&pod);
    let said = Python::start(&["fetch", &socket.address()]).ask("db").await;
    let expected =
        json!({"x509": id, "domains": ["cluster.local"], "verified": id, "validated": id});
    assert_eq!(said, expected);

    let as_istio = format!("unix://{}", socket.path("socket"));
    let client = WorkloadApiClient::connect_to(as_istio).await.unwrap();
    let svid = client.fetch_x509_svid().await.unwrap();
    assert_eq!(svid.spiffe_id().to_string(), id);
    let domain = svid.spiffe_id().trust_domain();
    assert!(
        client
            .fetch_x509_bundles()
            .await
            .unwrap()
            .get(domain)
            .is_some()
    );
    let token = client
        .fetch_jwt_svid(["api"], Some(svid.spiffe_id()))
        .await
        .unwrap();
    let keys = client
        .fetch_jwt_bundles()
        .await
        .unwrap()
        .get(domain)
        .unwrap();
    assert!(keys.find_jwt_authority(token.key_id()).is_some());
    assert_eq!(published("/keys").await["keys"][0]["kid"], token.key_id());
    client
        .validate_jwt_token("api", token.token())
        .await
        .unwrap();
    let refusal = client
        .validate_jwt_token("db", token.token())
        .await
        .unwrap_err();
    assert!(refusal.is_invalid_argument(), "{refusal}");

    let (serial, [_, claims]) = (
        certificate(svid.leaf().as_bytes()).serial(),
        decoded(token.token()),
    );
    let mut records = Records::default();
    let [of_certificate, of_token] = eventually("their records", async || {
        let all = records.all();
        let find = |path, value: &str| {
            all.iter()
                .find(|it| it.pointer(path).is_some_and(|it| it == value))
        };
        let found =
            find("/certificate/serial", &serial).zip(find("/token/id", text(&claims["jti"])));
        let (certificate, token) = found.ok_or_else(|| anyhow::anyhow!("one is missing"))?;
        Ok([certificate.clone(), token.clone()])
    })
    .await;
    assert_eq!(of_certificate["certificate"]["names"], json!([id]));
    assert_eq!(of_token["token"]["audiences"], json!(["api"]));
    assert!(!of_token.to_string().contains("eyJ"), "{of_token}");
    for record in [of_certificate, of_token] {
        let facts = ["class", "node", "serviceAccount", "volume"].map(|it| text(&record[it]));
        assert_eq!(facts, ["spiffe", "node1", "web", "spiffe"]);
    }

    let administrator = format!("-n {}", sandbox.namespace);
    for user in [
        &administrator,
        &plugin::as_user_with(&sandbox, "edit").await,
    ] {
        let (status, report) = plugin::json(&format!("inspect web {user}")).await;
        let volumes = &report["volumes"];
        assert_eq!(
            (status, text(&volumes[1]["volume"])),
            (0, "tls"),
            "{report}"
        );
        assert_eq!(volumes[0]["certificate"]["names"], json!([id]), "{report}");
        let (status, said) = plugin::run(&format!("whois {serial} {user}")).await;
        assert!(status == 0 && said.contains("in volume spiffe"), "{said}");
    }
    let (status, said) = plugin::run(&format!("explain web {administrator} -o json")).await;
    assert!(
        status == 0 && said.contains(&format!("it serves {id}")),
        "{said}"
    );
    let (_, said) = plugin::run(&format!("inspect class/spiffe {administrator}")).await;
    assert!(said.contains(&serial), "{said}");

    sandbox.pods().delete(name(&pod)).await;
    sandbox.pods().until_gone(name(&pod)).await;
    assert!(client.fetch_x509_svid().await.is_err());
}

/// A server of the `spiffe` crate's, and a client of py-spiffe's. Each has one source for its life.
struct Peers {
    source: X509Source,
    listener: TcpListener,
    python: Python,
    ids: [String; 2],
}

impl Peers {
    async fn start(sandbox: &Sandbox, server: &Socket, client: &Socket) -> Self {
        Self {
            source: X509Source::builder()
                .endpoint(server.address())
                .build()
                .await
                .unwrap(),
            listener: TcpListener::bind("127.0.0.1:0").await.unwrap(),
            python: Python::start(&["dial", &client.address()]),
            ids: ["server", "client"].map(|it| sandbox.spiffe_id(it)),
        }
    }

    /// One new connection, which must succeed. Returns the server's leaf and the client's.
    async fn talk(&mut self) -> [Certificate; 2] {
        let serve = async {
            let (stream, _) = self.listener.accept().await?;
            let (config, own) = server_config(&self.source)?;
            let mut stream = TlsAcceptor::from(Arc::new(config)).accept(stream).await?;
            stream.write_all(b"hello").await?;
            stream.flush().await?;
            let peer = certificate(&stream.get_ref().1.peer_certificates().unwrap()[0]);
            anyhow::Ok((stream, [own, peer]))
        };
        let port = self.listener.local_addr().unwrap().port().to_string();
        let dial = async {
            let said = self.python.ask(&port).await;
            assert_eq!(
                said,
                json!({"server": [["URI", self.ids[0]]], "said": "hello"})
            );
            Ok(())
        };
        let ((_, leaves), ()) = tokio::try_join!(serve, dial).unwrap();
        let client = spiffe::cert::spiffe_id_from_der(leaves[1].der()).unwrap();
        assert_eq!(client.to_string(), self.ids[1]);
        leaves
    }

    /// Talks until both have new certificates.
    async fn talk_until_renewed(&mut self) -> [Certificate; 2] {
        let old = self.talk().await;
        eventually("both to be renewed", async || {
            let new = self.talk().await;
            ensure!(new[0] != old[0] && new[1] != old[1], "one is not");
            Ok(new)
        })
        .await
    }

    async fn talk_during(&mut self, work: impl Future<Output = ()>) {
        let is_done = std::cell::Cell::new(false);
        let talking = eventually_within(Duration::from_secs(240), "the work to end", async || {
            self.talk().await;
            ensure!(is_done.get(), "it goes on");
            Ok(())
        });
        tokio::join!(talking, async {
            work.await;
            is_done.set(true);
        });
    }
}

fn server_config(source: &X509Source) -> anyhow::Result<(ServerConfig, Certificate)> {
    let context = source.x509_context()?;
    let (svid, mut roots) = (context.default_svid().unwrap(), RootCertStore::empty());
    let bundle = context
        .bundle_set()
        .get(svid.spiffe_id().trust_domain())
        .unwrap();
    for ca in bundle.authorities() {
        roots.add(ca.as_bytes().to_vec().into())?;
    }
    let chain = svid
        .cert_chain()
        .iter()
        .map(|it| it.as_bytes().to_vec().into());
    let key = PrivatePkcs8KeyDer::from(svid.private_key().as_bytes().to_vec());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier.build()?)
        .with_single_cert(chain.collect(), key.into())?;
    Ok((config, certificate(svid.leaf().as_bytes())))
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_connection_never_fails_through_renewals_a_restart_and_a_ca_rotation() {
    let sandbox = Sandbox::new().await;
    // Half of it is the time for the restart, on busy cores.
    let class = sandbox.spiffe_class(json!({"x509Lifetime": "80s"})).await;
    let start = async |name| {
        let pod = PodSpec::new(name).on("node2").socket(Some(&class));
        Socket::in_pod(&sandbox.run_as_itself(pod).await)
    };
    let (server, client) = tokio::join!(start("server"), start("client"));
    let mut peers = Peers::start(&sandbox, &server, &client).await;

    let before = peers.talk_until_renewed().await;
    peers
        .talk_during(restart_workload_api(&sandbox.cluster, "node2"))
        .await;
    eventually("both to have heard from the new process", async || {
        let now = peers.talk().await;
        ensure!(now[0] != before[0] && now[1] != before[1], "one has not");
        Ok(())
    })
    .await;
    peers.talk_during(sandbox.rotate_ca(&class, "60s")).await;

    for (old, new) in before.iter().zip(peers.talk().await) {
        assert_ne!(old.authority_key_id(), new.authority_key_id());
    }
    eventually("the old CA to leave the open stream", async || {
        let bundles = peers.source.bundle_set()?;
        let cas: usize = bundles.iter().map(|(_, it)| it.authorities().len()).sum();
        ensure!(cas == 1, "it has {cas}");
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn svids_under_vault_lead_to_its_root() {
    let sandbox = Sandbox::new().await;
    let (vault, mut spec) = (Vault::start(&sandbox).await, sandbox.spiffe_spec(json!({})));
    let ca = &mut spec["backend"]["autoTls"]["ca"];
    (ca["autoGenerate"], ca["vault"]) = (false.into(), vault.spec());
    ca["keyGeneration"] = json!({"ecdsa": {"curve": "P-384"}});
    let class = sandbox.class(spec).await;
    let ((_, server), (_, client)) = tokio::join!(
        run(&sandbox, "server", &class),
        run(&sandbox, "client", &class)
    );

    let mut peers = Peers::start(&sandbox, &server, &client).await;
    let [leaf, _] = peers.talk().await;
    assert_eq!(
        leaf.public_key().key_type(),
        Some(keyrail_pki::KeyType::P384)
    );
    assert_eq!(peers.source.svid().unwrap().cert_chain().len(), 2);
    let bundles = peers.source.bundle_set().unwrap();
    let cas = bundles.iter().flat_map(|(_, it)| it.authorities());
    let cas = Vec::from_iter(cas.map(|it| certificate(it.as_bytes())));
    assert_eq!(cas, [vault.root().await]);
}
