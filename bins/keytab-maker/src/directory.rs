//! Principals in Active Directory, each of which is a user.

mod ldif;

use keyrail_kerberos::{Keytab, Principal};
use keyrail_messages::keytabs::{Account, Directory};
use tokio::process::Command;

use self::ldif::User;
use crate::tools::{Failure, MemoryFile, Tools};

const CONNECT_FIX: &str = "check that ldapServer is a domain controller's full name, that ldapTlsCaSecret verifies it, \
    and that userDistinguishedName exists";
const WRITE_FIX: &str = "check schemaDistinguishedName, and that adminPrincipal may create users and set passwords in userDistinguishedName";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DirectoryError {
    #[error("the issuer sent no password: run the same release of both")]
    NoPassword,
    #[error(
        "its user cannot be found after it was written: let adminPrincipal read userDistinguishedName"
    )]
    Invisible,
    #[error("its user has no msDS-KeyVersionNumber: let adminPrincipal read that attribute")]
    NoKeyVersion,
    #[error("the directory ignores case, and has it as {0}: spell the service name as it does")]
    OtherCase(String),
    #[error(
        "its user {0} exists with another password than the one in passwordCacheSecret: \
         restore that Secret, delete the user, or set resetUnknownPasswords in the class"
    )]
    UnknownPassword(String),
}

pub async fn keys(
    tools: &Tools<'_>,
    directory: &Directory,
    trust: &str,
    account: &Account,
) -> Result<Keytab, Failure> {
    let principal = &account.principal;
    let password = account
        .password
        .as_ref()
        .ok_or(DirectoryError::NoPassword)?;
    let ldap = Ldap {
        tools,
        directory,
        trust: MemoryFile::new(trust.as_bytes())?,
    };
    let is_unknown = |user: &User| {
        password
            .stamp()
            .is_some_and(|stamp| user.stamp != Some(stamp))
    };
    let user = match ldap.find(principal).await? {
        None => {
            ldap.write(
                principal,
                &ldif::create(directory, principal, password, fastrand::alphanumeric),
            )
            .await?
        }
        Some(user) if user.principal != principal.to_string() => {
            return Err(DirectoryError::OtherCase(user.principal).into());
        }
        Some(user) if is_unknown(&user) && directory.resets_unknown_passwords => {
            ldap.write(principal, &ldif::reset(&user, password)).await?
        }
        Some(user) => user,
    };
    if is_unknown(&user) {
        return Err(DirectoryError::UnknownPassword(user.name).into());
    }
    Ok(Keytab::from_password(
        principal,
        password,
        user.key_version.ok_or(DirectoryError::NoKeyVersion)?,
    )?)
}

struct Ldap<'a> {
    tools: &'a Tools<'a>,
    directory: &'a Directory,
    trust: MemoryFile,
}

impl Ldap<'_> {
    async fn find(&self, principal: &Principal) -> Result<Option<User>, Failure> {
        let mut search = self.command("ldapsearch");
        search.args([
            "-LLL",
            "-o",
            "ldif-wrap=no",
            "-b",
            &self.directory.users,
            &ldif::filter(principal),
        ]);
        let found = self.tools.run(search.args(User::ATTRIBUTES)).await?;
        match found.status.success() {
            true => Ok(User::read(&String::from_utf8_lossy(&found.stdout))),
            false => Err(self.tools.diagnose(&found, CONNECT_FIX).await),
        }
    }

    /// Applies a change, and returns the user afterwards. It also succeeds if another replica made
    /// the same change first.
    async fn write(&self, principal: &Principal, change: &str) -> Result<User, Failure> {
        let file = MemoryFile::new(change.as_bytes())?;
        let written = self
            .tools
            .run(self.command("ldapmodify").args(["-f", &file.path()]))
            .await?;
        if written.status.success() {
            tracing::info!(%principal, "wrote a user and its password");
        }
        match (self.find(principal).await?, written.status.success()) {
            (Some(user), true) => Ok(user),
            (Some(user), false)
                if user
                    .stamp
                    .as_ref()
                    .is_some_and(|stamp| ldif::sets(change, stamp)) =>
            {
                Ok(user)
            }
            (None, true) => Err(DirectoryError::Invisible.into()),
            (_, false) => Err(Failure::refused(&written, WRITE_FIX)),
        }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.tools.command(program);
        command
            .env("LDAPTLS_CACERT", self.trust.path())
            .env("LDAPTLS_REQCERT", "demand");
        // Over TLS, Active Directory refuses a second layer of protection, and may ask for channel
        // binding.
        command
            .env("LDAPSASL_CBINDING", "tls-endpoint")
            .args(["-Q", "-N", "-Y", "GSSAPI", "-O", "maxssf=0"]);
        command.args(["-H", &format!("ldaps://{}", self.directory.server)]);
        command
    }
}
