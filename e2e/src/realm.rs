//! Kerberos servers of a test's own, on `node1`, and what must hold of a keytab from any of them.

use std::{
    fs::{self, File},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command},
};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{NODE1_IP, Sandbox, Volume, eventually, kinds::SECRET, output};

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

impl Default for Servers {
    fn default() -> Self {
        Self {
            running: Vec::new(),
            directory: TempDir::new_in("/run").unwrap(),
        }
    }
}

impl Servers {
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

pub const REALM: &str = "MIT.TEST";
pub const ADMIN: &str = "my_user$@MIT.TEST";

/// MIT's KDC and kadmind.
pub struct Kdc {
    pub servers: Servers,
    /// The `kerberosKeytab` of a class for it.
    pub settings: Value,
}

impl Kdc {
    pub async fn start(sandbox: &Sandbox) -> Self {
        let (mut servers, [kdc, kadmin, kpasswd]) =
            (Servers::default(), [(); 3].map(|()| free_port()));
        let directory = servers.path("").display().to_string();
        let config = format!(
            "[libdefaults]\ndefault_realm = {REALM}\n[realms]\n{REALM} = {{\n\
             database_name = {directory}/db\nkey_stash_file = {directory}/stash\nacl_file = {directory}/acl\n\
             kdc_listen = {NODE1_IP}:{kdc}\nkdc_tcp_listen = {NODE1_IP}:{kdc}\n\
             kadmind_listen = {NODE1_IP}:{kadmin}\nkpasswd_listen = {NODE1_IP}:{kpasswd}\n}}\n[logging]\ndefault = STDERR\n"
        );
        servers.write("krb5.conf", &config);
        servers.write("acl", &format!("{ADMIN} ae\n"));
        servers
            .run(&["kdb5_util", "create", "-s", "-P", "master"])
            .await;
        for admin in [ADMIN, "powerless"] {
            servers
                .run(&["kadmin.local", "add_principal", "-randkey", admin])
                .await;
            servers
                .run(&["kadmin.local", "ktadd", "-k", "keytab", admin])
                .await;
        }
        servers.start(&["krb5kdc", "-n"], &[kdc]).await;
        servers.start(&["kadmind", "-nofork"], &[kadmin]).await;
        let settings = json!({
            "realmName": REALM,
            "kdc": format!("{NODE1_IP}:{kdc}"),
            "admin": {"mit": {"kadminServer": format!("{NODE1_IP}:{kadmin}")}},
            "adminKeytabSecret": servers.share(sandbox, "admin", "keytab").await,
            "adminPrincipal": ADMIN,
        });
        Self { servers, settings }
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
