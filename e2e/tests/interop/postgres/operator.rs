//! The operator, and namespaces in which its clusters can run.

use std::{env, process::Command};

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    Cluster, Sandbox, eventually, eventually_within, is_ready,
    kinds::{CONFIG_MAP, CRD, OPERATOR_CONFIGURATION, PERSISTENT_VOLUME, POSTGRESQL, SECRET},
    kubectl, output,
    outside::{Server, free_address, given},
    text, until,
};
use serde_json::{Value, json};

/// Clusters take turns at the one worker.
const TURN: std::time::Duration = std::time::Duration::from_secs(900);
/// What the configuration asks of every cluster, and what the specs of the tests do.
const SECRETS: [&str; 9] = [
    "environment",
    "cloud",
    "exporter",
    "backup",
    "tls",
    "env",
    "sidecar",
    "init",
    "volume",
];
pub const CONFIG: &str = "settings";

pub fn from_secret(secret: &str) -> Value {
    json!([{"name": "VALUE", "valueFrom": {"secretKeyRef": {"name": secret, "key": "KEY"}}}])
}

pub fn container(name: &str, command: &[&str]) -> Value {
    json!({"name": name, "image": "localhost/busybox:dev", "command": command, "env": from_secret(name)})
}

pub async fn start(cluster: &Cluster) -> Server {
    // A run that failed leaves clusters whose finalizers nobody removes.
    for left in cluster
        .all(POSTGRESQL)
        .try_list(&Default::default())
        .await
        .unwrap_or_default()
    {
        let clusters = cluster.within(text(&left["metadata"]["namespace"]), POSTGRESQL);
        clusters
            .patch(
                keyrail_e2e::name(&left),
                json!({"metadata": {"finalizers": null}}),
            )
            .await;
    }
    // The operator writes its own CRDs over ours. They differ between its versions, and 2.0.1
    // cannot create them.
    for name in [POSTGRESQL, OPERATOR_CONFIGURATION].map(|kind| format!("{}.acid.zalan.do", kind.2))
    {
        cluster.all(CRD).delete(&name).await;
        cluster.all(CRD).until_gone(&name).await;
    }
    cluster.define(OPERATOR_CONFIGURATION).await;
    cluster.define(POSTGRESQL).await;
    let _ = kubectl(
        "create clusterrole postgres-pod --verb=* --resource=configmaps,endpoints,pods,services",
    );
    let port: u16 = free_address().rsplit(':').next().unwrap().parse().unwrap();
    let configuration = json!({
        "docker_image": "localhost/database:dev", "workers": 1, "kubernetes_use_configmaps": true,
        "min_instances": -1, "max_instances": -1,
        "sidecars": [container("exporter", &["sleep", "infinity"])],
        "kubernetes": {
            "watched_namespace": "*", "pod_environment_secret": "environment", "pod_environment_configmap": CONFIG,
            "spilo_runasuser": 101, "spilo_runasgroup": 103, "pod_terminate_grace_period": "1s",
            "inherited_annotations": ["owner"], "enable_finalizers": given("no-finalizers") != "true",
            // These are the defaults of its own CRD.
            "secret_name_template": "{username}.{cluster}.credentials.{tprkind}.{tprgroup}",
            "pdb_name_format": "postgres-{cluster}-pdb",
        },
        // A Pod that ends at once can be gone before the operator begins to wait for that.
        "timeouts": {"resource_check_interval": "1s", "pod_deletion_wait_timeout": "5s"},
        "debug": {"debug_logging": true, "enable_database_access": true},
        "aws_or_gcp": {"additional_secret_mount": "cloud", "additional_secret_mount_path": "/cloud"},
        "logical_backup": {"logical_backup_cronjob_environment_secret": "backup"},
        "logging_rest_api": {"api_port": port},
    });
    let configurations = cluster.within("default", OPERATOR_CONFIGURATION);
    configurations
        .create("postgres-operator", json!({"configuration": configuration}))
        .await;
    let mut command = Command::new(given("postgres-operator"));
    command.args([
        "-outofcluster",
        "-noteamsapi",
        "-kubeconfig",
        &env::var("KUBECONFIG").unwrap(),
    ]);
    command.env("OPERATOR_NAMESPACE", "default").env(
        "POSTGRES_OPERATOR_CONFIGURATION_OBJECT",
        "postgres-operator",
    );
    let server = Server::start("postgres-operator", &mut command);
    until("the operator to start", async || {
        server.log().contains("started working in background")
    })
    .await;

    let probe = Site::lacking("environment").await;
    eventually("the gate to learn the configuration", async || {
        let created = probe
            .0
            .objects(POSTGRESQL)
            .try_create("probe", manifest(0, json!({})))
            .await?;
        probe.0.objects(POSTGRESQL).delete("probe").await;
        ensure!(created["spec"]["clone"].is_object());
        Ok(())
    })
    .await;
    server
}

/// The database's programs come from the machine's `/usr`.
pub fn manifest(instances: u8, mut spec: Value) -> Value {
    let programs =
        json!({"name": "usr", "mountPath": "/usr", "volumeSource": {"hostPath": {"path": "/usr"}}});
    let volumes = spec["additionalVolumes"]
        .as_array()
        .into_iter()
        .flatten()
        .cloned()
        .chain([programs])
        .collect();
    let usual = json!({
        "teamId": "acid", "numberOfInstances": instances, "postgresql": {"version": "15"}, "volume": {"size": "1Gi"},
        "users": {"app": []}, "databases": {"shop": "app"}, "preparedDatabases": {"prepared": {}},
        "additionalVolumes": Value::Array(volumes),
    });
    spec.as_object_mut()
        .unwrap()
        .extend(usual.as_object().unwrap().clone());
    json!({"spec": spec})
}

/// A namespace with all that a cluster needs, but for one thing.
pub struct Site(pub Sandbox);

impl Site {
    pub async fn lacking(lack: &str) -> Self {
        let site = Self(Sandbox::new().await);
        for need in SECRETS
            .into_iter()
            .chain([CONFIG])
            .filter(|need| *need != lack)
        {
            site.supply(need).await;
        }
        let namespace = &site.0.namespace;
        let volume = json!({
            "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": "/run/keyrail-pgdata", "type": "DirectoryOrCreate"},
            "claimRef": {"namespace": namespace, "name": "pgdata-db-0"},
        });
        site.0
            .create_cluster_wide(PERSISTENT_VOLUME, namespace, json!({"spec": volume}))
            .await;
        site
    }

    pub async fn supply(&self, need: &str) {
        let (kind, field) = if need == CONFIG {
            (CONFIG_MAP, "data")
        } else {
            (SECRET, "stringData")
        };
        self.0
            .objects(kind)
            .create(need, json!({field: {"KEY": "value"}}))
            .await;
    }

    /// Returns how long after the Pod was ready `app` could log in to its database.
    pub async fn until_whole(&self) -> SignedDuration {
        let pod = eventually_within(TURN, "the database's Pod", async || {
            let pod = self.0.pods().try_get("db-0").await?;
            ensure!(
                is_ready(&pod),
                "its Events are {:#?}",
                self.0.events(&pod).await
            );
            Ok(pod)
        })
        .await;
        let ready = pod["status"]["conditions"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["type"] == "Ready")
            .unwrap();
        let ready: Timestamp = text(&ready["lastTransitionTime"]).parse().unwrap();
        let credentials = "app.db.credentials.postgresql.acid.zalan.do";
        let password = self
            .0
            .cluster
            .secret_value(&self.0.namespace, credentials, "password")
            .await;
        let (password, host) = (
            String::from_utf8(password).unwrap(),
            format!("db.{}.svc.cluster.local", self.0.namespace),
        );
        let ask = async |query: &str| {
            let mut psql = tokio::process::Command::new("psql");
            psql.args(["-h", &host, "-U", "app", "-d", "shop", "-Atc", query])
                .env("PGPASSWORD", &password);
            // Each try starts a program, and the database needs the processor more.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            output(psql.as_std_mut().env("PGCONNECT_TIMEOUT", "2"))
        };
        assert_eq!(
            eventually("psql to log in", async || ask("select current_user").await).await,
            "app\n"
        );
        let took = ready.duration_until(Timestamp::now());
        let prepared = "select count(*) from pg_database where datname = 'prepared'";
        until("the prepared database", async || {
            ask(prepared).await.is_ok_and(|count| count == "1\n")
        })
        .await;
        self.until_running("db").await;
        took
    }

    pub async fn until_running(&self, name: &str) {
        eventually_within(TURN, "the cluster to say Running", async || {
            let cluster = self.0.objects(POSTGRESQL).get(name).await;
            ensure!(
                cluster["status"]["PostgresClusterStatus"] == "Running",
                "it is {cluster}"
            );
            ensure!(
                cluster["spec"]["clone"].is_null()
                    && cluster["metadata"]["labels"]["keyrail.dev/held"].is_null()
            );
            Ok(())
        })
        .await;
    }

    /// Before its namespace goes, or the operator's worker would wait for what has gone already.
    pub async fn remove(&self, name: &str) {
        self.0.objects(POSTGRESQL).delete(name).await;
        eventually_within(TURN, "the operator to clean up", async || {
            ensure!(
                !self
                    .0
                    .objects(SECRET)
                    .exists(&format!("app.{name}.credentials.postgresql.acid.zalan.do"))
                    .await
            );
            Ok(())
        })
        .await;
    }
}
