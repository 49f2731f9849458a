//! The `scope` option: whose names a volume asks for.

use crate::{ObjectName, options::trim};

/// The most scopes that one volume may list.
pub const MAX_SCOPES: usize = 256;

/// One source of names for a certificate or keytab. With k8sSearch, it selects a Secret instead.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// `node`: the name and IP addresses of the Pod's node.
    Node,
    /// `pod`: the Pod's DNS names under its `spec.subdomain`, and its IP addresses.
    Pod,
    /// `service=<name>`: the DNS name of a Service in the Pod's namespace.
    ///
    /// Kept as typed: values such as `*.kafka-hl` and `my_svc` are in real use.
    Service(String),
    /// `listener-volume=<volume>`: the addresses that listener-operator gives that volume.
    ListenerVolume(ObjectName),
}

/// Why the option `scope` cannot be used. It prints as the cause and the fix.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadScope {
    /// This item is none of the four kinds of scope.
    #[error(
        "{0:?} is not a scope: list node, pod, service=<name> or listener-volume=<volume>, with commas between"
    )]
    Unknown(String),
    /// This value of `service=` is not a service name.
    #[error(
        "{0:?} is not a service name: write 1 to 253 ASCII characters with no space or `=`, and commas between scopes"
    )]
    Service(String),
    /// This value of `listener-volume=` is not a volume name.
    #[error("{0:?} is not a volume name: name one of the Pod's listener volumes")]
    Volume(String),
    /// There are more than [`MAX_SCOPES`].
    #[error("there are more than {MAX_SCOPES} scopes: spread them over several volumes")]
    TooMany,
}

/// Reads a comma-separated list. Spaces, capitals in a scope's word and empty items are harmless.
pub fn parse(text: &str) -> Result<Vec<Scope>, BadScope> {
    let items = text.split(',').map(trim).filter(|item| !item.is_empty());
    let scopes = items
        .take(MAX_SCOPES + 1)
        .map(parse_one)
        .collect::<Result<Vec<_>, _>>()?;
    if scopes.len() > MAX_SCOPES {
        Err(BadScope::TooMany)
    } else {
        Ok(scopes)
    }
}

fn parse_one(item: &str) -> Result<Scope, BadScope> {
    let (word, value) = match item.split_once('=') {
        Some((word, value)) => (trim(word), Some(trim(value))),
        None => (item, None),
    };
    // More labels follow a service's name, so a trailing dot would make an empty one.
    let value = value.map(|value| value.trim_end_matches('.'));
    match (word.to_ascii_lowercase().as_str(), value) {
        ("node", None) => Ok(Scope::Node),
        ("pod", None) => Ok(Scope::Pod),
        ("service", Some(name)) if is_service(name) => Ok(Scope::Service(name.to_owned())),
        ("service", Some(name)) => Err(BadScope::Service(name.to_owned())),
        ("listener-volume", Some(name)) => ObjectName::typed(name)
            .map(Scope::ListenerVolume)
            .map_err(|_| BadScope::Volume(name.to_owned())),
        _ => Err(BadScope::Unknown(item.to_owned())),
    }
}

fn is_service(name: &str) -> bool {
    (1..=253).contains(&name.len()) && name.chars().all(|c| c.is_ascii_graphic() && c != '=')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(name: &str) -> Scope {
        Scope::Service(name.to_owned())
    }

    #[test]
    fn scopes_are_read_as_meant() {
        for (text, meant) in [
            ("", vec![]),
            ("pod, node", vec![Scope::Pod, Scope::Node]),
            ("node,", vec![Scope::Node]),
            ("Node,\r\nPOD\r\n", vec![Scope::Node, Scope::Pod]),
            ("service=a ,node", vec![service("a"), Scope::Node]),
            ("service = a", vec![service("a")]),
            (
                "listener-volume=in",
                vec![Scope::ListenerVolume("in".parse().unwrap())],
            ),
        ] {
            assert_eq!(parse(text), Ok(meant), "{text:?}");
        }
    }

    #[test]
    fn unusual_service_names_stay_as_typed() {
        for name in ["Kafka-Broker", "*.kafka-hl", "kafka-0.kafka-hl", "my_svc"] {
            assert_eq!(parse(&format!("service={name}")), Ok(vec![service(name)]));
        }
    }

    #[test]
    fn the_faulty_item_is_named() {
        for (text, fault) in [
            ("node,cluster", BadScope::Unknown("cluster".into())),
            ("node pod", BadScope::Unknown("node pod".into())),
            ("node=a", BadScope::Unknown("node=a".into())),
            ("service", BadScope::Unknown("service".into())),
            ("service=", BadScope::Service("".into())),
            ("service=a=b", BadScope::Service("a=b".into())),
            ("service=a node", BadScope::Service("a node".into())),
            ("service=café", BadScope::Service("café".into())),
            ("listener-volume=a/b", BadScope::Volume("a/b".into())),
        ] {
            assert_eq!(parse(text), Err(fault), "{text:?}");
        }
    }

    #[test]
    fn the_list_has_a_limit() {
        assert_eq!(
            parse(&"node,".repeat(MAX_SCOPES)).unwrap().len(),
            MAX_SCOPES
        );
        assert_eq!(
            parse(&"node,".repeat(MAX_SCOPES + 1)),
            Err(BadScope::TooMany)
        );
    }
}
