//! Which addresses a listener may add. A tenant can write them, and a client in the cluster completes
//! a short name with `<its namespace>.svc.<domain>` and `svc.<domain>`.

use std::{collections::HashSet, net::IpAddr};

use keyrail_volume::{ObjectName, address::Address};

use crate::request::Facts;

/// Whoever names a namespace so breaks the cluster's DNS anyway, and must not also stop every
/// listener.
const PUBLIC_SUFFIXES: [&str; 3] = ["com", "net", "org"];
/// With those and the countries' two letters, what makes `a.b` a domain and not a Service. Many other
/// top-level domains, such as `bank`, `dev` and `prod`, are as likely to be a namespace.
const OTHER_SUFFIXES: [&str; 8] = [
    "edu", "example", "gov", "internal", "invalid", "lan", "local", "test",
];

/// What other namespaces have, of all that some listener addresses could stand for.
#[derive(Clone, Debug, Default)]
pub struct Neighbours {
    namespaces: HashSet<String>,
    addresses: HashSet<Address>,
    /// Those that the namespace's own Services have.
    own: HashSet<Address>,
}

impl Neighbours {
    /// Looks up the listener `addresses` of a Pod in `own`.
    ///
    /// `services` has each Service's namespace and its addresses, folded. They must be those that the
    /// cluster gave it: with `externalIPs`, a tenant could claim a neighbour's.
    pub fn of<'a>(
        own: &ObjectName,
        addresses: impl IntoIterator<Item = &'a Address>,
        has_namespace: impl Fn(&str) -> bool,
        services: impl IntoIterator<Item = (&'a str, &'a [Address])>,
    ) -> Self {
        let addresses: HashSet<_> = addresses.into_iter().map(canonical).collect();
        let last_labels = addresses.iter().filter_map(|address| match address {
            Address::Dns(name) => name.rsplit('.').next(),
            _ => None,
        });
        let (mut ours, mut theirs) = (HashSet::new(), HashSet::new());
        for (namespace, all) in services {
            let side = if namespace == own.as_str() {
                &mut ours
            } else {
                &mut theirs
            };
            side.extend(all.iter().filter(|it| addresses.contains(it)));
        }
        Self {
            namespaces: last_labels
                .filter(|it| has_namespace(it))
                .map(str::to_owned)
                .collect(),
            // Load balancers may give one address to the Services of several namespaces.
            addresses: theirs.difference(&ours).copied().cloned().collect(),
            own: ours.into_iter().cloned().collect(),
        }
    }

    pub(crate) fn is_own(&self, address: &Address) -> bool {
        self.own.contains(address)
    }

    pub(crate) fn is_theirs(&self, address: &Address) -> bool {
        self.addresses.contains(address)
    }
}

/// The form that a client would compare.
pub fn canonical(address: &Address) -> Address {
    match address.folded() {
        Address::Dns(name) => {
            let name = name.trim_end_matches('.');
            let ip = name.parse().map(|ip: IpAddr| ip.to_canonical());
            ip.map_or_else(|_| Address::Dns(name.to_owned()), Address::Ip)
        }
        Address::Ip(ip) => Address::Ip(ip.to_canonical()),
        uri => uri,
    }
}

/// Why a listener in `namespace` may add `address` only if the class lists it. This completes
/// "the address …".
pub fn hazard(
    address: &Address,
    namespace: &ObjectName,
    facts: &Facts<'_>,
) -> Option<&'static str> {
    const LOOPBACK: &str = "is every Pod's loopback";
    let address = canonical(address);
    match &address {
        Address::Ip(ip) if ip.is_loopback() || ip.is_unspecified() => Some(LOOPBACK),
        // A NodePort listener has its node's address or host name.
        Address::Ip(ip) if facts.node_ips.contains(ip) => None,
        Address::Dns(name) if is_host_name_of(name, facts.node) => None,
        _ if address.is_service_within(namespace, facts.domain) => None,
        _ if facts.neighbours.addresses.contains(&address) => {
            Some("belongs to a Service in another namespace")
        }
        Address::Dns(name) if name.contains('*') => Some("is a wildcard"),
        Address::Dns(name) if is_localhost(name) => Some(LOOPBACK),
        Address::Dns(name) if is_short_name(name, namespace, facts.neighbours) => {
            Some("can be the short name of a Service in another namespace")
        }
        _ => None,
    }
}

/// Whether a policy's item of this text would allow no more than a certificate with it does. Items are
/// patterns, so `*.*` would allow every short name.
pub fn can_be_listed(address: &Address) -> bool {
    let Address::Dns(name) = address else {
        return true;
    };
    match name.strip_prefix("*.") {
        Some(domain) => is_host_name(domain) && domain.contains('.'),
        None => is_host_name(name),
    }
}

fn is_host_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    name.split('.')
        .all(|label| !label.is_empty() && label.chars().all(is_plain))
}

fn is_host_name_of(name: &str, node: &ObjectName) -> bool {
    node.as_str() == name || node.as_str().split('.').next() == Some(name)
}

fn is_localhost(name: &str) -> bool {
    name == "localhost" || name == "localhost.localdomain" || name.ends_with(".localhost")
}

/// Whether it is `<service>`, `<service>.<namespace>` or `<pod>.<service>.<namespace>` to a client in
/// the cluster, for a namespace that is not `own`.
fn is_short_name(name: &str, own: &ObjectName, neighbours: &Neighbours) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    let exists = neighbours.namespaces.contains(last);
    match name.split('.').count() {
        _ if !is_host_name(name) => false,
        1 => true,
        _ if last == own.as_str() || PUBLIC_SUFFIXES.contains(&last) => false,
        // The namespace may yet be created, and the certificate would still be valid.
        2 => exists || !(last.len() == 2 || OTHER_SUFFIXES.contains(&last)),
        3 => exists,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Address {
        text.parse()
            .map_or_else(|_| Address::Dns(text.to_owned()), Address::Ip)
    }

    /// For a Pod of `shop` on `node1.ec2.internal`.
    fn hazard_of(asked: &Address) -> Option<&'static str> {
        let own = "shop".parse().unwrap();
        let services = [
            ("default", vec!["10.96.0.1"]),
            ("bank", vec!["bank.elb.example", "192.0.2.1", "10.0.0.1"]),
            ("shop", vec!["10.96.0.7", "192.0.2.1"]),
        ]
        .map(|(namespace, all)| (namespace, Vec::from_iter(all.into_iter().map(address))));
        let neighbours = Neighbours::of(
            &own,
            [asked],
            |it| ["default", "shop", "qa", "internal", "com"].contains(&it),
            services
                .iter()
                .map(|(namespace, all)| (*namespace, &all[..])),
        );
        let facts = Facts {
            node: &"node1.ec2.internal".parse().unwrap(),
            node_ips: &["10.0.0.1".parse().unwrap()],
            listeners: &Default::default(),
            neighbours: &neighbours,
            domain: &"k8s".parse().unwrap(),
        };
        hazard(asked, &own, &facts)
    }

    #[test]
    fn what_could_be_another_namespaces_needs_consent() {
        for (texts, words) in [
            (
                "kubernetes.default Kubernetes.DEFAULT. db.bank db.qa db-0.db.qa db kubernetes",
                "short name",
            ),
            ("*.example.com w*.example.com *.bank *", "wildcard"),
            (
                "localhost LOCALHOST. a.localhost localhost.localdomain",
                "loopback",
            ),
            (
                "127.0.0.1 127.8.0.1 ::1 ::ffff:127.0.0.1 0.0.0.0 ::",
                "loopback",
            ),
            (
                "10.96.0.1 ::ffff:10.96.0.1 Bank.elb.example",
                "belongs to a Service",
            ),
        ] {
            for text in texts.split(' ') {
                for asked in [address(text), Address::Dns(text.to_owned())] {
                    let hazard = hazard_of(&asked);
                    assert!(
                        hazard.is_some_and(|it| it.contains(words)),
                        "{text}: {hazard:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn what_listener_operator_gives_needs_none() {
        for text in [
            "web.shop.svc.k8s",
            "*.hl.shop.svc.k8s",
            "web.shop",
            "10.96.0.7",
            "192.0.2.1",
            "10.0.0.1",
            "node1",
            "node1.ec2.internal",
            "198.51.100.7",
            "lb.example",
            "example.com",
            "example.de",
            "lb.example.com",
            "lb.corp.dev",
            "a1.elb.eu-west-1.amazonaws.com",
            "a.b.c.internal",
        ] {
            assert_eq!(hazard_of(&address(text)), None, "{text}");
        }
    }
}
