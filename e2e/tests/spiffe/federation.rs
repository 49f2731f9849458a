//! Two trust domains, one of which is given the other's bundle.

use keyrail_e2e::{
    Sandbox,
    kinds::CONFIG_MAP,
    socket::{call, token},
    soon,
};
use keyrail_spiffe_grpc::workload::{ValidateJwtsvidRequest, X509svidRequest};
use serde_json::json;
use tonic::Code;

use crate::{assert_refused, published, python::Python, run};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_bundle_in_the_config_map_is_pushed_trusted_and_withdrawn() {
    let (ours, theirs) = tokio::join!(Sandbox::new(), Sandbox::new());
    let source = json!({"federatedBundles": {"namespace": ours.namespace, "name": "partners"}});
    let (our_class, their_class) = tokio::join!(
        ours.class(ours.spiffe_spec(source)),
        theirs.spiffe_class(json!({}))
    );
    let ((pod, socket), (_, their_socket)) = tokio::join!(
        run(&ours, "web", &our_class),
        run(&theirs, "db", &their_class)
    );
    ours.event(&pod, "BundleSkipped", &["partners does not exist"])
        .await;

    let mut client = socket.raw().await;
    let mut svids = client
        .fetch_x509svid(call(X509svidRequest {}))
        .await
        .unwrap()
        .into_inner();
    let first = svids.message().await.unwrap().unwrap().svids.remove(0);
    let mut until_federated_with = async |count| {
        soon("a push", async {
            loop {
                let pushed = svids.message().await.unwrap().unwrap();
                assert!(pushed.svids[0] == first, "new trust took a signature");
                if pushed.federated_bundles.len() == count {
                    break pushed.federated_bundles;
                }
            }
        })
        .await
    };
    let mut their_client = their_socket.raw().await;
    let their_token = token(&mut their_client, "web").await.unwrap();
    let mut validate = async || {
        let request = ValidateJwtsvidRequest {
            audience: "web".to_owned(),
            svid: their_token.clone(),
        };
        client.validate_jwtsvid(call(request)).await
    };
    assert_refused(validate().await, Code::InvalidArgument, "federated bundles");

    let bundle = published(&format!("/{their_class}/bundle"))
        .await
        .to_string();
    let data =
        json!({theirs.trust_domain(): bundle, ours.trust_domain(): bundle, "broken.example": "{"});
    ours.objects(CONFIG_MAP)
        .create("partners", json!({"data": data}))
        .await;
    let federated = until_federated_with(1).await;
    let mut their_svids = their_client
        .fetch_x509svid(call(X509svidRequest {}))
        .await
        .unwrap()
        .into_inner();
    let their_cas = their_svids
        .message()
        .await
        .unwrap()
        .unwrap()
        .svids
        .remove(0)
        .bundle;
    assert_eq!(
        federated[&format!("spiffe://{}", theirs.trust_domain())],
        their_cas
    );
    assert_eq!(
        validate().await.unwrap().into_inner().spiffe_id,
        theirs.spiffe_id("db")
    );
    let said = Python::start(&["fetch", &socket.address()]).ask("db").await;
    let mut domains = [ours.trust_domain(), theirs.trust_domain()];
    domains.sort();
    assert_eq!(said["domains"], json!(domains), "{said}");
    assert_eq!(said["verified"], ours.spiffe_id("web"));
    ours.event(
        &pod,
        "BundleSkipped",
        &["broken.example", "neither a SPIFFE bundle"],
    )
    .await;
    let condition = ours.until_class(&our_class, "BundleSkipped").await;
    assert!(
        condition["status"] == "True" && condition.to_string().contains("own trust domain"),
        "{condition}"
    );

    ours.objects(CONFIG_MAP)
        .patch("partners", json!({"data": null}))
        .await;
    until_federated_with(0).await;
    assert_refused(validate().await, Code::InvalidArgument, "federated bundles");
}
