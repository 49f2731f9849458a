//! The issuer's question for the keytab-maker. It always travels sealed, to a key that only keytab-makers hold.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use keyrail_kerberos::{Keytab, Password, Principal, Realm, Server};
use keyrail_volume::options;
use serde::{Deserialize, Serialize};

use crate::{
    Bus, Question, Service,
    credentials::{self, NoCredentials},
    listeners::Resolution,
};

/// Asks for the keys of principals, which are created if need be. Asking again resumes the same work.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MakeKeytab {
    pub pass: Pass,
    pub access: Access,
    pub accounts: Vec<Account>,
}

impl Question for MakeKeytab {
    const SERVICE: Service = Service::Keytab;
    type Answer = Resolution<Keytab>;
}

/// The reason of a notice about work that has not failed, and only needs more time.
pub const IN_PROGRESS: &str = "WaitingForKdc";

/// Shows that the issuer asks. The subject alone would not: NATS can send on any.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pass(options::Password);

/// All that it takes to administer a realm, so the keytab-maker needs no right to read Secrets.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    pub realm: Realm,
    pub kdcs: Vec<Server>,
    pub admin: Principal,
    pub admin_keytab: Keytab,
    pub database: Database,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Database {
    Mit { kadmin: Server },
    ActiveDirectory { directory: Directory, trust: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Directory {
    pub server: Server,
    /// The distinguished name under which users are looked for and created.
    pub users: String,
    pub schema: String,
    pub account_names: Option<AccountNames>,
    pub resets_unknown_passwords: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AccountNames {
    pub prefix: String,
    pub random_characters: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub principal: Principal,
    /// For Active Directory. It is saved already, so no crash can lose it.
    pub password: Option<Password>,
}

impl Bus {
    /// For the issuer.
    pub fn pass(&self) -> Result<Pass, NoCredentials> {
        let pass = credentials::read(&self.credentials, credentials::PASS)?;
        Ok(Pass(options::Password(pass.trim().to_owned())))
    }

    /// For the keytab-maker.
    pub fn accepts(&self, Pass(options::Password(shown)): &Pass) -> Result<bool, NoCredentials> {
        let passes = credentials::read(&self.credentials, credentials::PASSES)?;
        Ok(passes
            .split_whitespace()
            .any(|pass| verify_slices_are_equal(pass.as_bytes(), shown.as_bytes()).is_ok()))
    }
}
