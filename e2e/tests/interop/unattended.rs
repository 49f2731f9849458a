//! Promise 7 for nginx, PostgreSQL and a Java server, each with no option but what it demands of its
//! files.

use std::{fs, time::Duration};

use keyrail_e2e::{
    PodSpec,
    kinds::CONFIG_MAP,
    outside::given,
    unattended::{PORT, Server, Trial},
};
use serde_json::json;

fn in_image(name: &str, image: &str, script: &str) -> PodSpec {
    let config = json!({"name": "config"});
    let mut pod = PodSpec::new(name)
        .running(script)
        .volume("config", "configMap", config);
    pod.manifest["spec"]["containers"][0]["image"] = format!("localhost/{image}:dev").into();
    pod
}

fn nginx() -> Server {
    let pod = in_image("nginx", "servers", "exec nginx -c /config/nginx.conf");
    Server::new(pod.with("securityContext", json!({})))
}

fn postgres() -> Server {
    let script = format!(
        "initdb --no-sync /tmp/db >/dev/null; exec postgres -D /tmp/db -h '*' -k '' -p {PORT} -c ssl=on \
         -c ssl_cert_file=/tls/tls.crt -c ssl_key_file=/tls/tls.key -c ssl_ca_file=/tls/ca.crt"
    );
    let user = json!({"runAsUser": 999, "fsGroup": 999});
    Server {
        options: &[("keyrail.dev/key-mode", "0640")],
        is_postgres: true,
        ..Server::new(in_image("postgres", "servers", &script).with("securityContext", user))
    }
}

/// The JDK comes from the machine's `/usr`. Debian keeps its settings in `/etc`.
fn java() -> Server {
    let script = format!(
        "exec {} -XX:TieredStopAtLevel=1 -Xmx64m /config/Https.java {PORT}",
        given("java")
    );
    let mut pod = in_image("java", "database", &script);
    let settings = fs::read_dir("/etc")
        .unwrap()
        .map(|it| it.unwrap().path().display().to_string());
    let paths = settings
        .filter(|it| it.starts_with("/etc/java-"))
        .chain(["/usr".to_owned()]);
    for (number, path) in paths.enumerate() {
        pod = pod.volume(&format!("host{number}"), "hostPath", json!({"path": path}));
        let mounts = pod.manifest["spec"]["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap();
        *mounts.last_mut().unwrap() =
            json!({"name": format!("host{number}"), "mountPath": path, "readOnly": true});
    }
    Server {
        options: &[("format", "tls-pkcs12")],
        ..Server::new(pod)
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn three_servers_are_replaced_in_time_through_three_lifetimes_and_a_hurried_rotation() {
    let trial = Trial::new(Duration::from_secs(240)).await;
    let nginx_conf = format!(
        "daemon off; events {{}} http {{ server {{ listen {PORT} ssl; ssl_certificate /tls/tls.crt; \
         ssl_certificate_key /tls/tls.key; ssl_client_certificate /tls/ca.crt; ssl_verify_client on; \
         location / {{ return 200 hello; }} }} }}"
    );
    let files = json!({"nginx.conf": nginx_conf, "Https.java": include_str!("Https.java")});
    trial
        .sandbox
        .objects(CONFIG_MAP)
        .create("config", json!({"data": files}))
        .await;
    trial.run(&[nginx(), postgres(), java()], async {}).await;
}
