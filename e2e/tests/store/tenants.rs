use keyrail_e2e::{Sandbox, eventually, kubectl};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_usual_roles_of_a_namespace_cover_its_provider_classes() {
    let sandbox = Sandbox::new().await;
    let namespace = &sandbox.namespace;
    let can =
        |user: &str, what: &str| kubectl(&format!("auth can-i {what} -n {namespace} --as={user}"));
    for (role, what) in [
        ("view", "list secretproviderclasspodstatuses"),
        ("edit", "patch secretproviderclasses"),
        ("admin", "create secretproviderclasses"),
    ] {
        kubectl(&format!(
            "create rolebinding {role} -n {namespace} --clusterrole={role} --user={role}"
        ))
        .unwrap();
        eventually(what, async || can(role, what)).await;
    }
    can("view", "create secretproviderclasses").unwrap_err();
    can("admin", "create secretproviderclasspodstatuses").unwrap_err();
}
