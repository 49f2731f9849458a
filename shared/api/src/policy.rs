//! Who may use a class, and for which names.

use std::net::IpAddr;

use ipnet::IpNet;
use keyrail_volume::{
    Notice, ObjectName,
    address::Address,
    keys,
    options::{BadOption, Options},
};

use crate::{pod::PodFacts, secret_class as api};

#[derive(Debug, thiserror::Error)]
#[error("{field} is {value:?}: {fix}")]
pub struct BadPolicy {
    pub field: &'static str,
    pub value: String,
    pub fix: String,
}

#[derive(Debug, Default)]
pub struct Policy {
    namespaces: Option<Vec<String>>,
    ip_ranges: Option<Vec<IpNet>>,
    dns_names: Vec<String>,
    trust_domain: Option<ObjectName>,
}

impl Policy {
    pub fn parse(spec: api::Policy) -> Result<Self, BadPolicy> {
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
            namespaces: spec.namespaces.map(tidy),
            ip_ranges: spec
                .ip_ranges
                .map(|ranges| ranges.iter().map(range).collect())
                .transpose()?,
            dns_names: spec.dns_names.map(tidy).unwrap_or_default(),
            trust_domain: spec
                .spiffe_trust_domain
                .map(|it| {
                    ObjectName::typed(&it).map_err(|fix| bad("policy.spiffeTrustDomain", &it, &fix))
                })
                .transpose()?,
        })
    }

    pub fn admit(&self, class: &ObjectName, namespace: &ObjectName) -> Result<(), Notice> {
        if self
            .namespaces
            .as_ref()
            .is_none_or(|patterns| patterns.iter().any(|it| fits(it, namespace.as_str())))
        {
            return Ok(());
        }
        let fix = "use another class, or have the namespace added to its policy.namespaces";
        Err(Notice::new(
            "NotAllowed",
            format_args!("namespace {namespace} may not use SecretClass {class}: {fix}"),
        ))
    }

    pub fn allows(&self, name: &Address) -> bool {
        match (name, &self.ip_ranges) {
            (Address::Ip(ip), Some(ranges)) => ranges.iter().any(|range| range.contains(ip)),
            _ => true,
        }
    }

    /// The names that the volume asks for beyond its scopes.
    pub fn extra_names(
        &self,
        options: &Options,
        pod: &PodFacts,
    ) -> Result<Vec<Address>, BadOption> {
        let (class, namespace) = (&options.class, pod.id.namespace.as_str());
        if let Some(name) = options
            .dns_names
            .iter()
            .find(|name| !self.allows_dns_name(name, namespace))
        {
            let fix =
                format!("remove it, or have it added to policy.dnsNames of SecretClass {class}");
            return Err(BadOption::value(keys::DNS_NAMES, name, fix));
        }
        let mut names: Vec<_> = options
            .dns_names
            .iter()
            .cloned()
            .map(Address::Dns)
            .collect();
        if options.spiffe {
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
                pod.service_account
            )));
        }
        Ok(names)
    }

    fn allows_dns_name(&self, name: &str, namespace: &str) -> bool {
        self.dns_names
            .iter()
            .map(|pattern| pattern.replace("{namespace}", namespace))
            .any(|pattern| {
                let mut labels = pattern.split('.').zip(name.split('.'));
                pattern.split('.').count() == name.split('.').count()
                    && labels.all(|(pattern, label)| fits(pattern, label))
            })
    }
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
        let spec = api::Policy {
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
