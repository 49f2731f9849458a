//! The names of a request that has no Pod. They are all the tenant's choice, so each must be its
//! namespace's own, or listed by the class.

use std::collections::HashSet;

use keyrail_volume::{
    ObjectName,
    address::{Address, ClusterDomain, MAX_NAMES},
};

use super::{ClassRules, Denial, Grant, not_allowed};
use crate::{
    Neighbours,
    listener::{can_be_listed, canonical},
    policy::{Addition, Unlisted},
};

const LONGEST_COMMON_NAME: usize = 64;
const LONGEST_HOST_NAME: usize = 253;

/// What a CertificateRequest asks for.
#[derive(Clone, Copy)]
pub struct Requested<'a> {
    /// The namespace that it is in. Nothing else says who asks.
    pub namespace: &'a ObjectName,
    /// The subject's `CN`.
    pub common_name: Option<&'a str>,
    /// The subject alternative names.
    pub names: &'a [Address],
    /// Whether its creator may ask for the SPIFFE IDs of this other namespace.
    pub speaks_for: &'a dyn Fn(&ObjectName) -> bool,
}

impl Requested<'_> {
    /// Its names, each once. Some clients take a common name for a host's, so that is one too,
    /// unless it names a ServiceAccount.
    pub fn addresses(&self) -> Vec<Address> {
        let host = self.common_name.filter(|it| !self.is_own_account(it));
        let host = host.map(|it| Address::Dns(it.to_owned()));
        let mut seen = HashSet::new();
        let all = self.names.iter().chain(&host).map(canonical);
        all.filter(|it| seen.insert(it.clone())).collect()
    }

    /// `<namespace>:<ServiceAccount>`, which a Pod of the namespace could have as well.
    fn is_own_account(&self, name: &str) -> bool {
        name.split_once(':').is_some_and(|(namespace, account)| {
            namespace == self.namespace.as_str() && account.parse::<ObjectName>().is_ok()
        })
    }
}

/// Decides whether a request may have all of its names from `class`.
pub fn entitle_request(
    request: &Requested<'_>,
    class: &ClassRules<'_>,
    domain: &ClusterDomain,
    neighbours: &Neighbours,
) -> Result<Grant, Denial> {
    let admitted = (class.policy).admit(class.name, request.namespace, class.namespace_labels);
    admitted.map_err(|unlisted| class.deny(unlisted))?;
    check_common_name(request)?;
    let addresses = request.addresses();
    if addresses.len() > MAX_NAMES {
        return Err(not_allowed(format!(
            "it has over {MAX_NAMES} names: spread them over several certificates"
        )));
    }
    let judge = Judge {
        request,
        class,
        domain,
        neighbours,
    };
    let mut unlisted = Vec::new();
    for address in &addresses {
        let addition = judge.name(address).map_err(not_allowed)?;
        unlisted.extend(addition.map(|it| (address, it)));
    }
    // As a common name, one word may be a role, such as `postgres`. No volume gets such a subject.
    let is_word = |it: &&Address| matches!(it, Address::Dns(name) if !name.contains('.'));
    let common_name = request
        .common_name
        .map(|it| canonical(&Address::Dns(it.to_owned())));
    let word = addresses
        .iter()
        .filter(is_word)
        .find(|it| Some(*it) == common_name.as_ref());
    if let Some(word) = word.filter(|_| unlisted.is_empty()) {
        let addition = class
            .policy
            .to_list_name(&word.to_string(), request.namespace);
        unlisted.extend(addition.map(|it| (word, it)));
    }
    if let Some(unlisted) = together(unlisted, request.namespace) {
        return Err(class.deny(unlisted));
    }
    let first_host = addresses.iter().find_map(|it| match it {
        Address::Dns(name) if name.len() <= LONGEST_COMMON_NAME && name.contains('.') => {
            Some(name.as_str())
        }
        _ => None,
    });
    Ok(Grant {
        class: class.name.clone(),
        domain: domain.clone(),
        common_name: request.common_name.or(first_host).map(str::to_owned),
        addresses,
        optional: HashSet::new(),
        is_vouched_for: true,
        domain_components: Vec::new(),
        warnings: Vec::new(),
    })
}

fn check_common_name(request: &Requested<'_>) -> Result<(), Denial> {
    let is_host = |name: &str| can_be_listed(&canonical(&Address::Dns(name.to_owned())));
    let is_fit = |name: &str| {
        name.len() <= LONGEST_COMMON_NAME && (request.is_own_account(name) || is_host(name))
    };
    match request.common_name.filter(|it| !is_fit(it)) {
        None => Ok(()),
        Some(name) => Err(not_allowed(format!(
            "servers take the common name for an identity, and {:?} is none of this namespace's: \
             remove it, or use a host name or {}:<ServiceAccount> of up to {LONGEST_COMMON_NAME} characters",
            shortened(name),
            request.namespace
        ))),
    }
}

/// One patch for all the names that go into the same list as the first.
fn together(unlisted: Vec<(&Address, Addition)>, namespace: &ObjectName) -> Option<Unlisted> {
    const MOST: usize = 8;
    let mut all = unlisted.into_iter();
    let (first, mut addition) = all.next()?;
    let (mut names, field) = (first.to_string(), addition.field());
    for (name, other) in all.filter(|it| it.1.field() == field).take(MOST - 1) {
        names += &format!(", {name}");
        addition.absorb(other);
    }
    let cause = format_args!(
        "namespace {namespace} may not have {names}, which would be open to every namespace that may use the class"
    );
    Some(Unlisted::new(cause, addition))
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_HOST_NAME)]
}

struct Judge<'a> {
    request: &'a Requested<'a>,
    class: &'a ClassRules<'a>,
    domain: &'a ClusterDomain,
    neighbours: &'a Neighbours,
}

impl Judge<'_> {
    /// What the class has yet to list. An error is a name that no patch is offered for.
    fn name(&self, address: &Address) -> Result<Option<Addition>, String> {
        let (policy, namespace) = (self.class.policy, self.request.namespace);
        let is_own = policy.allows_service_names()
            && (address.is_service_within(namespace, self.domain)
                || self.neighbours.is_own(address));
        let (is_allowed, addition) = match address {
            Address::Uri(uri) => return self.spiffe_id(uri).map(|()| None),
            Address::Dns(name) if name.len() > LONGEST_HOST_NAME || !can_be_listed(address) => {
                let name = shortened(name);
                return Err(format!(
                    "{name:?} is no host name, and no wildcard within one domain: correct it"
                ));
            }
            Address::Dns(name) => (
                is_own || self.is_unqualified(name),
                policy.to_list_name(name, namespace),
            ),
            Address::Ip(ip) => {
                let is_shared = ip.is_loopback() || ip.is_unspecified();
                let is_allowed = is_own
                    || (ip.is_loopback() && policy.allows_unqualified_names())
                    || (policy.has_range_with(ip)
                        && !is_shared
                        && !self.neighbours.is_theirs(address));
                (
                    is_allowed && policy.allows(address),
                    policy.to_list(address, namespace),
                )
            }
        };
        let is_anothers = address.is_service_outside(namespace, self.domain)
            || self.neighbours.is_theirs(address);
        match addition.filter(|_| !is_allowed) {
            Some(_) if is_anothers => Err(format!(
                "{address} belongs to another namespace than {namespace}: remove it, or ask from there"
            )),
            addition => Ok(addition),
        }
    }

    /// The short names that a volume could have.
    fn is_unqualified(&self, name: &str) -> bool {
        let policy = self.class.policy;
        let own = format!(".{}", self.request.namespace);
        let service = name.strip_suffix(&own).unwrap_or(name);
        policy.allows_unqualified_names()
            && policy.allows_service_names()
            && !service.contains(['.', '*'])
    }

    fn spiffe_id(&self, uri: &str) -> Result<(), String> {
        let (own, class, shown) = (self.request.namespace, self.class.name, shortened(uri));
        let Some(domain) = self.class.policy.trust_domain() else {
            return Err(format!(
                "the only URIs that are signed are SPIFFE IDs: remove {shown:?}, or set policy.spiffeTrustDomain in SecretClass {class}"
            ));
        };
        let namespace = || {
            let path = uri.strip_prefix(&format!("spiffe://{domain}/ns/"))?;
            let (namespace, account) = path.split_once("/sa/")?;
            account.parse::<ObjectName>().ok()?;
            namespace.parse::<ObjectName>().ok()
        };
        match namespace() {
            Some(it) if it == *own || (self.request.speaks_for)(&it) => Ok(()),
            _ => Err(format!(
                "{shown:?} is no SPIFFE ID of this namespace: write spiffe://{domain}/ns/{own}/sa/<ServiceAccount>"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::policy::Policy;

    #[derive(Debug, PartialEq)]
    enum Outcome {
        Signed,
        Waits,
        Refused,
    }
    use Outcome::*;

    fn address(text: &str) -> Address {
        match text.parse() {
            Ok(ip) => Address::Ip(ip),
            Err(_) if text.contains("://") => Address::Uri(text.to_owned()),
            Err(_) => Address::Dns(text.to_owned()),
        }
    }

    /// From namespace `shop`, whose Service has 10.96.0.1. That of `bank` has 10.96.0.2.
    fn ask(policy: &Value, common_name: Option<&str>, names: &[&str]) -> Result<Grant, Denial> {
        let (class, namespace) = ("tls".parse().unwrap(), "shop".parse().unwrap());
        let request = Requested {
            namespace: &namespace,
            common_name,
            names: &Vec::from_iter(names.iter().map(|it| address(it))),
            speaks_for: &|it| it.as_str() == "mesh",
        };
        let (ours, theirs) = ([address("10.96.0.1")], [address("10.96.0.2")]);
        let services = [("shop", &ours[..]), ("bank", &theirs[..])];
        let neighbours = Neighbours::of(&namespace, &request.addresses(), |_| true, services);
        let rules = ClassRules {
            name: &class,
            policy: &Policy::parse(serde_json::from_value(policy.clone()).unwrap()).unwrap(),
            namespace_labels: None,
            names_pod_ips: true,
            vouches_for_names: true,
            certificates: None,
        };
        entitle_request(&request, &rules, &ClusterDomain::default(), &neighbours)
    }

    fn outcome(decided: Result<Grant, Denial>) -> Outcome {
        match decided {
            Ok(_) => Signed,
            Err(Denial::Unlisted(_)) => Waits,
            Err(Denial::Names(_)) => Refused,
        }
    }

    #[test]
    fn a_name_is_the_namespaces_own_or_listed() {
        let none = json!({});
        let listed = json!({"dnsNames": ["*.{namespace}.example.com"], "ipRanges": ["10.0.0.0/8"]});
        let short = json!({"unqualifiedNames": true});
        let spiffe = json!({"spiffeTrustDomain": "example.org"});
        for (policy, name, wanted) in [
            (&none, "web.shop.svc.cluster.local", Signed),
            (&none, "WEB.shop.svc.", Signed),
            (&none, "*.db.shop.svc.cluster.local", Signed),
            (&none, "10.96.0.1", Signed),
            (&none, "db.bank.svc.cluster.local", Refused),
            (&none, "db.shop.svc.bank.svc", Refused),
            (&none, "*.svc.cluster.local", Refused),
            (&none, "*.*.svc.cluster.local", Refused),
            (&none, "evil.com\0.shop.svc", Refused),
            (&none, "10.96.0.2", Refused),
            (&none, "::ffff:10.96.0.2", Refused),
            (&none, "spiffe://example.org/ns/shop/sa/web", Refused),
            (&none, "kubernetes", Waits),
            (&none, "web.shop", Waits),
            (&none, "example.com", Waits),
            (&none, "localhost", Waits),
            (&none, "127.0.0.1", Waits),
            (&none, "192.0.2.1", Waits),
            (&json!({"ipRanges": ["0.0.0.0/0"]}), "192.0.2.1", Waits),
            (&json!({"ipRanges": ["192.0.2.0/24"]}), "10.96.0.1", Waits),
            (&json!({"ipRanges": ["10.96.0.2"]}), "10.96.0.2", Signed),
            (&json!({"scopes": ["node"]}), "web.shop.svc", Waits),
            (&json!({"namespaces": ["bank"]}), "web.shop.svc", Waits),
            (&listed, "www.shop.example.com", Signed),
            (&listed, "*.shop.example.com", Signed),
            (&listed, "www.bank.example.com", Waits),
            (&listed, "10.1.2.3", Signed),
            (&listed, "10.96.0.2", Refused),
            (&short, "web", Signed),
            (&short, "web.shop", Signed),
            (&short, "127.0.0.1", Signed),
            (&short, "db.bank", Waits),
            (&spiffe, "spiffe://example.org/ns/shop/sa/web", Signed),
            (&spiffe, "spiffe://example.org/ns/mesh/sa/web", Signed),
            (&spiffe, "spiffe://example.org/ns/bank/sa/web", Refused),
            (
                &spiffe,
                "spiffe://example.org/ns/shop/sa/../../bank/sa/db",
                Refused,
            ),
            (
                &spiffe,
                "spiffe://example.org/keyrail/bundle-endpoint",
                Refused,
            ),
            (&spiffe, "spiffe://other.org/ns/shop/sa/web", Refused),
        ] {
            assert_eq!(
                outcome(ask(policy, None, &[name])),
                wanted,
                "{name} {policy}"
            );
        }
    }

    #[test]
    fn a_common_name_is_an_identity_too() {
        for (name, wanted) in [
            ("shop:web", Signed),
            ("web.shop.svc", Signed),
            ("postgres", Waits),
            ("bank:admin", Refused),
            ("system:node:node1", Refused),
            ("db.bank.svc", Refused),
            ("My Service", Refused),
        ] {
            assert_eq!(outcome(ask(&json!({}), Some(name), &[])), wanted, "{name}");
        }
        let short = json!({"unqualifiedNames": true});
        assert_eq!(outcome(ask(&short, Some("postgres"), &[])), Waits);
        assert_eq!(
            outcome(ask(&json!({"dnsNames": ["web"]}), Some("web"), &[])),
            Signed
        );
        let grant = ask(&short, None, &["10.96.0.1", "postgres", "web.shop.svc"]).unwrap();
        assert_eq!(grant.common_name(), Some("web.shop.svc"));
    }

    #[test]
    fn one_patch_lists_all_the_names_and_a_refusal_goes_before_a_wait() {
        let said = ask(&json!({}), None, &["a.example", "b.example"]).unwrap_err();
        assert!(
            said.to_string().contains(r#"["a.example","b.example"]"#),
            "{said}"
        );
        let mixed = ask(&json!({}), None, &["a.example", "db.bank.svc"]);
        assert_eq!(outcome(mixed), Refused);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(512) })]

        #[test]
        fn with_no_policy_every_name_that_is_signed_resolves_within_the_namespace(
            name in r"((web|shop|SHOP|bank|svc|pod|\*|cluster\.local|)\.){0,4}(svc|local|svc\.cluster\.local|shop)\.?",
        ) {
            for grant in [ask(&json!({}), None, &[&name]), ask(&json!({}), Some(&name), &[])].iter().flatten() {
                let signed = grant.names()[0].to_string();
                let short = signed.trim_end_matches(".cluster.local");
                prop_assert!([".shop.svc", ".shop.pod"].iter().any(|it| format!(".{short}").ends_with(it)), "{signed}");
            }
        }
    }
}
