use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Reference;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KerberosKeytab {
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
    pub admin_principal: String,
    /// What volumes may list in `kerberos.service.names`. Unset, any name may be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_service_names: Option<Vec<String>>,
    /// Sections and settings that are merged into each volume's `krb5.conf`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_krb5_conf: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum KerberosAdmin {
    /// Through MIT's kadmin.
    #[serde(rename_all = "camelCase")]
    Mit { kadmin_server: String },
    /// As users in Active Directory.
    ActiveDirectory(ActiveDirectory),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ActiveDirectory {
    /// The fully qualified name of a domain controller.
    pub ldap_server: String,
    /// The Secret whose key `ca.crt` verifies the domain controller.
    pub ldap_tls_ca_secret: Reference,
    /// The Secret that keeps the passwords of the users that were created.
    pub password_cache_secret: Reference,
    /// Where users are created.
    pub user_distinguished_name: String,
    pub schema_distinguished_name: String,
    /// Unset, the directory chooses each `samAccountName`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generate_sam_account_name: Option<SamAccountName>,
    /// Whether a user whose password is not in `passwordCacheSecret` gets a new one, which ends its older keytabs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset_unknown_passwords: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SamAccountName {
    #[serde(default)]
    pub prefix: String,
    /// Random characters follow the prefix up to this length.
    #[serde(default = "twenty")]
    pub total_length: u8,
}

fn twenty() -> u8 {
    20
}
