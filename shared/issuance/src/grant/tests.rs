use keyrail_volume::scope;
use proptest::{collection::vec, option, prelude::*, sample, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;

const POD_IP: &str = "10.1.0.7";
const NODE_IP: &str = "192.168.0.1";

/// A request of Pod `shop/web-0` on `node1`.
#[derive(Clone, Debug)]
struct Case {
    policy: Value,
    scopes: String,
    dns_names: Vec<String>,
    spiffe: bool,
    /// The addresses of its listener volume `in`.
    listener: Vec<Address>,
    names_pod_ips: bool,
    vouches_for_names: bool,
    is_on_host_network: bool,
    hostname: Option<&'static str>,
    subject: Option<Subject>,
    short_names: Option<bool>,
    certificates: Option<CertificateDefaults>,
}

fn address(text: &str) -> Address {
    match text.parse() {
        Ok(ip) => Address::Ip(ip),
        Err(_) if text.contains("://") => Address::Uri(text.to_owned()),
        Err(_) => Address::Dns(text.to_owned()),
    }
}

fn asks(scopes: &str) -> Case {
    Case {
        policy: json!({}),
        scopes: scopes.to_owned(),
        dns_names: Vec::new(),
        spiffe: false,
        listener: Vec::new(),
        names_pod_ips: true,
        vouches_for_names: true,
        is_on_host_network: false,
        hostname: None,
        subject: None,
        short_names: None,
        certificates: Some(CertificateDefaults::default()),
    }
}

fn listens_at(text: &str) -> Case {
    Case {
        listener: vec![address(text)],
        ..asks("listener-volume=in")
    }
}

fn also_asks(name: &str) -> Case {
    Case {
        dns_names: vec![name.to_owned()],
        ..asks("")
    }
}

impl Case {
    fn short(self) -> Self {
        Self {
            short_names: Some(true),
            ..self
        }
    }

    fn under(self, policy: Value) -> Self {
        Self { policy, ..self }
    }

    /// What `screen` and `entitle` say.
    fn decide(&self) -> (Result<(), Denial>, Result<Grant, Denial>) {
        let workload = Workload {
            pod: &serde_json::from_value(json!({"namespace": "shop", "name": "web-0", "uid": "1"}))
                .unwrap(),
            service_account: "web",
            hostname: self.hostname,
            subdomain: Some("hl"),
            ips: &[POD_IP.parse().unwrap()],
            is_on_host_network: self.is_on_host_network,
        };
        let request = NameRequest {
            scopes: &scope::parse(&self.scopes).unwrap(),
            dns_names: &self.dns_names,
            spiffe: self.spiffe,
            domain_components: false,
            subject: self.subject,
            short_names: self.short_names,
        };
        let class = ClassRules {
            name: &"tls".parse().unwrap(),
            policy: &Policy::parse(serde_json::from_value(self.policy.clone()).unwrap()).unwrap(),
            namespace_labels: None,
            names_pod_ips: self.names_pod_ips,
            vouches_for_names: self.vouches_for_names,
            certificates: self.certificates,
        };
        let facts = Facts {
            node: &"node1".parse().unwrap(),
            node_ips: &[NODE_IP.parse().unwrap()],
            listeners: &[("in".parse().unwrap(), self.listener.clone())].into(),
            neighbours: &Default::default(),
            domain: &"k8s".parse().unwrap(),
        };
        (
            screen(&workload, &request, &class),
            entitle(&workload, &request, &class, &facts),
        )
    }

    fn entitle(&self) -> Result<Grant, Denial> {
        self.decide().1
    }
}

fn spelled(grant: &Grant) -> String {
    Vec::from_iter(grant.names().iter().map(Address::to_string)).join(" ")
}

#[test]
fn a_workload_gets_the_names_of_its_scopes_and_those_that_the_policy_lists() {
    let consent = json!({"unqualifiedNames": true});
    let teams = json!({"dnsNames": ["*.{namespace}.example"], "spiffeTrustDomain": "example"});
    for (case, names) in [
        (asks(""), ""),
        (asks("node"), "node1 192.168.0.1"),
        (
            asks("pod"),
            "hl.shop.svc.k8s web-0.hl.shop.svc.k8s 10.1.0.7",
        ),
        (
            Case {
                names_pod_ips: false,
                ..asks("pod")
            },
            "hl.shop.svc.k8s web-0.hl.shop.svc.k8s",
        ),
        (asks("service=a,service=a"), "a.shop.svc.k8s"),
        (asks("service=A,service=a."), "A.shop.svc.k8s"),
        (
            Case {
                hostname: Some("job-0"),
                ..asks("pod")
            },
            "hl.shop.svc.k8s web-0.hl.shop.svc.k8s 10.1.0.7 job-0.hl.shop.svc.k8s",
        ),
        (
            Case {
                hostname: Some("web-0"),
                ..asks("pod")
            },
            "hl.shop.svc.k8s web-0.hl.shop.svc.k8s 10.1.0.7",
        ),
        (
            asks("service=a,node").short(),
            "a.shop.svc.k8s node1 192.168.0.1 a.shop.svc",
        ),
        (
            asks("service=a").short().under(consent.clone()),
            "a.shop.svc.k8s a.shop.svc a.shop a localhost 127.0.0.1 ::1",
        ),
        (
            asks("service=db.bank").short().under(consent.clone()),
            "db.bank.shop.svc.k8s db.bank.shop.svc localhost 127.0.0.1 ::1",
        ),
        (
            asks("service=*").short().under(consent.clone()),
            "*.shop.svc.k8s *.shop.svc localhost 127.0.0.1 ::1",
        ),
        (asks("service=a").under(consent), "a.shop.svc.k8s"),
        (asks("service=db.bank.svc"), "db.bank.svc.shop.svc.k8s"),
        (
            asks("service=a").under(json!({"namespaces": ["sh*"], "scopes": ["service"]})),
            "a.shop.svc.k8s",
        ),
        (listens_at("lb.example"), "lb.example"),
        (
            listens_at("a.shop.svc").under(json!({"listenerNames": ["*.{namespace}.svc"]})),
            "a.shop.svc",
        ),
        (
            Case {
                scopes: "service=a".to_owned(),
                ..listens_at("db.bank.svc.k8s")
            },
            "a.shop.svc.k8s",
        ),
        (
            also_asks("www.shop.example").under(teams.clone()),
            "www.shop.example",
        ),
        (
            Case {
                spiffe: true,
                ..asks("")
            }
            .under(teams),
            "spiffe://example/ns/shop/sa/web",
        ),
        (
            Case {
                vouches_for_names: false,
                ..listens_at("db.bank.svc.k8s")
            },
            "",
        ),
    ] {
        let grant = case.entitle().unwrap();
        assert_eq!(
            (spelled(&grant).as_str(), grant.warnings()),
            (names, &[][..]),
            "{case:?}"
        );
    }
}

#[test]
fn anything_else_is_denied_with_the_cause() {
    let many = (0..=MAX_NAMES)
        .map(|number| Address::Dns(format!("{number}.example")))
        .collect();
    for (case, reason, words) in [
        (
            asks("pod,node").under(json!({"scopes": ["pod"]})),
            "InvalidOption",
            "policy.scopes of SecretClass tls",
        ),
        (
            also_asks("www.shop.example"),
            "InvalidOption",
            "policy.dnsNames",
        ),
        (
            also_asks("a.bank.example").under(json!({"dnsNames": ["*.{namespace}.example"]})),
            "InvalidOption",
            "dnsNames",
        ),
        (
            Case {
                spiffe: true,
                ..asks("")
            },
            "InvalidOption",
            "policy.spiffeTrustDomain",
        ),
        (
            asks("node").under(json!({"ipRanges": ["10.0.0.0/8"]})),
            "NotAllowed",
            "192.168.0.1 is outside",
        ),
        (
            listens_at("172.16.0.1").under(json!({"ipRanges": []})),
            "NotAllowed",
            "policy.ipRanges",
        ),
        (
            listens_at("db.bank.svc.k8s"),
            "NotAllowed",
            "another namespace",
        ),
        (
            listens_at("DB.Bank.svc.cluster.local."),
            "NotAllowed",
            "another namespace",
        ),
        (listens_at("*.*"), "NotAllowed", "no wildcard within"),
        (listens_at("*.bank"), "NotAllowed", "no wildcard within"),
        (listens_at("*.*.*.*.*"), "NotAllowed", "no wildcard within"),
        (
            listens_at("{namespace}.localhost"),
            "NotAllowed",
            "no host name",
        ),
        (
            listens_at("spiffe://example/ns/bank/sa/db"),
            "NotAllowed",
            "no host name",
        ),
        (
            listens_at("lb.example").under(json!({"listenerNames": []})),
            "NotAllowed",
            "policy.listenerNames",
        ),
        (
            Case {
                listener: many,
                ..asks("listener-volume=in")
            },
            "InvalidOption",
            "1025 names",
        ),
    ] {
        let Err(Denial::Names(cause)) = case.entitle() else {
            panic!("{case:?} is not denied for its names")
        };
        assert!(
            cause.reason == reason && cause.message.contains(words),
            "{cause:?}"
        );
    }
}

#[test]
fn a_namespace_that_is_not_listed_gets_nothing_at_all() {
    let (screened, granted) = asks("")
        .under(json!({"namespaces": ["bank", "shop-*"]}))
        .decide();
    assert!(matches!(screened, Err(Denial::Unlisted(_))));
    assert_eq!(granted.err(), screened.err());
}

#[test]
fn what_needs_consent_waits_with_the_patch_that_gives_it() {
    let on_host = |scopes| Case {
        is_on_host_network: true,
        ..asks("pod").under(json!({"scopes": scopes}))
    };
    let ranges = json!({"ipRanges": ["127.0.0.1", "0.0.0.0/0", "::/0"]});
    for (case, policy) in [
        (listens_at("db.bank"), json!({"dnsNames": ["db.bank"]})),
        (listens_at("LocalHost"), json!({"dnsNames": ["localhost"]})),
        (
            listens_at("*.example.com"),
            json!({"dnsNames": ["*.example.com"]}),
        ),
        (listens_at("127.0.0.1"), ranges),
    ] {
        let Err(Denial::Unlisted(cause)) = case.entitle() else {
            panic!("{case:?} does not wait")
        };
        let patch = json!({"spec": {"policy": policy}});
        assert!(
            cause
                .message
                .ends_with(&format!("--type=merge -p '{patch}'")),
            "{cause}"
        );
        assert_eq!(
            case.clone().under(policy).entitle().unwrap().names(),
            case.listener
        );
    }
    for (case, is_granted) in [
        (
            listens_at("db.bank").under(json!({"listenerNames": ["db.bank"]})),
            true,
        ),
        (
            listens_at("127.0.0.1").under(json!({"ipRanges": ["127.0.0.0/8"]})),
            true,
        ),
        (
            listens_at("127.0.0.1").under(json!({"ipRanges": ["0.0.0.0/0"]})),
            false,
        ),
        (on_host(json!(["pod"])), false),
        (on_host(json!(["pod", "node"])), true),
        (on_host(json!(null)), true),
        (
            Case {
                names_pod_ips: false,
                ..on_host(json!(["pod"]))
            },
            true,
        ),
    ] {
        match case.entitle() {
            Ok(_) if is_granted => {}
            Err(Denial::Unlisted(_)) if !is_granted => {}
            other => panic!("{case:?} gives {other:?}"),
        }
    }
}

#[test]
fn only_the_pods_own_address_is_left_out_and_not_refused() {
    let mut grant = asks("pod")
        .under(json!({"ipRanges": ["192.168.0.0/16"]}))
        .entitle()
        .unwrap();
    assert_eq!(spelled(&grant), "hl.shop.svc.k8s web-0.hl.shop.svc.k8s");
    assert_eq!(
        Vec::from_iter(grant.warnings().iter().map(|it| &it.reason)),
        ["NameLeftOut"]
    );
    assert_eq!(
        grant.narrow(|_| false, "a CA", ""),
        Err(address("hl.shop.svc.k8s"))
    );
}

#[test]
fn a_limit_takes_short_names_away_and_keeps_the_rest() {
    let policy = json!({"unqualifiedNames": true, "ipRanges": ["10.0.0.0/8"]});
    let mut grant = asks("service=a").short().under(policy).entitle().unwrap();
    grant
        .narrow(
            |name| name.to_string().ends_with(".k8s"),
            "a CA",
            "use another",
        )
        .unwrap();
    assert_eq!(spelled(&grant), "a.shop.svc.k8s");
    assert_eq!(
        Vec::from_iter(grant.warnings().iter().map(|it| &it.message)),
        [
            "left out, because of policy.ipRanges of SecretClass tls: 127.0.0.1, ::1. If clients need them, add them there",
            "left out, because of a CA: a.shop.svc, a.shop, a, localhost. If clients need them, use another",
        ]
    );
}

#[test]
fn a_volume_overrides_its_class_and_only_certificates_get_a_subject_or_short_names() {
    let (plain, both) = (
        Some(CertificateDefaults::default()),
        Some(CertificateDefaults {
            subject: Subject::ServiceAccount,
            short_names: true,
        }),
    );
    let (yes, no) = (
        Some((Subject::ServiceAccount, true)),
        Some((Subject::Generic, false)),
    );
    for (certificates, asked, is_given, warnings) in [
        (plain, None, false, 0),
        (plain, yes, true, 0),
        (both, None, true, 0),
        (both, no, false, 0),
        (None, yes, false, 1),
    ] {
        let (subject, short_names) = asked.unzip();
        let case = Case {
            certificates,
            subject,
            short_names,
            ..asks("service=a")
        };
        let grant = case.entitle().unwrap();
        assert_eq!(
            grant.common_name(),
            is_given.then_some("shop:web"),
            "{case:?}"
        );
        assert_eq!(grant.names().len(), 1 + usize::from(is_given), "{case:?}");
        assert_eq!(grant.warnings().len(), warnings, "{case:?}");
    }
}

#[test]
fn a_grant_without_names_still_has_a_version_for_each_set_of_addresses() {
    let version = |text| {
        Vec::from_iter(
            Case {
                vouches_for_names: false,
                ..listens_at(text)
            }
            .entitle()
            .unwrap()
            .version(),
        )
    };
    assert_ne!(version("a.example"), version("b.example"));
}

fn some_of(texts: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
    sample::subsequence(texts, 0..=texts.len())
}

/// Names that come close to the namespace's own, to a neighbour's and to the patterns.
fn host_name() -> impl Strategy<Value = String> {
    r"(a|\*)\.(shop|shop|bank|\*|shop\.bank|bank\.shop)\.(example|example|svc|svc\.k8s|svc\.cluster\.local)"
}

prop_compose! {
    fn policies()(
        namespaces in option::weighted(0.3, some_of(&["shop", "bank", "s*"])),
        scopes in option::weighted(0.3, some_of(&["node", "pod", "service", "listener-volume"])),
        ranges in option::of(some_of(&["10.0.0.0/8", "192.168.0.0/16"])),
        has_dns_names in prop::bool::weighted(0.8),
        has_listener_names in prop::bool::weighted(0.3),
        has_trust_domain in prop::bool::weighted(0.8),
        unqualified_names: bool,
    ) -> Value {
        let own = ["*.{namespace}.example"];
        json!({
            "namespaces": namespaces, "scopes": scopes, "ipRanges": ranges,
            "unqualifiedNames": unqualified_names,
            "dnsNames": has_dns_names.then_some(own),
            "listenerNames": has_listener_names.then_some(own),
            "spiffeTrustDomain": has_trust_domain.then_some("example"),
        })
    }
}

prop_compose! {
    fn cases()(
        policy in policies(),
        scopes in some_of(&["node", "pod", "listener-volume=in"]),
        service in option::of(host_name()),
        dns_name in option::weighted(0.3, host_name()),
        spiffe: bool,
        short_names: Option<bool>,
        listener in vec(prop_oneof![4 => host_name(), 2 => r"(10|172)\.0\.0\.9", 1 => "spiffe://example/ns/bank/sa/db"], 0..3),
        names_pod_ips: bool,
        vouches_for_names in prop::bool::weighted(0.9),
    ) -> Case {
        Case {
            policy,
            scopes: scopes.join(",") + &service.map(|name| format!(",service={name}")).unwrap_or_default(),
            dns_names: dns_name.into_iter().collect(),
            spiffe,
            listener: listener.iter().map(|text| address(text)).collect(),
            names_pod_ips,
            vouches_for_names,
            short_names,
            ..asks("")
        }
    }
}

/// The rules once more, for these few names and patterns, and without the code under test.
fn may_have(case: &Case, name: &Address) -> bool {
    let is_set = |field: &str| !case.policy[field].is_null();
    let lists = |field: &str, item: &str| {
        case.policy[field]
            .as_array()
            .is_none_or(|all| all.contains(&json!(item)))
    };
    let has_scope =
        |kind: &str| case.scopes.split(',').any(|it| it.starts_with(kind)) && lists("scopes", kind);
    let is_listeners = has_scope("listener-volume") && case.listener.contains(name);
    let is_short = case.short_names == Some(true);
    let has_consent = is_short && case.policy["unqualifiedNames"] == true;
    let is_rightful = match name {
        Address::Uri(uri) => {
            case.spiffe && is_set("spiffeTrustDomain") && uri == "spiffe://example/ns/shop/sa/web"
        }
        Address::Ip(ip) => {
            let ip = ip.to_string();
            let range = [("10.", "10.0.0.0/8"), ("192.", "192.168.0.0/16")]
                .into_iter()
                .find(|it| ip.starts_with(it.0));
            let is_own = (ip == POD_IP && has_scope("pod") && case.names_pod_ips)
                || (ip == NODE_IP && has_scope("node"))
                || (has_consent && ["127.0.0.1", "::1"].contains(&&*ip));
            (is_own || is_listeners) && lists("ipRanges", range.map_or("none", |it| it.1))
        }
        Address::Dns(host) => {
            let labels: Vec<_> = host.split('.').collect();
            let fits_pattern = matches!(labels[..], [_, "shop", "example"]);
            let is_listed = fits_pattern && (is_set("listenerNames") || is_set("dnsNames"));
            let is_safe = !host.contains('*') || labels.contains(&"svc");
            let is_in_namespace = labels
                .iter()
                .rposition(|it| *it == "svc")
                .is_none_or(|at| labels[at - 1] == "shop");
            is_in_namespace
                && ((host == "node1" && has_scope("node"))
                    || (host.ends_with(".shop.svc.k8s")
                        && (has_scope("pod") || has_scope("service")))
                    || (is_short && host.ends_with(".shop.svc"))
                    || (has_consent && ["hl.shop", "hl", "localhost"].contains(&&**host))
                    || (case.dns_names.contains(host) && is_set("dnsNames") && fits_pattern)
                    || (is_listeners && (is_listed || (is_safe && !is_set("listenerNames")))))
        }
    };
    is_rightful
        && case.vouches_for_names
        && (lists("namespaces", "shop") || lists("namespaces", "s*"))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(14),
        failure_persistence: None,
        // A denied case is not counted, so this fails too if nearly everything is denied.
        max_global_rejects: 20_000,
        ..ProptestConfig::with_cases(2000)
    })]

    #[test]
    fn no_grant_has_a_name_outside_its_namespace_node_and_policy(case in cases()) {
        let (screened, granted) = case.decide();
        prop_assume!(granted.is_ok());
        prop_assert_eq!(screened, Ok(()));
        for name in granted.unwrap().names() {
            prop_assert!(may_have(&case, name), "{name}");
        }
    }
}
