//! The names that a volume's scopes entitle it to.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    net::IpAddr,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::{BadName, ObjectName, PodId, options::trim, scope::Scope};

/// The most names that one volume may have. Far above real use, and within what TLS libraries take.
pub const MAX_NAMES: usize = 1024;

/// A name in a certificate.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Address {
    /// A DNS name, which may start with a wildcard.
    Dns(String),
    /// An IPv4 or IPv6 address.
    Ip(IpAddr),
    /// A URI, such as a SPIFFE ID.
    Uri(String),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(text) | Self::Uri(text) => f.write_str(text),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

impl Address {
    /// Reads a host name that another controller wrote, if a certificate can hold it.
    pub fn host_name(text: &str) -> Option<Self> {
        let text = trim(text);
        let name = text.strip_suffix('.').unwrap_or(text);
        let fits = (1..=253).contains(&name.len()) && name.chars().all(|c| c.is_ascii_graphic());
        fits.then(|| Self::Dns(name.to_owned()))
    }

    /// The form in which names compare: DNS ignores case.
    pub fn folded(&self) -> Self {
        match self {
            Self::Dns(name) => Self::Dns(name.to_ascii_lowercase()),
            other => other.clone(),
        }
    }

    /// Whether it is the DNS name of a Service or a Pod outside `namespace`.
    pub fn is_service_outside(&self, namespace: &ObjectName, domain: &ClusterDomain) -> bool {
        self.namespace(domain)
            .is_some_and(|it| it != namespace.as_str())
    }

    /// Whether it is the DNS name of a Service or a Pod in `namespace`.
    pub fn is_service_within(&self, namespace: &ObjectName, domain: &ClusterDomain) -> bool {
        self.namespace(domain)
            .is_some_and(|it| it == namespace.as_str())
    }

    /// The namespace in a name of the cluster's DNS.
    fn namespace(&self, domain: &ClusterDomain) -> Option<String> {
        let Self::Dns(host) = self else { return None };
        let host = host.trim_end_matches('.').to_ascii_lowercase();
        // Many programs know only the usual domain, whatever the cluster's is.
        let domains = [
            &format!(".{domain}"),
            ".cluster.local",
            ".clusterset.local",
            "",
        ];
        let within = domains.iter().find_map(|domain| {
            let short = host.strip_suffix(domain)?;
            short.strip_suffix(".svc").or(short.strip_suffix(".pod"))
        })?;
        within.rsplit('.').next().map(str::to_owned)
    }
}

/// The cluster's DNS suffix, without a trailing dot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterDomain(ObjectName);

impl Default for ClusterDomain {
    fn default() -> Self {
        Self(ObjectName::known("cluster.local"))
    }
}

impl FromStr for ClusterDomain {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        ObjectName::typed(trim(text).trim_end_matches('.')).map(Self)
    }
}

impl fmt::Display for ClusterDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The addresses of a Pod's listener volumes, by volume name.
pub type ListenerAddresses = BTreeMap<ObjectName, Vec<Address>>;

/// What the API server says about a Pod and its surroundings, from which its names are made.
pub struct NameInputs<'a> {
    /// The Pod that the names are for.
    pub pod: &'a PodId,
    /// The Pod's `spec.subdomain`: the headless Service that gives it a DNS name.
    pub subdomain: Option<&'a str>,
    /// The IP addresses that the scope `pod` adds.
    pub pod_ips: &'a [IpAddr],
    /// The node that the Pod is on.
    pub node: &'a ObjectName,
    /// The IP addresses that the scope `node` adds.
    pub node_ips: &'a [IpAddr],
    /// The addresses that each scope `listener-volume` adds.
    pub listeners: &'a ListenerAddresses,
    /// The suffix of Service names, such as `cluster.local`.
    pub domain: &'a ClusterDomain,
}

impl NameInputs<'_> {
    /// The addresses of `scopes`, in their order, each once.
    pub fn addresses(&self, scopes: &[Scope]) -> Vec<Address> {
        let (mut seen_scopes, mut seen) = (HashSet::new(), HashSet::new());
        let scopes = scopes.iter().filter(|scope| seen_scopes.insert(*scope));
        scopes
            .flat_map(|scope| self.addresses_of(scope))
            .filter(|address| seen.insert(address.folded()))
            .collect()
    }

    fn addresses_of(&self, scope: &Scope) -> Vec<Address> {
        let service =
            |name: &str| Address::Dns(format!("{name}.{}.svc.{}", self.pod.namespace, self.domain));
        let with_ips = |names: Vec<Address>, ips: &[IpAddr]| {
            names
                .into_iter()
                .chain(ips.iter().copied().map(Address::Ip))
                .collect()
        };
        match scope {
            Scope::Node => with_ips(vec![Address::Dns(self.node.to_string())], self.node_ips),
            Scope::Pod => {
                let names = self
                    .subdomain
                    .map(|sub| vec![service(sub), service(&format!("{}.{sub}", self.pod.name))]);
                with_ips(names.unwrap_or_default(), self.pod_ips)
            }
            Scope::Service(name) => vec![service(name)],
            Scope::ListenerVolume(volume) => {
                self.listeners.get(volume).cloned().unwrap_or_default()
            }
        }
    }

    /// The `DC` attributes of a subject, for `domain-components-in-subject-dn`.
    pub fn domain_components(&self) -> Vec<String> {
        let own = [
            Some(self.pod.name.as_str()),
            self.subdomain,
            Some(self.pod.namespace.as_str()),
            Some("svc"),
        ];
        own.into_iter()
            .flatten()
            .chain(self.domain.0.as_str().split('.'))
            .map(str::to_owned)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::scope;

    fn with_web_0<T>(subdomain: Option<&str>, look: impl FnOnce(NameInputs<'_>) -> T) -> T {
        let listener = vec![
            Address::host_name("lb.example.com.").unwrap(),
            Address::Ip([192, 0, 2, 1].into()),
        ];
        look(NameInputs {
            pod: &PodId {
                namespace: "demo".parse().unwrap(),
                name: "web-0".parse().unwrap(),
                uid: "1".parse().unwrap(),
            },
            subdomain,
            pod_ips: &[],
            node: &"node1".parse().unwrap(),
            node_ips: &["10.88.0.1".parse().unwrap(), "fd00::1".parse().unwrap()],
            listeners: &[("in".parse().unwrap(), listener)].into(),
            domain: &"Cluster.Local.".parse().unwrap(),
        })
    }

    #[test]
    fn each_scope_gives_its_names_in_order() {
        for (scopes, subdomain, expected) in [
            ("node", None, "node1 10.88.0.1 fd00::1"),
            ("pod", None, ""),
            (
                "pod",
                Some("web"),
                "web.demo.svc.cluster.local web-0.web.demo.svc.cluster.local",
            ),
            (
                "service=*.Hl,service=b",
                None,
                "*.Hl.demo.svc.cluster.local b.demo.svc.cluster.local",
            ),
            (
                "listener-volume=in,node",
                None,
                "lb.example.com 192.0.2.1 node1 10.88.0.1 fd00::1",
            ),
            (
                "service=web,pod",
                Some("web"),
                "web.demo.svc.cluster.local web-0.web.demo.svc.cluster.local",
            ),
        ] {
            let addresses = with_web_0(subdomain, |pod| {
                pod.addresses(&scope::parse(scopes).unwrap())
            });
            let text = addresses.into_iter().map(|address| match address {
                Address::Dns(name) | Address::Uri(name) => name,
                Address::Ip(ip) => ip.to_string(),
            });
            assert_eq!(text.collect::<Vec<_>>().join(" "), expected, "{scopes}");
        }
    }

    #[test]
    fn only_its_own_namespaces_service_names_are_a_pods() {
        for (host, is_anothers) in [
            ("nn.a.svc.k8s.corp", false),
            ("*.hl.a.svc", false),
            ("lb.example", false),
            ("NN.Prod.svc.k8s.corp", true),
            ("web.prod.svc.cluster.local.", true),
            ("a.prod.svc", true),
            ("*.svc.k8s.corp", true),
            ("web.*.svc", true),
            ("web.prod.svc.clusterset.local", true),
            ("10-1-0-7.prod.pod.k8s.corp", true),
        ] {
            let (namespace, domain) = ("a".parse().unwrap(), "k8s.corp".parse().unwrap());
            assert_eq!(
                Address::Dns(host.into()).is_service_outside(&namespace, &domain),
                is_anothers,
                "{host}"
            );
        }
    }

    #[test]
    fn domain_components_run_from_the_pod_to_the_domain() {
        let components = |subdomain| with_web_0(subdomain, |pod| pod.domain_components());
        assert_eq!(
            components(Some("web")),
            ["web-0", "web", "demo", "svc", "cluster", "local"]
        );
        assert_eq!(
            components(None),
            ["web-0", "demo", "svc", "cluster", "local"]
        );
    }

    #[test]
    fn a_host_name_that_no_certificate_can_hold_is_refused() {
        for text in ["", ".", "a b", "bücher.example"] {
            assert_eq!(Address::host_name(text), None, "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_host_name_is_one_that_a_certificate_can_hold(text in "[a. \n\u{feff}é*]{0,6}") {
            if let Some(Address::Dns(name)) = Address::host_name(&text) {
                prop_assert!(!name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic()));
            }
        }
    }
}
