//! The CSI providers of Vault and AWS, as DaemonSets.

use std::{fs, process::Command};

use anyhow::ensure;
use keyrail_api::secrets_store::DRIVER;
use keyrail_e2e::{
    NODE1_IP, PodSpec, Sandbox, eventually,
    kinds::{CONFIG_MAP, DAEMON_SET, Kind, PROVIDER_CLASS, SECRET, SERVICE_ACCOUNT},
    openssl, output,
    outside::{Server, given},
    provider::{self, Dedicated, SOCKETS},
    syncs::fills_secrets_and_rolls_once,
    text,
};
use serde_json::{Value, json};

use crate::vault::Vault;

const BINDING: Kind = Kind(
    "rbac.authorization.k8s.io/v1",
    "ClusterRoleBinding",
    "clusterrolebindings",
);

struct Provider {
    name: &'static str,
    arguments: Value,
    variables: Value,
    host_aliases: Value,
    parameters: Value,
}

impl Provider {
    fn daemon_set(&self) -> Value {
        let program = given(&format!("{}-provider", self.name));
        let container = json!({
            "name": "provider", "image": "localhost/busybox:dev", "command": [program], "args": self.arguments,
            "env": self.variables,
        });
        let pod = json!({"containers": [container], "serviceAccountName": "provider", "hostAliases": self.host_aliases});
        provider::daemon_set(pod, &[&program, "/tmp"])
    }

    /// The store's one secret is the file `password`, and `put` sets it.
    async fn mounts_rotates_and_syncs(&self, sandbox: &Sandbox, put: impl Fn(&str)) {
        let taint = Dedicated::taint();
        let set = format!("csi-provider-{}", self.name);
        sandbox
            .objects(DAEMON_SET)
            .create(&set, self.daemon_set())
            .await;
        put("first");
        let synced = json!({"secretName": "db", "type": "Opaque", "data": [{"objectName": "password", "key": "key"}]});
        let spec = json!({"provider": self.name, "parameters": self.parameters, "secretObjects": [synced]});
        let metadata = json!({"annotations": {"keyrail.dev/rotation-interval": "3s"}});
        sandbox
            .objects(PROVIDER_CLASS)
            .create("app", json!({"metadata": metadata, "spec": spec}))
            .await;

        let tolerations = taint.tolerations();
        let source = json!({"driver": DRIVER, "readOnly": true, "volumeAttributes": {"secretProviderClass": "app"}});
        let on = async |node: &str| {
            let pod = PodSpec::new(node)
                .volume("store", "csi", source.clone())
                .with("tolerations", tolerations.clone());
            let mut pod = pod.with("nodeSelector", json!({"kubernetes.io/hostname": node}));
            let from = json!({"secretKeyRef": {"name": "db", "key": "key"}});
            pod.manifest["spec"]["containers"][0]["env"] =
                json!([{"name": "PASSWORD", "valueFrom": from}]);
            sandbox.create(pod).await
        };
        let (plain, dedicated) = (on("node1").await, on("node2").await);
        sandbox.until_ready(&plain).await;
        let cause = format!("{set} does not tolerate the taint dedicated=db:NoSchedule");
        sandbox
            .event(
                &dedicated,
                "NodeNotCovered",
                &[&format!("lacks provider {}", self.name), &cause],
            )
            .await;
        let tolerant = json!({"spec": {"template": {"spec": {"tolerations": tolerations}}}});
        sandbox.objects(DAEMON_SET).patch(&set, tolerant).await;
        sandbox.until_ready(&dedicated).await;

        let inside = |pod| sandbox.exec(pod, "echo $PASSWORD $(cat /store/password)");
        assert_eq!(
            [inside(&plain).unwrap(), inside(&dedicated).unwrap()],
            ["first first\n"; 2]
        );
        put("second");
        eventually("the files and the Secret to follow", async || {
            ensure!([inside(&plain)?, inside(&dedicated)?] == ["first second\n"; 2]);
            ensure!(
                sandbox
                    .cluster
                    .secret_value(&sandbox.namespace, "db", "key")
                    .await
                    == b"second"
            );
            Ok(())
        })
        .await;
        sandbox.pods().delete("node1").await;
        sandbox.pods().delete("node2").await;
        sandbox.objects(SECRET).until_gone("db").await;

        let spec = json!({"provider": self.name, "parameters": self.parameters});
        fills_secrets_and_rolls_once(sandbox, spec, put).await;
    }
}

/// With the ServiceAccount `provider`, which may do anything.
async fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new().await;
    sandbox
        .objects(SERVICE_ACCOUNT)
        .create("provider", json!({}))
        .await;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
    let subject =
        json!({"kind": "ServiceAccount", "name": "provider", "namespace": sandbox.namespace});
    sandbox
        .create_cluster_wide(
            BINDING,
            &sandbox.namespace,
            json!({"roleRef": role, "subjects": [subject]}),
        )
        .await;
    sandbox
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn vault_provider_logs_in_as_the_pod() {
    let (sandbox, vault, folder) = (
        sandbox().await,
        Vault::start().await,
        tempfile::tempdir().unwrap(),
    );
    let reviewer = sandbox
        .objects(SERVICE_ACCOUNT)
        .post_to("provider", "token", json!({"spec": {}}))
        .await;
    let trust = sandbox
        .objects(CONFIG_MAP)
        .until("kube-root-ca.crt", "to be made", |_| true)
        .await;
    let access = [
        format!("kubernetes_host=https://{}", sandbox.cluster.address()),
        format!("kubernetes_ca_cert={}", text(&trust["data"]["ca.crt"])),
        format!("token_reviewer_jwt={}", text(&reviewer["status"]["token"])),
    ];
    vault.run("auth enable kubernetes", &[]);
    vault.run(
        "write auth/kubernetes/config disable_local_ca_jwt=true",
        &access.each_ref().map(String::as_str),
    );
    let policy = folder.path().join("policy");
    fs::write(
        &policy,
        r#"path "secret/data/db" { capabilities = ["read"] }"#,
    )
    .unwrap();
    vault.run("policy write app", &[policy.to_str().unwrap()]);
    let role = "write auth/kubernetes/role/app policies=app bound_service_account_names=default";
    vault.run(
        role,
        &[&format!(
            "bound_service_account_namespaces={}",
            sandbox.namespace
        )],
    );

    let objects = "[{objectName: password, secretPath: secret/data/db, secretKey: password}]";
    let provider = Provider {
        name: "vault",
        arguments: json!([
            format!("-endpoint={SOCKETS}/vault.sock"),
            format!("-vault-addr={}", vault.url)
        ]),
        variables: json!([]),
        host_aliases: json!([]),
        parameters: json!({"roleName": "app", "objects": objects}),
    };
    provider
        .mounts_rotates_and_syncs(&sandbox, |it| {
            vault.run(&format!("kv put secret/db password={it}"), &[])
        })
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn aws_provider_assumes_the_pods_role_and_writes_the_files_itself() {
    // The provider's STS client takes no other endpoint, so the mock gets AWS's own names.
    let hosts = [
        "secretsmanager.us-east-1.amazonaws.com",
        "sts.us-east-1.amazonaws.com",
    ];
    let names = hosts.map(|host| format!("DNS:{host}")).join(",");
    let (sandbox, folder) = (sandbox().await, tempfile::tempdir_in("/tmp").unwrap());
    let request = "req -x509 -config /dev/null -newkey rsa:2048 -nodes -days 1 -subj /CN=moto -keyout key -out crt";
    openssl::run(
        folder.path(),
        &format!("{request} -addext subjectAltName={names}"),
    )
    .unwrap();
    let [certificate, key] =
        ["crt", "key"].map(|name| folder.path().join(name).display().to_string());
    let mut moto = Command::new(given("moto"));
    let moto = Server::start(
        "moto",
        moto.args(["-H", NODE1_IP, "-p", "443", "-c", &certificate, "-k", &key]),
    );
    let (_moto, url) = (
        moto.listening(&format!("{NODE1_IP}:443")).await,
        format!("https://{}", hosts[0]),
    );
    let call = |action: &str, body: Value| {
        // The mock finds the service and the region in the signature's scope.
        let scope = "Authorization: AWS4-HMAC-SHA256 Credential=a/20260101/us-east-1/secretsmanager/aws4_request";
        let target = format!("X-Amz-Target: secretsmanager.{action}");
        let mut curl = Command::new("curl");
        curl.args([
            "--fail-with-body",
            "-sS",
            "--noproxy",
            "*",
            "-H",
            "Content-Type: application/x-amz-json-1.1",
        ]);
        curl.args([
            "--cacert",
            &certificate,
            "--connect-to",
            &format!("::{NODE1_IP}:443"),
        ]);
        output(curl.args(["-H", scope, "-H", &target, "-d", &body.to_string(), &url])).unwrap();
    };
    call(
        "CreateSecret",
        json!({"Name": "password", "SecretString": "none"}),
    );
    let role = json!({"eks.amazonaws.com/role-arn": "arn:aws:iam::123456789012:role/app"});
    sandbox
        .objects(SERVICE_ACCOUNT)
        .patch("default", json!({"metadata": {"annotations": role}}))
        .await;

    let variables = [
        ("SSL_CERT_FILE", certificate.as_str()),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    let provider = Provider {
        name: "aws",
        arguments: json!([format!("--provider-volume={SOCKETS}")]),
        variables: variables
            .iter()
            .map(|(name, value)| json!({"name": name, "value": value}))
            .collect(),
        host_aliases: json!([{"ip": NODE1_IP, "hostnames": hosts}]),
        parameters: json!({"region": "us-east-1", "objects": "[{objectName: password, objectType: secretsmanager}]"}),
    };
    let put = |it: &str| {
        call(
            "PutSecretValue",
            json!({"SecretId": "password", "SecretString": it}),
        )
    };
    provider.mounts_rotates_and_syncs(&sandbox, put).await;
}
