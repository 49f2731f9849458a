use futures::{StreamExt, stream};
use keyrail_e2e::{
    PodSpec, Sandbox, audit,
    kinds::{CLAIM, PERSISTENT_VOLUME, POLICY, POLICY_BINDING},
    uid, unique, until,
};
use serde_json::{Value, json};

/// Makes the API server refuse PersistentVolumes for the sandbox's claims, so that they stay
/// unbound.
async fn refuse_volumes(sandbox: &Sandbox) {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["persistentvolumes"], "operations": ["CREATE"]});
    let check = format!(
        "object.spec.?claimRef.?namespace.orValue('') != '{}'",
        sandbox.namespace
    );
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": check}]});
    let binding = json!({"policyName": sandbox.namespace, "validationActions": ["Deny"]});
    sandbox
        .create_cluster_wide(POLICY, &sandbox.namespace, json!({"spec": policy}))
        .await;
    sandbox
        .create_cluster_wide(POLICY_BINDING, &sandbox.namespace, json!({"spec": binding}))
        .await;
    let probe = json!({"spec": {
        "capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/none"},
        "claimRef": {"namespace": sandbox.namespace, "name": "probe"},
    }});
    until("the policy to apply", async || {
        let (volumes, name) = (sandbox.cluster.all(PERSISTENT_VOLUME), unique("probe"));
        let is_refused = volumes.try_create(&name, probe.clone()).await.is_err();
        volumes.delete(&name).await;
        is_refused
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn claims_deleted_before_they_are_bound_cause_no_more_calls() {
    let sandbox = Sandbox::new().await;
    refuse_volumes(&sandbox).await;
    let pods = Vec::from_iter((0..200).map(|number| format!("p{number}")));
    let create =
        async |pod: &String| drop(sandbox.create(PodSpec::new(pod).claim("tls", &[])).await);
    stream::iter(&pods).for_each_concurrent(4, create).await;
    until("the claims", async || {
        sandbox.objects(CLAIM).list().await.len() == pods.len()
    })
    .await;
    let deleted = sandbox.objects(CLAIM).list().await;
    sandbox
        .event(
            &sandbox.objects(CLAIM).get("p0-tls").await,
            "ProvisioningFailed",
            &[],
        )
        .await;
    // One call for them all would outlast the API server's limit on busy cores.
    let delete = async |pod: &String| sandbox.pods().delete(pod).await;
    stream::iter(&pods).for_each_concurrent(4, delete).await;
    until("the claims to go", async || {
        sandbox.objects(CLAIM).list().await.is_empty()
    })
    .await;

    // A later claim is the clock: its first try shows that the provisioner has seen the others go,
    // and its next four take as long as theirs would.
    sandbox
        .create(PodSpec::new("clock").claim("tls", &[]))
        .await;
    let clock = sandbox
        .objects(CLAIM)
        .until("clock-tls", "to be made", |_| true)
        .await;
    sandbox.event(&clock, "ProvisioningFailed", &[]).await;
    let mark = audit::Mark::now();
    // Other tests have claims too.
    let tries_for = |claims: &[Value]| {
        let is_theirs = |call: &&Value| {
            claims
                .iter()
                .any(|it| call["objectRef"]["name"] == format!("pvc-{}", uid(it)))
        };
        mark.calls_by("provisioner")
            .iter()
            .filter(is_theirs)
            .count()
    };
    until("the clock's tries", async || {
        tries_for(std::slice::from_ref(&clock)) >= 4
    })
    .await;
    assert_eq!(tries_for(&deleted), 0);
}
