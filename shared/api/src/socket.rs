//! Volumes of the driver `csi.spiffe.io`, each of which holds a socket of the SPIFFE Workload API.

use std::collections::BTreeMap;

use keyrail_fair::weight;
use keyrail_volume::{Notice, ObjectName, Reason, keys};

/// The name of the CSI driver. It is SPIRE's, so that Pods written for SPIRE need no change.
pub const DRIVER: &str = "csi.spiffe.io";
/// The class of a volume that names none, unless the issuer's `--spiffe-class` says otherwise.
pub const DEFAULT_CLASS: &str = "spiffe";
/// Like [`crate::summary::REPORT_ANNOTATION`], for workload-api. A Pod may have volumes of both.
pub const REPORT_ANNOTATION: &str = "keyrail.dev/socket-report";
/// The most of these volumes that a Pod may have.
pub const MOST_FOR_A_POD: usize = 8;

/// The options by which it asks for DNS names, as any other volume does.
const NAME_OPTIONS: [&str; 3] = [keys::SCOPE, keys::DNS_NAMES, keys::SHORT_NAMES];
const MOST_STRAYS: usize = 4;
/// In characters.
const LONGEST_SHOWN: usize = 200;

/// One such volume in a Pod's spec.
#[derive(Clone, Debug, PartialEq)]
pub struct SocketVolume {
    /// Its name in `spec.volumes`.
    pub name: ObjectName,
    /// The class that it names, if any, or why the volume cannot be served.
    pub class: Result<Option<ObjectName>, Notice>,
    /// Those of its options that ask for DNS names, as written.
    pub name_options: BTreeMap<String, String>,
    /// The first few of its attributes that are no option.
    strays: Vec<String>,
}

impl SocketVolume {
    /// `position` counts the Pod's volumes of this driver, from 0.
    pub(crate) fn new(
        name: ObjectName,
        position: usize,
        is_read_only: bool,
        attributes: &BTreeMap<String, String>,
    ) -> Self {
        let invalid = |message: String| Notice::new(Reason::InvalidOption, message);
        let parse = |text: &String| {
            let (key, value) = (keys::CLASS, shown(text));
            ObjectName::typed(text)
                .map_err(|fix| invalid(format!("option {key} is {value:?}: {fix}")))
        };
        let class = if position >= MOST_FOR_A_POD {
            Err(invalid(format!(
                "a Pod may have {MOST_FOR_A_POD} volumes of {DRIVER}: let its containers share one"
            )))
        } else if !is_read_only {
            // The directory is on the node's disk, and nothing would limit what the Pod puts there.
            Err(invalid(format!(
                "a volume of {DRIVER} must be read-only: set `readOnly: true` beside `driver`"
            )))
        } else {
            attributes.get(keys::CLASS).map(parse).transpose()
        };
        let is_for_names = |key: &String| NAME_OPTIONS.contains(&key.as_str());
        let name_options = attributes.iter().filter(|(key, _)| is_for_names(key));
        let strays = attributes
            .keys()
            .filter(|key| *key != keys::CLASS && !is_for_names(key));
        Self {
            name,
            class,
            name_options: name_options
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            strays: strays.take(MOST_STRAYS).map(|key| shown(key)).collect(),
        }
    }

    /// Its class, where `default` is that of a volume that names none.
    pub fn class_or<'a>(&'a self, default: &'a ObjectName) -> Result<&'a ObjectName, &'a Notice> {
        let named = self.class.as_ref()?;
        Ok(named.as_ref().unwrap_or(default))
    }

    /// A warning for each attribute that is ignored.
    pub fn warnings(&self) -> impl Iterator<Item = Notice> {
        self.strays.iter().map(|key| {
            let (class, others) = (keys::CLASS, NAME_OPTIONS.join(", "));
            let message =
                format_args!("{key:?} is ignored: the options of {DRIVER} are {class}, {others}");
            Notice::new(Reason::UnknownOption, message)
        })
    }

    pub(crate) fn weight(&self) -> usize {
        let class = match &self.class {
            Ok(class) => class.as_ref().map_or("", ObjectName::as_str),
            Err(fault) => &fault.message,
        };
        size_of::<Self>()
            + weight::of_strings([self.name.as_str(), class])
            + weight::of_strings(
                self.name_options
                    .iter()
                    .flat_map(|(key, value)| [key, value]),
            )
            + weight::of_strings(&self.strays)
    }
}

fn shown(text: &str) -> String {
    text.chars().take(LONGEST_SHOWN).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::PodView;

    fn pod(sources: &[Value]) -> PodView {
        let volume = |(number, source): (usize, &Value)| {
            let mut csi = source.clone();
            csi["driver"] = DRIVER.into();
            json!({"name": format!("v{number}"), "csi": csi})
        };
        let volumes: Vec<_> = sources.iter().enumerate().map(volume).collect();
        let metadata = json!({"namespace": "shop", "name": "web", "uid": "1"});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"volumes": volumes}})).unwrap()
    }

    #[test]
    fn a_volume_has_a_class_or_a_fault_with_its_fix() {
        let with = |key: &str, value| json!({"readOnly": true, "volumeAttributes": {key: value}});
        for (source, expected, warnings) in [
            (json!({"readOnly": true}), "usual", 0),
            (with(keys::CLASS, " Partners\n"), "partners", 0),
            (with(keys::SCOPE, "service=web"), "usual", 0),
            (with("class", "partners"), "usual", 1),
            (with(keys::CLASS, "a/b"), "a Kubernetes name has", 0),
            (json!({}), "set `readOnly: true`", 0),
        ] {
            let facts = pod(&[source]).facts_with_sockets().unwrap();
            let (volume, default) = (&facts.sockets[0], "usual".parse().unwrap());
            let class = volume.class_or(&default);
            let said = class.map_or_else(Notice::to_string, ObjectName::to_string);
            assert!(said.contains(expected), "{said}");
            assert_eq!(volume.warnings().count(), warnings, "{volume:?}");
        }
    }

    #[test]
    fn only_the_volumes_beyond_the_limit_are_refused() {
        let pod = pod(&vec![json!({"readOnly": true}); MOST_FOR_A_POD + 2]);
        let sockets = pod.facts_with_sockets().unwrap().sockets;
        assert_eq!(sockets.iter().filter(|it| it.class.is_err()).count(), 2);
    }

    #[test]
    fn a_pod_with_only_sockets_is_none_of_csi_nodes() {
        let pod = pod(&[json!({"readOnly": true})]);
        assert_eq!((pod.facts(), pod.facts_with_outside()), (None, None));
    }
}
