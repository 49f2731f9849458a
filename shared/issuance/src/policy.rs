//! Who may use a class, and for which names.

mod addition;
mod namespaces;
mod spec;

use std::net::IpAddr;

use ipnet::IpNet;
use keyrail_volume::{ObjectName, address::Address, keys, options::BadOption, scope::Scope};

pub use self::{
    addition::{Addition, ClassPatch, Unlisted},
    namespaces::Namespaces,
    spec::{PolicySpec, ScopeKind},
};
use crate::{
    request::{NameRequest, Workload},
    selector::Labels,
};

/// A field of a policy that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{field} is {value:?}: {fix}")]
pub struct BadPolicy {
    /// Its path in the class's spec, such as `policy.ipRanges`.
    pub field: &'static str,
    /// The value as it was written.
    pub value: String,
    /// What to write instead.
    pub fix: String,
}

/// A class's policy, parsed. The default lets every namespace have the names of its scopes.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Who may use the class.
    pub namespaces: Namespaces,
    ip_ranges: Option<Vec<IpNet>>,
    dns_names: Option<Vec<String>>,
    trust_domain: Option<ObjectName>,
    listener_names: Option<Vec<String>>,
    scopes: Option<Vec<ScopeKind>>,
    unqualified_names: bool,
}

impl Policy {
    /// Checks `spec`, and normalizes its patterns: no spaces around, capitals or trailing dot.
    pub fn parse(spec: PolicySpec) -> Result<Self, BadPolicy> {
        let bad = |field, value: &String, fix: &dyn ToString| BadPolicy {
            field,
            value: value.clone(),
            fix: fix.to_string(),
        };
        let tidy = |texts: Vec<String>| {
            texts
                .iter()
                .map(|text| text.trim().trim_end_matches('.').to_ascii_lowercase())
                .collect()
        };
        let range = |text: &String| {
            let range = text
                .trim()
                .parse()
                .or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
            range.map_err(|_| {
                bad(
                    "policy.ipRanges",
                    text,
                    &"write a range such as `10.0.0.0/8`",
                )
            })
        };
        Ok(Self {
            namespaces: Namespaces::new(spec.namespaces.map(tidy), spec.namespace_selector)?,
            ip_ranges: spec
                .ip_ranges
                .map(|ranges| ranges.iter().map(range).collect())
                .transpose()?,
            dns_names: spec.dns_names.map(tidy),
            listener_names: spec.listener_names.map(tidy),
            scopes: spec.scopes,
            unqualified_names: spec.unqualified_names.unwrap_or(false),
            trust_domain: spec
                .spiffe_trust_domain
                .map(|it| {
                    ObjectName::typed(&it).map_err(|fix| bad("policy.spiffeTrustDomain", &it, &fix))
                })
                .transpose()?,
        })
    }

    /// Checks that `namespace` may use the class. `class` is only for the message.
    pub fn admit(
        &self,
        class: &ObjectName,
        namespace: &ObjectName,
        labels: Option<&Labels>,
    ) -> Result<(), Unlisted> {
        let is_admitted = self.namespaces.admits(namespace, labels);
        let addition = (!is_admitted).then(|| self.namespaces.to_list(&[namespace]));
        addition.flatten().map_or(Ok(()), |addition| {
            let cause = format_args!("namespace {namespace} may not use SecretClass {class}");
            Err(Unlisted::new(cause, addition))
        })
    }

    /// Whether `name` passes `ipRanges`. Anything but an IP address does.
    pub fn allows(&self, name: &Address) -> bool {
        match (name, &self.ip_ranges) {
            (Address::Ip(ip), Some(ranges)) => ranges.iter().any(|range| range.contains(ip)),
            _ => true,
        }
    }

    /// Whether a listener in `namespace` may add this address. IP addresses are left to
    /// [`Self::allows`].
    pub fn allows_listener(&self, address: &Address, namespace: &ObjectName) -> bool {
        match (address, &self.listener_names) {
            (Address::Dns(name), Some(patterns)) => {
                is_among(patterns, &name.to_ascii_lowercase(), namespace.as_str())
            }
            _ => true,
        }
    }

    /// What would consent to a listener's address that is refused by default, or `None` if the
    /// policy does.
    pub(crate) fn to_list(&self, address: &Address, namespace: &ObjectName) -> Option<Addition> {
        let name = match address {
            Address::Dns(name) | Address::Uri(name) => name.to_ascii_lowercase(),
            Address::Ip(ip) => {
                // A wide range limits addresses. It is no consent to each Service in it.
                let ranges = self.ip_ranges.as_deref();
                let is_listed = ranges.into_iter().flatten().any(|range| {
                    range.contains(ip)
                        && (*range == IpNet::from(*ip) || range.network().is_loopback())
                });
                let all = ["0.0.0.0/0", "::/0"];
                return (!is_listed).then(|| Addition::to("policy.ipRanges", ranges, [ip], &all));
            }
        };
        // With `listenerNames` set, the name has had to pass that. Setting it would shut out every
        // other listener, so the name goes in `dnsNames`.
        let addition = self.to_list_name(&name, namespace);
        addition.filter(|_| self.listener_names.is_none())
    }

    /// What would put `name` in `dnsNames`, or `None` if it is there.
    pub(crate) fn to_list_name(&self, name: &str, namespace: &ObjectName) -> Option<Addition> {
        (!self.allows_dns_name(name, namespace.as_str()))
            .then(|| Addition::to("policy.dnsNames", self.dns_names.as_deref(), [name], &[]))
    }

    /// Whether `ip` is in one of `ipRanges` that is not simply every address.
    pub(crate) fn has_range_with(&self, ip: &IpAddr) -> bool {
        let mut ranges = self.ip_ranges.iter().flatten();
        ranges.any(|range| range.prefix_len() > 0 && range.contains(ip))
    }

    pub(crate) fn allows_service_names(&self) -> bool {
        let scopes = self.scopes.as_ref();
        scopes.is_none_or(|it| it.contains(&ScopeKind::Service))
    }

    pub(crate) fn trust_domain(&self) -> Option<&ObjectName> {
        self.trust_domain.as_ref()
    }

    /// What would allow the scope `node`, or `None` if it is allowed.
    pub(crate) fn to_allow_node_scope(&self) -> Option<Addition> {
        let scopes = self.scopes.as_deref()?;
        (!scopes.contains(&ScopeKind::Node))
            .then(|| Addition::to("policy.scopes", Some(scopes), ["node"], &[]))
    }

    pub(crate) fn limits_addresses(&self) -> bool {
        self.ip_ranges.is_some()
    }

    pub(crate) fn allows_unqualified_names(&self) -> bool {
        self.unqualified_names
    }

    pub(crate) fn check_scopes(
        &self,
        class: &ObjectName,
        scopes: &[Scope],
    ) -> Result<(), BadOption> {
        let kinds = scopes.iter().map(|scope| match scope {
            Scope::Node => (ScopeKind::Node, "node"),
            Scope::Pod => (ScopeKind::Pod, "pod"),
            Scope::Service(_) => (ScopeKind::Service, "service"),
            Scope::ListenerVolume(_) => (ScopeKind::ListenerVolume, "listener-volume"),
        });
        let mut forbidden =
            kinds.filter(|(kind, _)| self.scopes.as_ref().is_some_and(|all| !all.contains(kind)));
        forbidden.next().map_or(Ok(()), |(_, word)| {
            let fix =
                format!("remove it, or have it added to policy.scopes of SecretClass {class}");
            Err(BadOption::value(keys::SCOPE, word, fix))
        })
    }

    /// The names that a volume asks for beyond its scopes, if it may have them all.
    pub(crate) fn names_beyond_scopes(
        &self,
        class: &ObjectName,
        request: &NameRequest<'_>,
        workload: &Workload<'_>,
    ) -> Result<Vec<Address>, BadOption> {
        let namespace = workload.pod.namespace.as_str();
        if let Some(name) = request
            .dns_names
            .iter()
            .find(|name| !self.allows_dns_name(name, namespace))
        {
            let fix =
                format!("remove it, or have it added to policy.dnsNames of SecretClass {class}");
            return Err(BadOption::value(keys::DNS_NAMES, name, fix));
        }
        let mut names: Vec<_> = request
            .dns_names
            .iter()
            .cloned()
            .map(Address::Dns)
            .collect();
        if request.spiffe {
            let unset = || {
                BadOption::value(
                    keys::SPIFFE,
                    true,
                    format!("set policy.spiffeTrustDomain in SecretClass {class}"),
                )
            };
            let domain = self.trust_domain.as_ref().ok_or_else(unset)?;
            names.push(Address::Uri(format!(
                "spiffe://{domain}/ns/{namespace}/sa/{}",
                workload.service_account
            )));
        }
        Ok(names)
    }

    fn allows_dns_name(&self, name: &str, namespace: &str) -> bool {
        is_among(
            self.dns_names.as_deref().unwrap_or_default(),
            name,
            namespace,
        )
    }
}

fn is_among(patterns: &[String], name: &str, namespace: &str) -> bool {
    patterns
        .iter()
        .map(|pattern| pattern.replace("{namespace}", namespace))
        .any(|pattern| {
            let mut labels = pattern.split('.').zip(name.split('.'));
            pattern.split('.').count() == name.split('.').count()
                && labels.all(|(pattern, label)| fits(pattern, label))
        })
}

/// Whether `text` is `pattern`, with any text for each `*`.
fn fits(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text
        .strip_prefix(first)
        .and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| {
            middle
                .split('*')
                .try_fold(inner, |inner, part| Some(inner.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, text, expected) in [
            ("a", "a", true),
            ("a", "ab", false),
            ("a-*", "a-b", true),
            ("*", "", true),
            ("a*a", "a", false),
            ("*-b-*", "a-b-c", true),
        ] {
            assert_eq!(fits(pattern, text), expected, "{pattern} and {text}");
        }
    }

    #[test]
    fn a_dns_pattern_stays_within_its_label_and_namespace() {
        let spec = PolicySpec {
            dns_names: Some(vec![
                " *.{namespace}.Example. ".into(),
                "www.example".into(),
            ]),
            ..Default::default()
        };
        let policy = Policy::parse(spec).unwrap();
        for (name, expected) in [
            ("a.shop.example", true),
            ("*.shop.example", true),
            ("www.example", true),
            ("*.example", false),
            ("a.bank.example", false),
            ("a.b.shop.example", false),
            ("a.shop.example.evil", false),
        ] {
            assert_eq!(policy.allows_dns_name(name, "shop"), expected, "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_pattern_fits_what_trying_every_way_would_find(pattern in "[ab*]{0,6}", text in "[ab]{0,6}") {
            fn somehow(pattern: &[u8], text: &[u8]) -> bool {
                match pattern.split_first() {
                    None => text.is_empty(),
                    Some((b'*', rest)) => (0..=text.len()).any(|skipped| somehow(rest, &text[skipped..])),
                    Some((first, rest)) => text.first() == Some(first) && somehow(rest, &text[1..]),
                }
            }
            prop_assert_eq!(fits(&pattern, &text), somehow(pattern.as_bytes(), text.as_bytes()));
        }
    }
}
