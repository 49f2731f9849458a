//! Runs MIT's and OpenLDAP's programs as a realm's administrator.
//!
//! No shell is involved, no secret is an argument, and every file exists only in this process's
//! memory.

use std::{
    fs::File,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, Write},
    os::fd::AsRawFd,
    process::{Output, Stdio},
    time::Duration,
};

use keyrail_kerberos::{NoKey, config::Config};
use keyrail_messages::keytabs::Access;
use keyrail_volume::duration::Spelled;
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::{
    process::Command,
    time::{Instant, timeout},
};

use crate::lockout::REJECTIONS;

const LOGIN_FIX: &str = "check the class's kdc, adminPrincipal and adminKeytabSecret";
const MAX_STDERR_CHARS: usize = 600;

/// Completes "cannot get the keys of x: …".
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the keytab-maker cannot keep a file in memory: {0}")]
    Memory(#[from] io::Error),
    #[error("the keytab-maker cannot run {0} ({1}): use the image that `cargo xtask images` makes")]
    CannotRun(String, io::Error),
    #[error("{} got no answer in {}: check that keytab-maker's Pods can reach the class's servers", .0, Spelled(*.1))]
    Timeout(String, Duration),
    #[error("{message}: {fix}")]
    Refused { message: String, fix: &'static str },
    #[error(transparent)]
    Directory(#[from] crate::directory::DirectoryError),
    #[error(transparent)]
    NoKey(#[from] NoKey),
}

impl Failure {
    /// A failure that quotes the tool's stderr. That is safe: it names principals and servers, and
    /// never keys.
    pub fn refused(output: &Output, fix: &'static str) -> Self {
        let words: Vec<_> = String::from_utf8_lossy(&output.stderr)
            .split_whitespace()
            .map(str::to_owned)
            .collect();
        let message = if words.is_empty() {
            format!("a tool ended with {}", output.status)
        } else {
            words.join(" ")
        };
        Self::Refused {
            message: message.chars().take(MAX_STDERR_CHARS).collect(),
            fix,
        }
    }
}

/// An anonymous file in memory. It is gone when this value is dropped or the process ends.
pub struct MemoryFile(File);

impl MemoryFile {
    pub fn new(content: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create("keyrail", MemfdFlags::CLOEXEC)?);
        file.write_all(content)?;
        Ok(Self(file))
    }

    /// Children open it through our own descriptor, so none inherits the files of another realm.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

pub struct Tools<'a> {
    pub access: &'a Access,
    pub admin_keytab: MemoryFile,
    config: MemoryFile,
    call_timeout: Duration,
}

impl<'a> Tools<'a> {
    pub fn new(access: &'a Access, call_timeout: Duration) -> io::Result<Self> {
        let config = MemoryFile::new(
            Config::new(&access.realm, &access.kdcs, None, &[])
                .to_string()
                .as_bytes(),
        )?;
        Ok(Self {
            access,
            admin_keytab: MemoryFile::new(&access.admin_keytab.to_bytes())?,
            config,
            call_timeout,
        })
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("KRB5_CONFIG", self.config.path())
            .env("KRB5CCNAME", "MEMORY:")
            .env("LC_ALL", "C");
        command.env(
            "KRB5_CLIENT_KTNAME",
            format!("FILE:{}", self.admin_keytab.path()),
        );
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Runs `command` and returns its output, whatever its exit status. It is killed on timeout.
    pub async fn run(&self, command: &mut Command) -> Result<Output, Failure> {
        if let Some(message) = REJECTIONS.active(self.login(), Instant::now()) {
            return Err(Failure::Refused {
                message,
                fix: LOGIN_FIX,
            });
        }
        let program = command.as_std().get_program().display().to_string();
        match timeout(self.call_timeout, command.output()).await {
            Ok(output) => output.map_err(|error| Failure::CannotRun(program, error)),
            Err(_) => Err(Failure::Timeout(program, self.call_timeout)),
        }
    }

    fn login(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((
            self.access.admin.to_string(),
            &*self.access.admin_keytab.to_bytes(),
        ))
    }

    /// Explains a failed command. kadmin and LDAP hide why a login failed, so this tries `kinit`,
    /// and reports its error if it fails too.
    pub async fn diagnose(&self, output: &Output, fix: &'static str) -> Failure {
        let mut kinit = self.command("kinit");
        kinit.args([
            "-k",
            "-t",
            &self.admin_keytab.path(),
            &self.access.admin.to_string(),
        ]);
        match self.run(&mut kinit).await {
            Ok(login) if !login.status.success() => {
                let failure = Failure::refused(&login, LOGIN_FIX);
                if let Failure::Refused { message, .. } = &failure {
                    REJECTIONS.record(self.login(), message, Instant::now());
                }
                failure
            }
            Err(rejected @ Failure::Refused { .. }) => rejected,
            _ => Failure::refused(output, fix),
        }
    }
}

#[cfg(test)]
mod tests {
    use keyrail_kerberos::{Keytab, Principal};
    use keyrail_messages::keytabs::Database;

    use super::*;

    #[tokio::test]
    async fn a_tool_reads_its_files_and_is_given_up_on_at_the_deadline() {
        let (realm, kadmin) = ("R".parse().unwrap(), "kdc.invalid".parse().unwrap());
        let (admin, database) = (
            Principal::typed("a", &realm).unwrap(),
            Database::Mit { kadmin },
        );
        let access = Access {
            realm,
            kdcs: Vec::new(),
            admin,
            admin_keytab: Keytab::default(),
            database,
        };
        let tools = Tools::new(&access, Duration::from_secs(600)).unwrap();
        assert_eq!(
            tools
                .run(tools.command("cat").arg(tools.admin_keytab.path()))
                .await
                .unwrap()
                .stdout,
            [5, 2]
        );

        tokio::time::pause();
        let failure = tools
            .run(tools.command("sleep").arg("infinity"))
            .await
            .unwrap_err();
        assert!(
            failure
                .to_string()
                .starts_with("sleep got no answer in 10m"),
            "{failure}"
        );
    }
}
