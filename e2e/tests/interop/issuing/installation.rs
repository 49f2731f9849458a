//! cert-manager's webhook, and its controller under a ServiceAccount's rights.

use std::{env, fs, process::Command};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_e2e::{
    NODE1_IP, Sandbox,
    cert_manager::real,
    kinds::{
        CERTIFICATE, CLUSTER_ROLE, CLUSTER_ROLE_BINDING, MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS,
    },
    openssl,
    outside::{Server, free_address, given},
    unique, until,
};
use serde_json::json;
use tempfile::TempDir;

pub struct Installation<'a> {
    sandbox: &'a Sandbox,
    directory: TempDir,
    _webhook: Server,
}

impl<'a> Installation<'a> {
    pub async fn start(sandbox: &'a Sandbox) -> Self {
        real::define(sandbox, &given("cert-manager-crds")).await;
        let (directory, address) = (tempfile::tempdir().unwrap(), free_address());
        let request = format!(
            "req -x509 -newkey rsa:2048 -nodes -keyout key -out crt -subj /CN=webhook -addext subjectAltName=IP:{NODE1_IP}"
        );
        openssl::run(directory.path(), &request).unwrap();
        let mut command = Command::new(given("cert-manager-webhook"));
        command
            .current_dir(&directory)
            .args([
                "--tls-cert-file=crt",
                "--tls-private-key-file=key",
                "--metrics-listen-address=0",
            ])
            .args([
                "--secure-port",
                port_of(&address),
                "--healthz-port",
                port_of(&free_address()),
            ])
            .args(["--kubeconfig", &env::var("KUBECONFIG").unwrap()]);
        let webhook = Server::start("cert-manager-webhook", &mut command)
            .listening(&address)
            .await;

        let ca = BASE64_STANDARD.encode(fs::read(directory.path().join("crt")).unwrap());
        for (kind, path, operations, resource) in [
            (
                MUTATING_WEBHOOKS,
                "mutate",
                json!(["CREATE"]),
                "certificaterequests",
            ),
            (
                VALIDATING_WEBHOOKS,
                "validate",
                json!(["CREATE", "UPDATE"]),
                "*/*",
            ),
        ] {
            let webhook = json!({
                "name": "webhook.cert-manager.io", "admissionReviewVersions": ["v1"], "sideEffects": "None",
                "clientConfig": {"url": format!("https://{address}/{path}"), "caBundle": ca},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": sandbox.namespace}},
                "rules": [{"apiGroups": ["cert-manager.io"], "apiVersions": ["v1"], "operations": operations, "resources": [resource]}],
            });
            sandbox
                .create_cluster_wide(kind, &sandbox.namespace, json!({"webhooks": [webhook]}))
                .await;
        }
        let nameless = json!({"spec": {"secretName": "nameless", "issuerRef": {"name": "none"}}});
        until("the webhook to be asked", async || {
            let created = sandbox
                .objects(CERTIFICATE)
                .try_create(&unique("nameless"), nameless.clone())
                .await;
            sandbox.objects(CERTIFICATE).delete_all().await;
            created.is_err_and(|it| it.to_string().contains("denied the request"))
        })
        .await;
        Self {
            sandbox,
            directory,
            _webhook: webhook,
        }
    }

    /// As that ServiceAccount of the namespace `cert-manager`. It gets no right to approve here.
    pub async fn controller(&self, account: &str) -> Server {
        let (sandbox, group) = (self.sandbox, "rbac.authorization.k8s.io");
        let (role, user) = (
            unique("cert-manager"),
            format!("system:serviceaccount:cert-manager:{account}"),
        );
        let own = [
            "certificates",
            "certificaterequests",
            "issuers",
            "clusterissuers",
        ];
        let own = Vec::from_iter(
            own.iter()
                .flat_map(|it| ["", "/status", "/finalizers"].map(|part| format!("{it}{part}"))),
        );
        let rules = json!([
            {"apiGroups": ["", "networking.k8s.io", "acme.cert-manager.io"], "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": ["cert-manager.io"], "resources": own, "verbs": ["*"]},
        ]);
        sandbox
            .create_cluster_wide(CLUSTER_ROLE, &role, json!({"rules": rules}))
            .await;
        let binding = json!({
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": role},
            "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
        });
        sandbox
            .create_cluster_wide(CLUSTER_ROLE_BINDING, &role, binding)
            .await;
        let mut kubeconfig = sandbox.cluster.kubeconfig(&sandbox.cluster.address(), None);
        kubeconfig.auth_infos[0]
            .auth_info
            .as_mut()
            .unwrap()
            .impersonate = Some(user);
        let path = self.directory.path().join(account);
        fs::write(&path, serde_json::to_vec(&kubeconfig).unwrap()).unwrap();
        real::controller(sandbox, &given("cert-manager"), Some(&path), &[])
    }
}

fn port_of(address: &str) -> &str {
    address.rsplit(':').next().unwrap()
}
