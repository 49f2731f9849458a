//! The Kerberos principals in use that a machine or another namespace may have too.

use std::collections::{BTreeMap, BTreeSet};

use keyrail_api::{
    listeners::ListenerScope,
    secret_class::{Backend, KerberosAdmin, KerberosKeytab},
};
use keyrail_issuance::kerberos::is_machine_service;
use keyrail_volume::scope::Scope;

use super::{Gaps, ServedBy, Survey, Use};

/// Stands for every node in a principal, since a Pod may be on any of them next time.
const ANY_NODE: &str = "<node>";

impl Gaps {
    pub(super) fn allow_principals(
        &mut self,
        survey: &Survey,
        uses: &[Use<'_>],
        served_by: ServedBy,
    ) {
        let mut holders = BTreeMap::<_, BTreeSet<_>>::new();
        let mut services = BTreeMap::<_, BTreeSet<_>>::new();
        // One use of each principal through each class is enough to pair with all of its holders.
        let mut samples = BTreeMap::new();
        for it in uses.iter().filter(|it| it.options.output.private_parts) {
            let Backend::KerberosKeytab(spec) = &it.class.backend else {
                continue;
            };
            let (class, hosts) = (&it.class.name, outside_hosts(survey, it));
            for service in &it.options.kerberos_services {
                services.entry(class).or_default().insert(service.as_str());
                for host in &hosts {
                    let principal = (
                        realm(spec),
                        format!("{service}/{host}").to_ascii_lowercase(),
                    );
                    holders
                        .entry(principal.clone())
                        .or_default()
                        .insert(&it.pod.id.namespace);
                    samples.insert((class, service, principal), (it, spec, host.clone()));
                }
            }
        }
        for ((name, service, principal), (Use { class, pod, .. }, spec, host)) in &samples {
            let policy = spec.principal_policy(&class.policy);
            if is_machine_service(service)
                && let Err(mut unlisted) = policy.admit_machines(service, host)
            {
                if served_by == ServedBy::AnyRelease {
                    unlisted.addition = policy.to_list(services[name].iter().copied());
                    unlisted.cause += " (once upgraded, take the other services out again)";
                }
                self.add(class, unlisted);
            }
            for other in &holders[principal] {
                if let Err(unlisted) =
                    policy.share(format_args!("{service}/{host}"), other, &pod.id.namespace)
                {
                    self.add(class, unlisted);
                }
            }
        }
    }
}

fn realm(spec: &KerberosKeytab) -> String {
    let server = match &spec.admin {
        KerberosAdmin::Mit { kadmin_server } => kadmin_server,
        KerberosAdmin::ActiveDirectory(directory) => &directory.ldap_server,
    };
    format!("{} {}", spec.realm_name.trim(), server.trim()).to_ascii_lowercase()
}

/// The hosts of a volume's principals that are no names in its namespace.
fn outside_hosts(survey: &Survey, Use { pod, options, .. }: &Use<'_>) -> Vec<String> {
    let mut hosts = options.dns_names.clone();
    hosts.extend(
        options
            .scopes
            .contains(&Scope::Node)
            .then(|| ANY_NODE.to_owned()),
    );
    for (scope, addresses) in options
        .listener_volumes()
        .filter_map(|it| survey.listener(pod, it))
    {
        let outside = addresses
            .iter()
            .filter(|it| !it.is_service_within(&pod.id.namespace, &survey.domain));
        hosts.extend(outside.map(|address| match scope {
            ListenerScope::Node => ANY_NODE.to_owned(),
            ListenerScope::Cluster => address.to_string(),
        }));
    }
    hosts
}
