//! JWT-SVIDs, as a verifier outside the cluster sees them.

use std::collections::HashSet;

use anyhow::ensure;
use keyrail_e2e::{
    Sandbox, eventually,
    kinds::CLASS,
    socket::{call, token},
    soon, text, unique,
};
use keyrail_spiffe_grpc::workload::{JwtBundlesRequest, JwtsvidRequest, ValidateJwtsvidRequest};
use serde_json::{Value, json};
use tonic::Code;

use crate::{assert_refused, decoded, discovery_host, published, python::Python, run};

fn key_ids(set: &Value) -> HashSet<String> {
    let keys = set["keys"].as_array().unwrap().iter();
    keys.map(|key| text(&key["kid"]).to_owned()).collect()
}

fn key_id(token: &str) -> String {
    text(&decoded(token)[0]["kid"]).to_owned()
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_ordinary_library_verifies_every_token_through_rotations() {
    let (sandbox, class) = (Sandbox::new().await, unique("class"));
    let issuer = format!("http://{}/{class}", discovery_host());
    let settings = json!({"jwtIssuer": issuer, "jwtLifetime": "60s"});
    let spec = json!({"spec": sandbox.spiffe_spec(settings)});
    sandbox.create_cluster_wide(CLASS, &class, spec).await;
    let (_, socket) = run(&sandbox, "web", &class).await;
    let (mut client, path) = (socket.raw().await, format!("/{class}/keys"));
    let mut pushed = client
        .fetch_jwt_bundles(call(JwtBundlesRequest {}))
        .await
        .unwrap()
        .into_inner();
    let mut verifier = Python::start(&["verify", &issuer]);
    let id = sandbox.spiffe_id("web");

    // A further audience makes each token a new one.
    let asker = client.clone();
    let fresh = async || {
        let audience = vec!["db".to_owned(), unique("other")];
        let request = JwtsvidRequest {
            audience,
            spiffe_id: String::new(),
        };
        let answer = asker.clone().fetch_jwtsvid(call(request)).await;
        answer.map(|it| it.into_inner().svids.remove(0).svid)
    };
    let first = token(&mut client, "db").await.unwrap();
    assert_eq!(token(&mut client, "db").await.unwrap(), first);

    // The next key is of the other kind. It falls due only now, however long the Pod took to start.
    let next = json!({"spiffe": {"jwtAlgorithm": "RS256", "jwtKeyLifetime": "60s"}});
    let next = json!({"spec": {"backend": {"autoTls": next}}});
    sandbox.cluster.all(CLASS).patch(&class, next).await;
    let (mut last_of_old, mut ahead) = (first.clone(), HashSet::new());
    let first_of_new = eventually("a new key to sign", async || {
        let (known, token) = (key_ids(&published(&path).await), fresh().await?);
        assert_eq!(verifier.ask(&token).await["sub"], id);
        if key_id(&token) == key_id(&first) {
            ahead.extend(known);
            last_of_old = token;
            anyhow::bail!("the first one does");
        }
        Ok(token)
    })
    .await;
    assert!(
        ahead.contains(&key_id(&first_of_new)),
        "it signs unannounced"
    );
    let algorithms = [&first, &first_of_new].map(|it| decoded(it)[0]["alg"].clone());
    assert_eq!(algorithms, ["ES256", "RS256"]);
    assert_eq!(verifier.ask(&last_of_old).await["sub"], id);
    let validation = |token: &str| {
        call(ValidateJwtsvidRequest {
            audience: "db".to_owned(),
            svid: token.to_owned(),
        })
    };
    for token in [&last_of_old, &first_of_new] {
        let valid = client
            .validate_jwtsvid(validation(token))
            .await
            .unwrap()
            .into_inner();
        assert_eq!(valid.spiffe_id, id);
        assert!(valid.claims.unwrap().fields.contains_key("aud"));
    }

    // Replacing the CA replaces the keys too, and ends their tokens early.
    sandbox.rotate_ca(&class, "10s").await;
    let old = HashSet::from([key_id(&first), key_id(&first_of_new)]);
    soon("the old keys to leave the open stream", async {
        loop {
            let bundles = pushed.message().await.unwrap().unwrap().bundles;
            let set = &bundles[&format!("spiffe://{}", sandbox.trust_domain())];
            if key_ids(&serde_json::from_slice(set).unwrap()).is_disjoint(&old) {
                break;
            }
        }
    })
    .await;
    let refusal = client.validate_jwtsvid(validation(&first_of_new)).await;
    assert_refused(
        refusal,
        Code::InvalidArgument,
        "its key is not in the bundle",
    );
    eventually("the old key to leave the key set", async || {
        let said = verifier.ask(&first_of_new).await;
        ensure!(text(&said["error"]).contains("signing key"), "{said}");
        Ok(())
    })
    .await;
    assert_eq!(
        verifier.ask(&token(&mut client, "db").await.unwrap()).await["sub"],
        id
    );
}
