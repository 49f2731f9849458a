//! What only certificates have: a subject that names the workload, and short forms of its names.

use std::net::{Ipv4Addr, Ipv6Addr};

use aws_lc_rs::digest::{SHA256, digest};
use keyrail_volume::{
    Notice, Reason,
    address::{Address, ClusterDomain},
    options::Subject,
    scope::Scope,
};

use crate::request::Workload;

/// One less than X.509's limit, since PostgreSQL cuts user names here.
const LONGEST_COMMON_NAME: usize = 63;
const DIGEST_BYTES: usize = 16;

/// What a class's certificates have, unless a volume says otherwise.
#[derive(Clone, Copy, Debug, Default)]
pub struct CertificateDefaults {
    /// What their subject says.
    pub subject: Subject,
    /// Whether they have the short forms of Service names.
    pub short_names: bool,
}

/// `<namespace>:<ServiceAccount>`, and a warning if that had to be shortened.
///
/// A shortened name ends in a digest of the whole, after a `~`, which no Kubernetes name has. So it
/// is never another workload's, whole or shortened.
pub fn common_name(workload: &Workload<'_>) -> (String, Option<Notice>) {
    let whole = format!("{}:{}", workload.pod.namespace, workload.service_account);
    if whole.len() <= LONGEST_COMMON_NAME {
        return (whole, None);
    }
    let tag = hex::encode(&digest(&SHA256, whole.as_bytes()).as_ref()[..DIGEST_BYTES]);
    let start = &whole[..whole.floor_char_boundary(LONGEST_COMMON_NAME - tag.len() - 1)];
    let short = format!("{start}~{tag}");
    let message = format!(
        "{whole} is over {LONGEST_COMMON_NAME} characters, so the subject is CN={short}: \
         use that in access rules, or a shorter ServiceAccount name"
    );
    (short, Some(Notice::new(Reason::SubjectShortened, message)))
}

/// The name that `spec.hostname` gives the Pod, as it does in an Indexed Job.
pub fn host_name(workload: &Workload<'_>, domain: &ClusterDomain) -> Option<Address> {
    let (host, subdomain) = workload.hostname.zip(workload.subdomain)?;
    let namespace = &workload.pod.namespace;
    Some(Address::Dns(format!(
        "{host}.{subdomain}.{namespace}.svc.{domain}"
    )))
}

/// `<name>.<namespace>.svc`, for each of `names` that is within the workload's namespace.
pub fn without_domain(
    names: &[Address],
    workload: &Workload<'_>,
    domain: &ClusterDomain,
) -> Vec<Address> {
    let (own, domain) = (
        format!(".{}.svc", workload.pod.namespace),
        format!(".{domain}"),
    );
    let shorten = |name: &Address| match name {
        Address::Dns(name) => name
            .strip_suffix(&domain)
            .filter(|it| it.ends_with(&own))
            .map(str::to_owned),
        _ => None,
    };
    names.iter().filter_map(shorten).map(Address::Dns).collect()
}

/// The names that mean something else in another namespace, or outside the cluster.
///
/// Only a Service's own name counts. With `service=db.bank`, the bare form would be a neighbour's.
pub fn unqualified(scopes: &[Scope], workload: &Workload<'_>) -> Vec<Address> {
    let is_label = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let services = scopes.iter().filter_map(|scope| match scope {
        Scope::Service(name) => Some(name.as_str()),
        Scope::Pod => workload.subdomain,
        _ => None,
    });
    services
        .filter(|name| is_label(name))
        .flat_map(|name| {
            [
                format!("{name}.{}", workload.pod.namespace),
                name.to_owned(),
            ]
        })
        .chain(["localhost".to_owned()])
        .map(Address::Dns)
        .chain([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(Address::Ip))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use serde_json::json;

    use super::*;

    fn of(namespace: &str, service_account: &str) -> (String, Option<Notice>) {
        let pod = json!({"namespace": namespace, "name": "web-0", "uid": "1"});
        common_name(&Workload {
            pod: &serde_json::from_value(pod).unwrap(),
            service_account,
            hostname: None,
            subdomain: None,
            ips: &[],
            is_on_host_network: false,
        })
    }

    #[test]
    fn a_name_that_fits_is_whole() {
        assert_eq!(of("shop", "web"), ("shop:web".to_owned(), None));
        assert_eq!(of("shop", &"a".repeat(58)).1, None);
    }

    #[test]
    fn no_two_workloads_share_a_name_however_long_theirs_are() {
        let mut seen = HashSet::new();
        for namespace in 1..=63 {
            for account in (1..=70).chain([253]) {
                let (name, warning) = of(&"a".repeat(namespace), &"a".repeat(account));
                assert!(name.len() <= LONGEST_COMMON_NAME);
                assert_eq!(
                    warning.is_some_and(|it| it.message.contains(&name)),
                    name.contains('~')
                );
                assert!(seen.insert(name));
            }
        }
    }
}
