//! The volume options that a `podCertificate` source can have. They are parsed as a CSI volume's
//! are, so they mean the same.

use std::collections::BTreeMap;

use keyrail_volume::{
    Notice, ObjectName, Reason, keys,
    options::{BadOption, Options, RawOptions, Subject},
    scope::Scope,
};

use crate::policy::Policy;

/// The options that choose names. The kubelet's own fields choose the key, lifetime and files.
pub const OPTIONS: [&str; 6] = [
    keys::SCOPE,
    keys::DNS_NAMES,
    keys::SPIFFE,
    keys::SUBJECT,
    keys::SHORT_NAMES,
    keys::DOMAIN_COMPONENTS,
];
/// Kubernetes' limit for the key of an annotation.
const LONGEST_KEY: usize = 317;

/// Options as a Pod's author wrote them.
pub type Annotations = BTreeMap<String, String>;

/// The one of [`OPTIONS`] that `key` is, or was meant to be.
pub fn meant_option(key: &str) -> Option<&'static str> {
    let meant = (key.len() <= LONGEST_KEY).then(|| keys::meant_by(key));
    meant.flatten().filter(|meant| OPTIONS.contains(meant))
}

/// A source's options, parsed and checked. They do not depend on the class.
#[derive(Clone, Debug)]
pub struct CertificateOptions {
    options: Options,
    is_spiffe_chosen: bool,
}

impl CertificateOptions {
    /// An error has the cause and the fix. `has_claim` says whether the Pod has a volume of that
    /// name with a claim, as a listener scope needs.
    pub fn parse(
        class: &ObjectName,
        annotations: &Annotations,
        has_claim: impl Fn(&ObjectName) -> bool,
    ) -> Result<Self, Notice> {
        let mut keys = annotations.keys();
        if let Some(key) = keys.find(|key| !OPTIONS.contains(&key.as_str())) {
            return Err(unknown(key));
        }
        let typed = annotations.iter().map(|(key, value)| (&**key, &**value));
        let raw: RawOptions = typed.chain([(keys::CLASS, class.as_str())]).collect();
        let options = Options::parse(&raw)?;
        for scope in &options.scopes {
            check_scope(scope, &has_claim)?;
        }
        Ok(Self {
            options,
            is_spiffe_chosen: annotations.contains_key(keys::SPIFFE),
        })
    }

    /// The options of the CSI volume that asks for the same names. Unless told otherwise, that is
    /// the ServiceAccount's subject, and its SPIFFE ID if `policy` has a trust domain.
    pub fn into_options(self, policy: &Policy) -> Options {
        let spiffe = match self.is_spiffe_chosen {
            true => self.options.spiffe,
            false => policy.trust_domain().is_some(),
        };
        Options {
            spiffe,
            subject: self.options.subject.or(Some(Subject::ServiceAccount)),
            ..self.options
        }
    }
}

fn check_scope(scope: &Scope, has_claim: impl Fn(&ObjectName) -> bool) -> Result<(), BadOption> {
    match scope {
        // The API server would refuse the certificate.
        Scope::Service(name) if name.split('.').any(str::is_empty) => Err(BadOption::value(
            keys::SCOPE,
            format_args!("service={name}"),
            "remove the stray dot",
        )),
        Scope::ListenerVolume(volume) if !has_claim(volume) => Err(BadOption::value(
            keys::SCOPE,
            format_args!("listener-volume={volume}"),
            "the Pod has no volume of that name with a claim: name its listener volume",
        )),
        _ => Ok(()),
    }
}

fn unknown(key: &str) -> Notice {
    let fix = match meant_option(key) {
        Some(meant) => format!("did you mean {meant}?"),
        None => format!("remove it. The options are {}", OPTIONS.join(", ")),
    };
    let key = &key[..key.floor_char_boundary(LONGEST_KEY)];
    Notice::new(
        Reason::InvalidOption,
        format_args!("{key:?} is not an option of a podCertificate: {fix}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::PolicySpec;

    fn parse(annotations: &[(&str, &str)]) -> Result<CertificateOptions, Notice> {
        let owned = |(key, value): &(&str, &str)| (key.to_string(), value.to_string());
        let annotations = annotations.iter().map(owned).collect();
        CertificateOptions::parse(&"tls".parse().unwrap(), &annotations, |volume| {
            volume.as_str() == "in"
        })
    }

    #[test]
    fn a_certificate_names_its_service_account_unless_told_otherwise() {
        use Subject::{Generic, ServiceAccount};
        let opted_out = [(keys::SPIFFE, " False"), (keys::SUBJECT, "generic")];
        for (annotations, domain, expected) in [
            (&[][..], None, (ServiceAccount, false)),
            (&[], Some("example.org"), (ServiceAccount, true)),
            (&opted_out, Some("example.org"), (Generic, false)),
            // For `entitle` to refuse.
            (&[(keys::SPIFFE, "true")], None, (ServiceAccount, true)),
        ] {
            let policy = Policy::parse(PolicySpec {
                spiffe_trust_domain: domain.map(str::to_owned),
                ..PolicySpec::default()
            });
            let options = parse(annotations).unwrap().into_options(&policy.unwrap());
            assert_eq!((options.subject.unwrap(), options.spiffe), expected);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        assert!(parse(&[(keys::SCOPE, "Pod, service=*.web.,listener-volume=in")]).is_ok());
        for (key, value, words) in [
            (
                "keyrail.dev/scopes",
                "pod",
                "mean secrets.stackable.tech/scope?",
            ),
            (keys::CLASS, "other", "remove it"),
            (keys::LIFETIME, "1h", "remove it"),
            ("example.org/team", "a", "remove it"),
            (keys::SCOPE, "nodes", "is not a scope"),
            (keys::SCOPE, "service=a..b", "stray dot"),
            (keys::SCOPE, "service=.a", "stray dot"),
            (keys::SCOPE, "listener-volume=out", "with a claim"),
        ] {
            let fault = parse(&[(key, value)]).unwrap_err();
            assert!(fault.message.contains(words), "{key}: {fault}");
        }
    }
}
