//! Other people's TLS libraries, as judges of our leaves. Java's turn is in `pkcs12`.

use std::{process::Command, sync::Arc};

use keyrail_e2e::{Volume, kinds::CONFIG_MAP, openssl::Ca, output};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, UnixTime},
    server::WebPkiClientVerifier,
};
use serde_json::json;

use crate::Scene;

const PYTHON: &str = "
import sys
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store
read = lambda name: x509.load_pem_x509_certificates(open(name, 'rb').read())
policy, (leaf, *chain) = PolicyBuilder().store(Store(read('ca.crt'))), read('tls.crt')
policy.build_server_verifier(x509.DNSName(sys.argv[1])).verify(leaf, chain)
policy.build_client_verifier().verify(leaf, chain)
assert leaf.extensions.get_extension_for_class(x509.KeyUsage).critical
";

/// Mutual TLS with itself. It prints the client's common name.
const NODE: &str = "
const tls = require('tls'), fs = require('fs'), [servername, ca] = process.argv.slice(1);
const own = fs.existsSync('keystore.p12') ? {pfx: fs.readFileSync('keystore.p12')}
  : {key: fs.readFileSync('tls.key'), cert: fs.readFileSync('tls.crt')};
const both = {...own, ca: fs.readFileSync(ca)};
const server = tls.createServer({...both, requestCert: true}, it => it.end(it.getPeerCertificate().subject.CN));
server.listen(0, '127.0.0.1', () => tls.connect({...both, servername, host: '127.0.0.1', port: server.address().port})
  .on('end', () => server.close()).pipe(process.stdout));
";

fn run(volume: &Volume, command: &[&str]) -> String {
    output(
        Command::new(command[0])
            .args(&command[1..])
            .current_dir(&volume.0),
    )
    .unwrap()
}

fn verify_with_rustls(volume: &Volume, host: &str) {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(volume.trust().iter().map(|ca| ca.der().into()));
    let (roots, leaf, now) = (
        Arc::new(roots),
        CertificateDer::from(volume.leaf().der().to_vec()),
        UnixTime::now(),
    );
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let of_servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone())
        .build()
        .unwrap();
    of_servers
        .verify_server_cert(&leaf, &[], &host.try_into().unwrap(), &[], now)
        .unwrap();
    let of_clients = WebPkiClientVerifier::builder_with_provider(roots, provider)
        .build()
        .unwrap();
    of_clients.verify_client_cert(&leaf, &[], now).unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn openssl_python_rustls_and_node_accept_a_leaf_as_server_and_as_client() {
    let scene = Scene::new().await;
    let namespace = &scene.sandbox.namespace;
    let (ecdsa, host) = (
        scene.sandbox.quick_class(json!({})).await,
        format!("web.{namespace}.svc"),
    );
    for (class, subject, common_name) in [
        ("tls", "generic", "generated certificate for pod"),
        (&ecdsa, "service-account", &format!("{namespace}:default")),
    ] {
        let options = [
            ("class", class),
            ("scope", "node,service=web"),
            ("keyrail.dev/subject", subject),
            ("keyrail.dev/short-names", "true"),
        ];
        let volume = scene.inline(&options).await.1.publish().await;
        for purpose in ["sslserver", "sslclient"] {
            let verify = format!(
                "verify -x509_strict -purpose {purpose} -verify_hostname {host} -CAfile ca.crt tls.crt"
            );
            volume.openssl(&verify).unwrap();
        }
        run(&volume, &["python3", "-c", PYTHON, &host]);
        verify_with_rustls(&volume, &host);
        assert_eq!(
            run(&volume, &["node", "-e", NODE, &host, "ca.crt"]),
            common_name
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_keystore_has_only_its_own_chain_however_many_roots_are_trusted() {
    let scene = Scene::new().await;
    let sandbox = &scene.sandbox;
    let roots: String = (0..140)
        .map(|number| Ca::new(&format!("root-{number}"), 30).certificate)
        .collect();
    sandbox
        .objects(CONFIG_MAP)
        .create("roots", json!({"data": {"web.crt": roots}}))
        .await;
    let place = json!({"name": "roots", "namespace": sandbox.namespace});
    let class = sandbox
        .quick_class(json!({"additionalTrustRoots": [{"configMap": place}]}))
        .await;
    let options = [
        ("class", &*class),
        ("scope", "service=web"),
        ("format", "tls-pkcs12"),
    ];
    let volume = scene.claim(&options).await.1.publish().await;
    let count = |store: &str| {
        let certificates = volume.openssl(&format!(
            "pkcs12 -in {store} -passin pass: -nokeys -out {store}.pem"
        ));
        certificates.unwrap();
        volume
            .read(&format!("{store}.pem"))
            .matches("BEGIN CERTIFICATE")
            .count()
    };
    assert_eq!(["truststore.p12", "keystore.p12"].map(count), [141, 2]);
    let host = format!("web.{}.svc.cluster.local", sandbox.namespace);
    assert_eq!(
        run(&volume, &["node", "-e", NODE, &host, "truststore.p12.pem"]),
        "generated certificate for pod"
    );
}
