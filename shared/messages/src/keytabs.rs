//! The issuer's question for the keytab-maker. It always travels sealed, to a key that only
//! keytab-makers hold.

use keyrail_kerberos::{Keytab, Password, Principal, Realm, Server};
use keyrail_volume::options;
use serde::{Deserialize, Serialize};

use crate::{Question, Service, listeners::Resolution};

/// Asks for the keys of principals, which are created if need be. Asking again resumes the same
/// work.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MakeKeytab {
    /// Proves that the caller is the issuer.
    pub pass: Pass,
    /// The realm, and the credentials to administer it with.
    pub access: Access,
    /// The principals whose keys go into the keytab.
    pub accounts: Vec<Account>,
}

impl Question for MakeKeytab {
    const SERVICE: Service = Service::Keytab;
    type Answer = Resolution<Keytab>;
}

/// A shared secret that proves that the issuer is asking. The subject alone would not prove it,
/// since the NATS server can publish on any subject.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pass(options::Password);

impl Pass {
    /// From the text of a credentials file.
    pub fn new(text: &str) -> Self {
        Self(options::Password(text.trim().to_owned()))
    }

    /// The secret itself. Compare it in constant time.
    pub fn expose(&self) -> &str {
        &self.0.0
    }
}

/// All that it takes to administer a realm, so the keytab-maker needs no right to read Secrets.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// The realm that the principals belong to.
    pub realm: Realm,
    /// The realm's key distribution centres.
    pub kdcs: Vec<Server>,
    /// The principal that the keytab-maker authenticates as.
    pub admin: Principal,
    /// The keys of `admin`.
    pub admin_keytab: Keytab,
    /// Where principals are created.
    pub database: Database,
}

/// The kind of server that holds a realm's principals, and how to reach it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Database {
    /// MIT Kerberos, administered through kadmin.
    Mit {
        /// The admin server.
        kadmin: Server,
    },
    /// Active Directory, administered over LDAPS.
    ActiveDirectory {
        /// The server, and where its users go.
        directory: Directory,
        /// The CA certificates that the server is verified against, in PEM.
        trust: String,
    },
}

/// Where and how users are created in Active Directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Directory {
    /// The domain controller's LDAPS address.
    pub server: Server,
    /// The distinguished name under which users are looked for and created.
    pub users: String,
    /// The distinguished name of the directory's schema.
    pub schema: String,
    /// How to make a new user's `sAMAccountName`. If unset, the directory chooses one.
    pub account_names: Option<AccountNames>,
    /// Whether to reset the password of an existing user when Keyrail does not know it.
    pub resets_unknown_passwords: bool,
}

/// The pattern of a generated `sAMAccountName`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AccountNames {
    /// The fixed start of the name.
    pub prefix: String,
    /// How many random characters follow the prefix.
    pub random_characters: u8,
}

/// One principal whose keys are wanted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    /// Its full name, with the realm.
    pub principal: Principal,
    /// Its password, for Active Directory. The issuer saves it before asking, so no crash can lose
    /// it.
    pub password: Option<Password>,
}
