//! Kerberos servers of a test's own, on `node1`, and what must hold of a keytab from any of them.

use std::{
    fs::{self, File},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command},
};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use keyrail_e2e::{
    FakeNode, NODE1_IP, PodSpec, Sandbox, Volume, eventually,
    kinds::{NODE, SECRET},
    output,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Scene;

/// The servers look for their modules in /usr, so each gets a private view with the unpacked
/// packages in it.
const WITH_PACKAGES: &str = r#"
    [ ! -d "$KEYRAIL_E2E_UNPACKED/usr" ] || (cd "$KEYRAIL_E2E_UNPACKED" && mount -t overlay -o lowerdir=usr:/usr overlay /usr)
    PATH=/usr/sbin:/usr/bin:$PATH exec "$@"
"#;

pub fn free_port() -> u16 {
    TcpListener::bind((NODE1_IP, 0))
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

/// A directory and the servers that run from it. All go when this is dropped.
pub struct Servers {
    running: Vec<Child>,
    directory: TempDir,
}

impl Servers {
    pub fn new() -> Self {
        Self {
            running: Vec::new(),
            directory: TempDir::new_in("/run").unwrap(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-ec", WITH_PACKAGES, "sh"])
            .args(words)
            .current_dir(self.path(""));
        command
            .env("KRB5_CONFIG", self.path("krb5.conf"))
            .env("KRB5_KDC_PROFILE", self.path("krb5.conf"));
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }

    pub async fn run(&self, words: &[&str]) -> String {
        let mut command = self.command(words);
        tokio::task::spawn_blocking(move || output(&mut command))
            .await
            .unwrap()
            .unwrap()
    }

    pub async fn start(&mut self, words: &[&str], ports: &[u16]) {
        let log = self.path(&format!("{}.log", words[0]));
        let lines = File::create(&log).unwrap();
        // Samba ends when its standard input does.
        let mut command = self.command(words);
        command
            .stdin(std::process::Stdio::piped())
            .stdout(lines.try_clone().unwrap())
            .stderr(lines);
        self.running.push(command.spawn().unwrap());
        for port in ports {
            let connect = async || {
                TcpStream::connect((NODE1_IP, *port))
                    .with_context(|| fs::read_to_string(&log).unwrap())
            };
            eventually(&format!("{} to listen", words[0]), connect).await;
        }
    }

    /// Stores a file as the one key of a new Secret, and returns the reference to that.
    pub async fn share(&self, sandbox: &Sandbox, secret: &str, file: &str) -> Value {
        let content = BASE64_STANDARD.encode(fs::read(self.path(file)).unwrap());
        sandbox
            .objects(SECRET)
            .create(secret, json!({"data": {file: content}}))
            .await;
        json!({"namespace": sandbox.namespace, "name": secret})
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        for server in &mut self.running {
            let _ = (server.kill(), server.wait());
        }
    }
}

/// Runs one of MIT's tools with nothing but the volume's own `krb5.conf`.
fn client(volume: &Volume, cache: &TempDir, words: &[&str]) -> Result<String> {
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .current_dir(&volume.0)
        .env("KRB5_CONFIG", volume.0.join("krb5.conf"));
    output(command.env("KRB5CCNAME", cache.path().join("tickets")))
}

/// The keytab's principals without their realm, each with its key version.
pub fn entries(volume: &Volume) -> Vec<(String, u32)> {
    let listing = client(volume, &TempDir::new().unwrap(), &["klist", "-k", "keytab"]).unwrap();
    let entry = |line: &str| {
        let (version, principal) = line.trim().split_once(' ')?;
        Some((
            principal.split_once('@')?.0.to_owned(),
            version.parse().ok()?,
        ))
    };
    let mut entries: Vec<_> = listing.lines().filter_map(entry).collect();
    entries.dedup();
    entries
}

/// Asserts that the keytab has exactly these principals, and that each can log in and accept a
/// ticket for itself.
pub fn assert_works(volume: &Volume, principals: &[String]) {
    assert_eq!(
        Vec::from_iter(entries(volume).into_iter().map(|(name, _)| name)),
        principals
    );
    let cache = TempDir::new().unwrap();
    for principal in principals {
        client(volume, &cache, &["kinit", "-k", "-t", "keytab", principal]).unwrap();
        client(volume, &cache, &["kvno", "-k", "keytab", principal]).unwrap();
    }
}

pub async fn every_scope_works_on_a_dual_stack_node(scene: &Scene) {
    let addresses =
        [FakeNode::IP, "2001:db8::7"].map(|ip| json!({"type": "InternalIP", "address": ip}));
    scene
        .sandbox
        .cluster
        .all(NODE)
        .patch_status(&scene.node.name, json!({"addresses": addresses}))
        .await;
    let options = scene.options(&[("scope", "node,service=web,pod,listener-volume=listener")]);
    let (pod, mount) = scene
        .place(
            PodSpec::new("db-0")
                .with("subdomain", "db")
                .with_listener()
                .inline("data", &options),
        )
        .await;
    scene
        .sandbox
        .give_addresses(&pod, &["db.example.com"])
        .await;
    let volume = mount.publish().await;
    assert_eq!(volume.listing(), ["keytab", "krb5.conf"]);
    let [web, db, own] = ["web", "db", "db-0.db"].map(|name| scene.service(name));
    let hosts = [
        &scene.node.name,
        FakeNode::IP,
        "2001:db8::7",
        &web,
        &db,
        &own,
        "db.example.com",
    ];
    assert_works(&volume, &hosts.map(|host| format!("HTTP/{host}")));
}

pub async fn twenty_pods_share_a_new_principal(scene: &Scene) {
    let options = [
        ("scope", "service=shared"),
        ("kerberos.service.names", "kafka"),
    ];
    let pods = join_all(
        (0..20).map(async |number| scene.inline(&format!("sharer-{number}"), &options).await),
    )
    .await;
    for volume in join_all(pods.iter().map(|(_, mount)| mount.publish())).await {
        assert_works(&volume, &[format!("kafka/{}", scene.service("shared"))]);
    }
}
