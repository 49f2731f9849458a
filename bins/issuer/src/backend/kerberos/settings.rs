//! A kerberosKeytab class, and what it gives a volume. These are pure rules.

use std::{fmt::Display, str::FromStr};

use keyrail_api::secret_class::{ActiveDirectory, KerberosAdmin, KerberosKeytab, SamAccountName};
use keyrail_issuance::{kerberos::PrincipalPolicy, policy::Policy};
use keyrail_kerberos::{BadName, Principal, Realm, Server, config::Config};
use keyrail_kube::Key;
use keyrail_messages::keytabs::{AccountNames, Directory};
use keyrail_volume::{
    Notice, Reason,
    address::{Address, ClusterDomain},
    keys,
    options::{BadOption, Format, Options},
};

use crate::{
    backend::fields::{self, BadClass},
    watches::ObjectRef,
};

const MOST_PRINCIPALS: usize = 128;
/// Stackable's products have it in `krb5.conf`, whatever the cluster's domain is.
const USUAL_DOMAIN: &str = "cluster.local";

#[derive(Debug)]
pub struct Settings {
    pub realm: Realm,
    pub kdcs: Vec<Server>,
    pub admin_principal: Principal,
    pub admin_keytab: Key,
    pub admin: Admin,
    pub policy: PrincipalPolicy,
    extra_config: Config,
}

#[derive(Debug)]
pub enum Admin {
    Mit(Server),
    ActiveDirectory {
        directory: Directory,
        trust: Key,
        password_cache: Key,
    },
}

fn read<T: FromStr<Err: Display>>(field: &'static str, text: &str) -> Result<T, BadClass> {
    text.parse()
        .map_err(|fix| BadClass::field(field, text.chars().take(200).collect::<String>(), fix))
}

impl Settings {
    pub fn parse(spec: &KerberosKeytab, policy: &Policy) -> Result<Self, BadClass> {
        let realm = read("realmName", &spec.realm_name)?;
        let more_kdcs = spec
            .additional_kdcs
            .iter()
            .flatten()
            .map(|kdc| read("additionalKdcs", kdc));
        Ok(Self {
            kdcs: [read("kdc", &spec.kdc)]
                .into_iter()
                .chain(more_kdcs)
                .collect::<Result<_, _>>()?,
            admin_principal: Principal::typed(&spec.admin_principal, &realm)
                .map_err(|fix| BadClass::field("adminPrincipal", &spec.admin_principal, fix))?,
            admin_keytab: fields::key("adminKeytabSecret", &spec.admin_keytab_secret)?,
            admin: match &spec.admin {
                KerberosAdmin::Mit { kadmin_server } => {
                    Admin::Mit(read("admin.mit.kadminServer", kadmin_server)?)
                }
                KerberosAdmin::ActiveDirectory(spec) => active_directory(spec)?,
            },
            policy: spec.principal_policy(policy),
            extra_config: read(
                "extraKrb5Conf",
                spec.extra_krb5_conf.as_deref().unwrap_or_default(),
            )?,
            realm,
        })
    }

    /// The server that creates the realm's principals.
    pub fn admin_server(&self) -> &Server {
        match &self.admin {
            Admin::Mit(kadmin) => kadmin,
            Admin::ActiveDirectory { directory, .. } => &directory.server,
        }
    }

    pub fn password_cache(&self) -> Option<&Key> {
        if let Admin::ActiveDirectory { password_cache, .. } = &self.admin {
            Some(password_cache)
        } else {
            None
        }
    }

    pub fn secrets(&self) -> Vec<ObjectRef> {
        let of_directory = match &self.admin {
            Admin::Mit(_) => Vec::new(),
            Admin::ActiveDirectory {
                trust,
                password_cache,
                ..
            } => vec![trust, password_cache],
        };
        of_directory
            .into_iter()
            .chain([&self.admin_keytab])
            .cloned()
            .map(ObjectRef::Secret)
            .collect()
    }

    pub fn config(&self, domain: &ClusterDomain) -> Config {
        let (domain, kadmin) = (
            domain.to_string(),
            if let Admin::Mit(it) = &self.admin {
                Some(it)
            } else {
                None
            },
        );
        let mut domains = vec![USUAL_DOMAIN, &domain];
        domains.dedup();
        Config::new(&self.realm, &self.kdcs, kadmin, &domains).with(&self.extra_config)
    }

    /// Each service at each name, or none for a volume without private parts.
    pub fn principals(
        &self,
        options: &Options,
        names: &[Address],
    ) -> Result<Vec<Principal>, Notice> {
        if let Some(format) = options
            .output
            .format
            .filter(|format| *format != Format::Kerberos)
        {
            return Err(BadOption::value(
                keys::FORMAT,
                format.name(),
                "a kerberosKeytab class gives kerberos",
            )
            .into());
        }
        if options.spiffe {
            return Err(BadOption::value(
                keys::SPIFFE,
                true,
                "a keytab cannot hold a SPIFFE ID: remove it",
            )
            .into());
        }
        let mut principals = Vec::new();
        for service in options
            .kerberos_services
            .iter()
            .filter(|_| options.output.private_parts)
        {
            if let Some(allowed) = self.policy.forbidding(service) {
                let fix = format!(
                    "allowedServiceNames of SecretClass {} has only {allowed:?}",
                    options.class
                );
                return Err(BadOption::value(keys::KERBEROS_SERVICES, service, fix).into());
            }
            for name in names {
                let principal = self.principal(service, name)?;
                principals.extend((!principals.contains(&principal)).then_some(principal));
                if principals.len() > MOST_PRINCIPALS {
                    let fix = format!(
                        "a keytab holds up to {MOST_PRINCIPALS} principals: name fewer services or scopes"
                    );
                    return Err(BadOption::value(
                        keys::KERBEROS_SERVICES,
                        options.kerberos_services.join(","),
                        fix,
                    )
                    .into());
                }
            }
        }
        Ok(principals)
    }

    fn principal(&self, service: &str, name: &Address) -> Result<Principal, Notice> {
        let is_admin = |principal: &Principal| {
            principal
                .name()
                .eq_ignore_ascii_case(self.admin_principal.name())
        };
        let principal = Principal::of_service(service, &name.to_string(), &self.realm);
        principal
            .and_then(|it| {
                if is_admin(&it) {
                    Err(BadName::Reserved)
                } else {
                    Ok(it)
                }
            })
            .map_err(|fault| {
                let cause = match fault {
                    BadName::Reserved => fault.to_string(),
                    _ => {
                        "a principal's host has only ASCII letters, digits and `. _ - :`".to_owned()
                    }
                };
                let fix = "change the service name, or the scope that gives this host";
                Notice::new(
                    Reason::NotAllowed,
                    format_args!("{service}/{name} is refused, because {cause}: {fix}"),
                )
            })
    }
}

fn active_directory(spec: &ActiveDirectory) -> Result<Admin, BadClass> {
    let distinguished =
        |field, text: &str| match text.contains('=') && !text.trim().contains(char::is_control) {
            true => Ok(text.trim().to_owned()),
            false => Err(BadClass::field(
                field,
                text,
                "write a distinguished name, such as `CN=Users,DC=example,DC=com`",
            )),
        };
    let directory = Directory {
        server: read(
            "ldapServer",
            spec.ldap_server
                .trim()
                .trim_start_matches("ldaps://")
                .trim_end_matches('/'),
        )?,
        users: distinguished("userDistinguishedName", &spec.user_distinguished_name)?,
        schema: distinguished("schemaDistinguishedName", &spec.schema_distinguished_name)?,
        account_names: spec
            .generate_sam_account_name
            .as_ref()
            .map(account_names)
            .transpose()?,
        resets_unknown_passwords: spec.reset_unknown_passwords.unwrap_or_default(),
    };
    Ok(Admin::ActiveDirectory {
        directory,
        trust: fields::key("ldapTlsCaSecret", &spec.ldap_tls_ca_secret)?,
        password_cache: fields::key("passwordCacheSecret", &spec.password_cache_secret)?,
    })
}

fn account_names(
    SamAccountName {
        prefix,
        total_length,
    }: &SamAccountName,
) -> Result<AccountNames, BadClass> {
    let room = u8::try_from(prefix.chars().count())
        .ok()
        .and_then(|used| total_length.checked_sub(used));
    let fix = format!("make it shorter than totalLength, which is {total_length}");
    let random_characters = room
        .filter(|room| *room > 0)
        .ok_or_else(|| BadClass::field("generateSamAccountName.prefix", prefix, fix))?;
    Ok(AccountNames {
        prefix: prefix.clone(),
        random_characters,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn over(mut base: Value, changes: &Value) -> Value {
        base.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        base
    }

    fn parse(changes: &Value) -> Result<Settings, BadClass> {
        let least = json!({
            "realmName": "R", "kdc": "kdc", "admin": {"mit": {"kadminServer": "kdc"}},
            "adminKeytabSecret": {"namespace": "ns", "name": "admin"}, "adminPrincipal": "keyrail/host",
        });
        Settings::parse(
            &serde_json::from_value(over(least, changes)).unwrap(),
            &Policy::default(),
        )
    }

    fn directory(changes: &Value) -> Value {
        let secret = json!({"namespace": "ns", "name": "s"});
        let least = json!({
            "ldapServer": "ldaps://dc/", "ldapTlsCaSecret": secret, "passwordCacheSecret": secret,
            "userDistinguishedName": "CN=Users", "schemaDistinguishedName": "CN=Schema",
        });
        json!({"admin": {"activeDirectory": over(least, changes)}})
    }

    fn principals(class: &Value, option: (&str, &str), hosts: &[&str]) -> Result<String, String> {
        let options = Options::parse(&[(keys::CLASS, "c"), option].into_iter().collect()).unwrap();
        let names: Vec<_> = hosts
            .iter()
            .map(|host| Address::Dns((*host).to_owned()))
            .collect();
        let principals = parse(class)
            .unwrap()
            .principals(&options, &names)
            .map_err(|notice| notice.message)?;
        Ok(Vec::from_iter(principals.iter().map(Principal::name)).join(" "))
    }

    #[test]
    fn a_fault_names_its_field() {
        for (changes, field) in [
            (json!({"realmName": "R }"}), "realmName"),
            (json!({"additionalKdcs": ["a", "b c"]}), "additionalKdcs"),
            (json!({"adminPrincipal": "-x"}), "adminPrincipal"),
            (json!({"extraKrb5Conf": "rdns = true"}), "extraKrb5Conf"),
            (directory(&json!({"ldapServer": "ldap://dc"})), "ldapServer"),
            (
                directory(&json!({"userDistinguishedName": "Users"})),
                "userDistinguishedName",
            ),
            (
                directory(&json!({"generateSamAccountName": {"prefix": "abc", "totalLength": 3}})),
                "generateSam",
            ),
        ] {
            assert!(
                parse(&changes).unwrap_err().to_string().starts_with(field),
                "{changes}"
            );
        }
    }

    #[test]
    fn a_volume_gets_each_service_at_each_name_once() {
        let (class, services) = (json!({}), (keys::KERBEROS_SERVICES, "nn, HTTP,nn"));
        assert_eq!(
            principals(&class, services, &["a", "b"]).unwrap(),
            "nn/a nn/b HTTP/a HTTP/b"
        );
        assert_eq!(
            principals(&class, (keys::PARTS, "public"), &["a"]).unwrap(),
            ""
        );
    }

    #[test]
    fn what_a_volume_may_not_have_is_refused_with_the_cause() {
        let many =
            Vec::from_iter((0..=MOST_PRINCIPALS).map(|number| format!("s{number}"))).join(",");
        for (class, option, host, words) in [
            (
                json!({"allowedServiceNames": ["HTTP"]}),
                (keys::KERBEROS_SERVICES, "host"),
                "a",
                "has only [\"HTTP\"]",
            ),
            (
                json!({}),
                (keys::KERBEROS_SERVICES, "krbtgt"),
                "R",
                "never given to Pods",
            ),
            (
                json!({}),
                (keys::KERBEROS_SERVICES, "keyrail"),
                "HOST",
                "never given to Pods",
            ),
            (
                json!({}),
                (keys::KERBEROS_SERVICES, "HTTP"),
                "*.a",
                "a principal's host",
            ),
            (
                json!({}),
                (keys::KERBEROS_SERVICES, &many),
                "a",
                "up to 128",
            ),
            (json!({}), (keys::FORMAT, "tls-pem"), "a", "gives kerberos"),
        ] {
            let refusal = principals(&class, option, &[host]).unwrap_err();
            assert!(refusal.contains(words), "{refusal}");
        }
    }

    #[test]
    fn the_clusters_own_domain_is_in_the_realm() {
        let config = parse(&json!({}))
            .unwrap()
            .config(&"k8s.example".parse().unwrap())
            .to_string();
        assert!(
            config.contains("\n.cluster.local = R\n") && config.contains("\n.k8s.example = R\n"),
            "{config}"
        );
    }
}
