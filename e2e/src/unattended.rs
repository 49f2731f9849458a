//! Servers that read their files once, with no option that says so, through renewals and a hurried
//! rotation. A client connects to each, afresh and all the time.

use std::time::Duration;

use anyhow::ensure;
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    Options, PodSpec, Sandbox, eventually, eventually_within,
    kinds::{DEPLOYMENT, SERVICE},
    name, plugin,
    replicas::{is_serving, is_still_there, pods_of, until_serving, workload},
    text,
};

pub const PORT: u16 = 8443;
/// What a client says of a certificate that it, or the server, does not accept.
const REFUSALS: &str = "verify error|SSL alert number|400 Bad";

/// A server on [`PORT`] that demands a client's certificate. Its volume is to be at `/tls`.
#[derive(Clone)]
pub struct Server {
    pub pod: PodSpec,
    /// Beside the class, the scope and the lifetime.
    pub options: Options<'static>,
    pub is_postgres: bool,
}

/// One server's Deployment, and its client.
struct Site {
    app: String,
    server: Server,
    client: Value,
}

pub struct Trial {
    pub sandbox: Sandbox,
    pub class: String,
    pub lifetime: Duration,
}

impl Server {
    pub fn new(pod: PodSpec) -> Self {
        Self {
            pod,
            options: &[],
            is_postgres: false,
        }
    }

    /// A script that prints `ok`, `refused` or `unreachable`. It uses the files in its directory.
    fn call(&self, address: &str, host: &str, trust: &str) -> String {
        let client = format!(
            "openssl s_client -tls1_2 -connect {address}:{PORT} -verify_hostname {host} -verify_return_error \
             -CAfile {trust} -cert tls.crt -key tls.key"
        );
        let call = match self.is_postgres {
            true => format!("timeout 5 {client} -starttls postgres </dev/null >$out 2>&1"),
            false => format!(
                r"printf 'GET / HTTP/1.0\r\n\r\n' | timeout 5 {client} -quiet >$out 2>&1; grep -q '^HTTP/1.. 200' $out"
            ),
        };
        format!(
            "out=/tmp/out$$; if {call}; then echo ok; elif grep -qE '{REFUSALS}' $out; \
             then echo refused $(date +%T) $(grep -E '{REFUSALS}' $out); else echo unreachable; fi"
        )
    }
}

impl Trial {
    pub async fn new(lifetime: Duration) -> Self {
        let sandbox = Sandbox::new().await;
        let class = sandbox.quick_class(json!({})).await;
        Self {
            sandbox,
            class,
            lifetime,
        }
    }

    pub fn with_volume(&self, pod: PodSpec, more: Options<'_>) -> PodSpec {
        let lifetime = format!("{}s", self.lifetime.as_secs());
        let own = [
            ("class", &*self.class),
            ("backend.autotls.cert.lifetime", &lifetime),
        ];
        pod.inline("tls", &[&own, more].concat())
    }

    /// Runs each server as a Deployment of one and of three. `meanwhile` runs before the rotation.
    pub async fn run(&self, servers: &[Server], meanwhile: impl Future<Output = ()>) {
        let sizes = servers.iter().flat_map(|server| [(server, 1), (server, 3)]);
        let sites = join_all(sizes.map(|(server, size)| self.start(server, size))).await;
        let (began, sandbox) = (Instant::now(), &self.sandbox);
        let until_age = async |age| {
            let has_lasted = async || ensure_that(began.elapsed() >= age);
            eventually_within(age * 2, "lifetimes to pass", has_lasted).await;
        };
        let story = async {
            tokio::join!(meanwhile, until_age(self.lifetime * 2));
            let within = self.lifetime.as_secs();
            let (status, output) =
                plugin::run(&format!("rotate-ca {} --within {within}s", self.class)).await;
            assert!(status == 0 && output.contains("Complete"), "{output}");
            until_age(self.lifetime * 3).await;
        };
        let watch = eventually_within(self.lifetime * 5, "the end", async || {
            for Site { app, .. } in &sites {
                let pods = pods_of(sandbox, app).await;
                assert!(
                    pods.iter().any(is_serving),
                    "{app} has no ready Pod at {}",
                    Timestamp::now()
                );
            }
            ensure_that(false)
        });
        tokio::select! {
            () = story => {}
            () = watch => {}
        }
        for site in &sites {
            self.check(site).await;
        }
    }

    async fn start(&self, server: &Server, size: usize) -> Site {
        let (sandbox, app) = (&self.sandbox, format!("{}-{size}", server.pod.name));
        let scope = format!("service={app}");
        let mut pod = self.with_volume(
            server.pod.clone(),
            &[&[("scope", &*scope)], server.options].concat(),
        );
        pod.manifest["spec"]["containers"][0]["readinessProbe"] =
            json!({"tcpSocket": {"port": PORT}, "periodSeconds": 1});
        workload(sandbox, DEPLOYMENT, &app, size, pod).await;
        let service = json!({"spec": {"selector": {"app": app}, "ports": [{"port": PORT}]}});
        sandbox.objects(SERVICE).create(&app, service).await;
        until_serving(sandbox, &app, size).await;

        // It keeps its first certificate, which lasts a day, to try that again at the end.
        let (host, client) = (self.host(&app), format!("to-{app}"));
        let call = server.call(&host, &host, "ca.crt");
        let script = format!(
            "cp -rL /tls/..data /tmp/old; set +e; while sleep 0.5; do cd -P /tls/..data; {call}; done"
        );
        let mut pod = PodSpec::new("")
            .running(&script)
            .inline("tls", &[("class", &self.class)]);
        pod.manifest["spec"]["containers"][0]["volumeMounts"][0]["readOnly"] = true.into();
        workload(sandbox, DEPLOYMENT, &client, 1, pod).await;
        let site = Site {
            client: until_serving(sandbox, &client, 1).await.remove(0),
            server: server.clone(),
            app,
        };
        self.until_old_certificate_is(&site, "ok").await;
        site
    }

    fn host(&self, app: &str) -> String {
        format!("{app}.{}.svc.cluster.local", self.sandbox.namespace)
    }

    /// Tries the client's first certificate at each of the server's Pods.
    async fn until_old_certificate_is(&self, site: &Site, expected: &str) {
        eventually(
            &format!("{} to answer the first certificate", site.app),
            async || {
                let pods = pods_of(&self.sandbox, &site.app).await;
                ensure!(pods.iter().any(is_serving), "no Pod serves");
                for pod in pods.iter().filter(|it| is_serving(it)) {
                    let call = site.server.call(
                        text(&pod["status"]["podIP"]),
                        &self.host(&site.app),
                        "/tls/ca.crt",
                    );
                    let answer = self
                        .sandbox
                        .exec(&site.client, &format!("cd /tmp/old; set +e; {call}"))?;
                    ensure!(
                        answer.trim() != "unreachable",
                        "{} is unreachable",
                        name(pod)
                    );
                    assert!(answer.starts_with(expected), "{}: {answer}", name(pod));
                }
                Ok(())
            },
        )
        .await;
    }

    async fn check(&self, site: &Site) {
        let (sandbox, app) = (&self.sandbox, &site.app);
        assert!(
            is_still_there(sandbox, &site.client).await,
            "the client of {app} was restarted"
        );
        let log = sandbox.pods().logs(name(&site.client)).await.unwrap();
        let count = |word| log.lines().filter(|it| *it == word).count();
        let (served, unreachable) = (count("ok"), count("unreachable"));
        eprintln!("{app}: {served} connections served, and {unreachable} that reached no Pod");
        let others = log.lines().filter(|it| !["ok", "unreachable"].contains(it));
        assert_eq!(Vec::from_iter(others), [""; 0], "{app}");
        // The servers do not drain, so a connection can meet one that is just stopping.
        assert!(served > unreachable * 10, "{app}: {log}");
        self.until_old_certificate_is(site, "refused").await;
    }
}

fn ensure_that(holds: bool) -> anyhow::Result<()> {
    ensure!(holds, "not yet");
    Ok(())
}
