//! It needs a cluster in which no class names another Vault.

use keyrail_e2e::{Sandbox, vault::Vault};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_only_vault_may_have_a_role_whose_audience_names_no_server() {
    let sandbox = Sandbox::new().await;
    let vault = Vault::start(&sandbox).await;
    vault.accept_audience("vault.keyrail.dev").await;
    let ca = json!({"ca": {"autoGenerate": false, "vault": vault.spec()}});
    let class = sandbox.quick_class(ca).await;
    let ready = sandbox.until_class(&class, "Serving").await;
    assert_eq!(ready["status"], "True");
}
