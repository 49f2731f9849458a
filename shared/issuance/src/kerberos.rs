//! Which Kerberos principals a namespace may have.
//!
//! A principal's key lasts for ever, and whoever has it can be that service and any of its clients.
//! One whose host is a name in the Pod's namespace is that namespace's alone. These rules are for
//! all other hosts: nodes, and listeners' outside addresses.

use std::fmt;

use keyrail_volume::ObjectName;

use crate::policy::{Addition, Namespaces, Unlisted};

const FIELD: &str = "backend.kerberosKeytab.allowedServiceNames";
const ANY: &str = "*";
/// The services under which an operating system or a directory has keys for a machine.
const MACHINE_SERVICES: [&str; 14] = [
    "afs",
    "cifs",
    "dns",
    "gc",
    "host",
    "ldap",
    "nfs",
    "restrictedkrbhost",
    "root",
    "rpc",
    "rpcss",
    "ssh",
    "termsrv",
    "wsman",
];

/// Whether a machine usually has a principal with this service.
pub fn is_machine_service(service: &str) -> bool {
    MACHINE_SERVICES
        .iter()
        .any(|it| it.eq_ignore_ascii_case(service))
}

/// What a kerberosKeytab class says about principals.
#[derive(Clone, Debug)]
pub struct PrincipalPolicy {
    services: Option<Vec<String>>,
    is_shared_by_all: bool,
    namespaces: Namespaces,
}

impl PrincipalPolicy {
    /// From the class's `allowedServiceNames`, `sharePrincipals` and policy.
    pub fn new(
        services: Option<&[String]>,
        is_shared_by_all: bool,
        namespaces: Namespaces,
    ) -> Self {
        let trimmed = |names: &[String]| names.iter().map(|it| it.trim().to_owned()).collect();
        Self {
            services: services.map(trimmed),
            is_shared_by_all,
            namespaces,
        }
    }

    /// The class's list, if it forbids `service` at every host.
    pub fn forbidding(&self, service: &str) -> Option<&[String]> {
        let is_allowed = self.lists(service) || self.lists(ANY);
        self.services.as_deref().filter(|_| !is_allowed)
    }

    /// Checks that the class consents to giving out a key that a machine has, or usually has.
    pub fn admit_machines(&self, service: &str, host: impl fmt::Display) -> Result<(), Unlisted> {
        if self.lists(service) {
            return Ok(());
        }
        let cause = format_args!("the principal {service}/{host} may be a machine's own");
        Err(Unlisted::new(cause, self.to_list([service])))
    }

    /// What would list `services` by name.
    pub fn to_list<'a>(&self, services: impl IntoIterator<Item = &'a str>) -> Addition {
        let missing = services.into_iter().filter(|it| !self.lists(it));
        Addition::to(FIELD, self.services.as_deref(), missing, &[ANY])
    }

    /// Checks that `namespace` may have a principal that `owner` has.
    ///
    /// Both must be listed by name. A pattern or selector lets in namespaces that nobody has thought of.
    pub fn share(
        &self,
        principal: impl fmt::Display,
        owner: &ObjectName,
        namespace: &ObjectName,
    ) -> Result<(), Unlisted> {
        let is_allowed = owner == namespace || self.is_shared_by_all;
        let addition = (!is_allowed).then(|| self.namespaces.to_list(&[owner, namespace]));
        addition.flatten().map_or(Ok(()), |addition| {
            let cause = format_args!(
                "namespace {owner} has the key of {principal}. Take that from it, as the manual's page on Kerberos says, \
                 or let it and namespace {namespace} both use the class and share their keys"
            );
            Err(Unlisted::new(cause, addition))
        })
    }

    fn lists(&self, service: &str) -> bool {
        self.services.iter().flatten().any(|it| it == service)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::policy::Policy;

    fn policy(services: Value, is_shared_by_all: bool, policy: Value) -> PrincipalPolicy {
        let services: Option<Vec<String>> = from_value(services).unwrap();
        let policy = Policy::parse(from_value(policy).unwrap()).unwrap();
        PrincipalPolicy::new(services.as_deref(), is_shared_by_all, policy.namespaces)
    }

    #[test]
    fn a_machines_service_must_be_listed_by_name() {
        assert!(
            ["host", "HOST", "nfs", "RestrictedKrbHost"]
                .into_iter()
                .all(is_machine_service)
        );
        assert!(!["HTTP", "nn", "kafka"].into_iter().any(is_machine_service));
        for (services, has_host, has_http) in [
            (json!(null), false, true),
            (json!(["*"]), false, true),
            (json!([" host", "*"]), true, true),
            (json!(["host"]), true, false),
        ] {
            let policy = policy(services.clone(), false, json!({}));
            assert_eq!(
                policy.admit_machines("host", "node1").is_ok(),
                has_host,
                "{services}"
            );
            assert_eq!(policy.forbidding("HTTP").is_none(), has_http, "{services}");
        }
    }

    #[test]
    fn only_namespaces_that_are_listed_by_name_share_a_principal() {
        let [a, b] = ["team-a", "team-b"].map(|it| it.parse().unwrap());
        for (namespaces, is_shared_by_all, may_share) in [
            (json!(null), false, false),
            (json!(["*"]), false, false),
            (json!(["team-*"]), false, false),
            (json!(["team-b"]), false, false),
            (json!(["team-a", "team-b", "*"]), false, true),
            (json!(null), true, true),
        ] {
            let policy = policy(
                json!(null),
                is_shared_by_all,
                json!({"namespaces": namespaces}),
            );
            assert_eq!(
                policy.share("HTTP/node1", &a, &b).is_ok(),
                may_share,
                "{namespaces}"
            );
            assert_eq!(policy.share("HTTP/node1", &a, &a), Ok(()));
        }
    }
}
