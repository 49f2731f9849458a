use keyrail_issuance::{kerberos::PrincipalPolicy, policy::Policy};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Reference;

/// The settings of the backend that makes Kerberos keytabs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KerberosKeytab {
    /// The Kerberos realm, such as `EXAMPLE.COM`.
    pub realm_name: String,
    /// The host name or address of the KDC, with an optional port.
    pub kdc: String,
    /// More KDCs, which are tried in this order after `kdc`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub additional_kdcs: Option<Vec<String>>,
    /// How principals are created.
    pub admin: KerberosAdmin,
    /// The Secret whose key `keytab` logs in as `adminPrincipal`.
    pub admin_keytab_secret: Reference,
    /// The principal that creates the Pods' principals, with or without `@REALM`.
    pub admin_principal: String,
    /// The services that volumes may list in `kerberos.service.names`. `*`, which is the default,
    /// allows any, but gives no key that may be a machine's own, such as `host/<node>`. For that, list
    /// the service by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_service_names: Option<Vec<String>>,
    /// Whether every namespace that may use the class may have a principal that another has, such as
    /// `HTTP/<node>`. Otherwise only those may that `policy.namespaces` lists by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_principals: Option<bool>,
    /// Sections and settings that are merged into each volume's `krb5.conf`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_krb5_conf: Option<String>,
}

impl KerberosKeytab {
    /// Who may have which principals, under the class's `policy`.
    pub fn principal_policy(&self, policy: &Policy) -> PrincipalPolicy {
        PrincipalPolicy::new(
            self.allowed_service_names.as_deref(),
            self.share_principals.unwrap_or_default(),
            policy.namespaces.clone(),
        )
    }
}

/// How principals are created in the realm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum KerberosAdmin {
    /// Creates principals through MIT Kerberos's kadmin.
    #[serde(rename_all = "camelCase")]
    Mit {
        /// The host name or address of the kadmin server, with an optional port.
        kadmin_server: String,
    },
    /// Creates principals as users in Active Directory.
    ActiveDirectory(ActiveDirectory),
}

/// The settings for creating principals as Active Directory users.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ActiveDirectory {
    /// The fully qualified name of a domain controller.
    pub ldap_server: String,
    /// The Secret whose key `ca.crt` verifies the domain controller.
    pub ldap_tls_ca_secret: Reference,
    /// The Secret that keeps the passwords of the users that were created.
    pub password_cache_secret: Reference,
    /// The container in which users are looked for and created, such as
    /// `CN=Users,DC=example,DC=com`.
    pub user_distinguished_name: String,
    /// The directory's schema container, such as `CN=Schema,CN=Configuration,DC=example,DC=com`.
    pub schema_distinguished_name: String,
    /// How to make each new user's `samAccountName`. If unset, the directory chooses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generate_sam_account_name: Option<SamAccountName>,
    /// Whether a user whose password is not in `passwordCacheSecret` gets a new one. Its older
    /// keytabs then stop working.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset_unknown_passwords: Option<bool>,
}

/// How to make the `samAccountName` of a new user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SamAccountName {
    /// The text that each name starts with.
    #[serde(default)]
    pub prefix: String,
    /// Random characters follow the prefix up to this length.
    #[serde(default = "twenty")]
    pub total_length: u8,
}

fn twenty() -> u8 {
    20
}
