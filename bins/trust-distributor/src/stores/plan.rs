//! What each namespace is to have of one store. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    sync::Arc,
};

use keyrail_api::cluster_trust_store::ClusterTrustStore;
use keyrail_kube::Key;
use keyrail_pki::roots::Roots;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::ResourceExt;

use super::{
    content::{Content, Form},
    copies::Stored,
};
use crate::classes::Trust;

/// A namespace that is not being deleted.
pub struct Labelled {
    pub name: ObjectName,
    pub labels: BTreeMap<String, String>,
}

/// All of a store's sources, each of which could be read.
pub struct Sources {
    classes: Vec<Arc<Trust>>,
    roots: Vec<Roots>,
}

impl Sources {
    pub fn new(classes: Vec<Arc<Trust>>, roots: Vec<Roots>) -> Result<Self, Notice> {
        if classes.is_empty() && roots.is_empty() {
            let cause =
                "it has no source: set secretClassNames, additionalTrustRoots or publicRoots";
            return Err(Notice::new(Reason::InvalidSpec, cause));
        }
        Ok(Self { classes, roots })
    }

    /// `admitted` says for each class whether to take it. `None` if that leaves no certificate.
    fn content(&self, admitted: &[bool], form: &Form) -> Result<Option<Wanted>, Notice> {
        let classes = self
            .classes
            .iter()
            .zip(admitted)
            .filter(|(_, is_admitted)| **is_admitted);
        let mut certificates = classes
            .flat_map(|(class, _)| &class.bundle)
            .chain(self.roots.iter().flat_map(|it| &it.trusted))
            .peekable();
        if certificates.peek().is_none() {
            return Ok(None);
        }
        let content = Content::new(certificates, form)?;
        Ok(Some(Wanted {
            digest: content.digest(),
            content: Arc::new(content),
        }))
    }
}

struct Wanted {
    content: Arc<Content>,
    digest: Vec<u8>,
}

pub struct Write {
    pub namespace: ObjectName,
    /// `None` deletes the ConfigMap.
    pub content: Option<Arc<Content>>,
}

impl Write {
    pub fn key(&self, store: &ClusterTrustStore) -> Key {
        Key::new(&self.namespace, store.name_any())
    }
}

pub struct Plan {
    /// How many namespaces are to have the ConfigMap, or why that is not known.
    pub wanted: Result<usize, Notice>,
    pub writes: Vec<Write>,
    /// The first thing that a source of roots holds, and that is not trusted.
    pub left_out: Option<String>,
}

impl Plan {
    /// While a source cannot be read, matching namespaces keep what they have: a part of the trust
    /// would break more than old trust does.
    pub fn new<'a>(
        store: &ClusterTrustStore,
        sources: Result<Sources, Notice>,
        namespaces: impl Iterator<Item = &'a Labelled>,
        stored: impl Fn(&Key) -> Option<Arc<Stored>>,
    ) -> Self {
        let (name, selector) = (store.name_any(), &store.spec.namespace_selector);
        let stored = |namespace: &ObjectName| stored(&Key::new(namespace, &name));
        let (matching, others): (Vec<_>, Vec<_>) =
            namespaces.partition(|it| selector.matches(&it.labels));
        let mut writes: Vec<_> = others
            .iter()
            .filter(|it| stored(&it.name).is_some())
            .map(|it| Write {
                namespace: it.name.clone(),
                content: None,
            })
            .collect();
        let roots = sources.iter().flat_map(|it| &it.roots);
        let left_out = roots
            .flat_map(|it| &it.left_out)
            .next()
            .map(ToString::to_string);
        let wanted = sources.and_then(|sources| {
            let (wanted, more) = fill(store, &sources, &matching, stored)?;
            writes.extend(more);
            Ok(wanted)
        });
        Self {
            wanted,
            writes,
            left_out,
        }
    }
}

/// How many of the matching `namespaces` get a ConfigMap, and the writes that they need.
fn fill(
    store: &ClusterTrustStore,
    sources: &Sources,
    namespaces: &[&Labelled],
    stored: impl Fn(&ObjectName) -> Option<Arc<Stored>>,
) -> Result<(usize, Vec<Write>), Notice> {
    let form = Form::of(&store.spec)?;
    // Namespaces that the same classes admit share one content.
    let mut contents = HashMap::new();
    let (mut count, mut writes) = (0, Vec::new());
    for Labelled { name, labels } in namespaces {
        let admitted: Vec<_> = sources
            .classes
            .iter()
            .map(|it| it.policy.namespaces.admits(name, Some(labels)))
            .collect();
        let wanted = match contents.entry(admitted) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let content = sources.content(new.key(), &form)?;
                new.insert(content)
            }
        };
        count += usize::from(wanted.is_some());
        let is_current = match (&wanted, stored(name)) {
            (Some(wanted), Some(it)) => {
                it.digest == wanted.digest && it.owner == store.metadata.uid
            }
            (wanted, stored) => wanted.is_none() && stored.is_none(),
        };
        if !is_current {
            writes.push(Write {
                namespace: name.clone(),
                content: wanted.as_ref().map(|it| it.content.clone()),
            });
        }
    }
    Ok((count, writes))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use keyrail_issuance::policy::Policy;
    use keyrail_pki::{Authority, Certificate, KeyType};
    use keyrail_volume::duration::DAY;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn ca(name: &str) -> Certificate {
        let now = Timestamp::now();
        let authority = Authority::generate(name, KeyType::P256, now, now + DAY);
        authority.unwrap().certificate().clone()
    }

    fn class(ca: &Certificate, namespaces: Value) -> Arc<Trust> {
        Arc::new(Trust {
            bundle: vec![ca.clone()],
            policy: Policy::parse(from_value(json!({"namespaces": namespaces})).unwrap()).unwrap(),
        })
    }

    /// The plan for the namespaces `a`, `b` and `off`, of which the selector leaves out the last.
    fn plan(sources: Result<Sources, Notice>, stored: &[(&str, Stored)]) -> Plan {
        let selector =
            json!({"matchExpressions": [{"key": "name", "operator": "NotIn", "values": ["off"]}]});
        let store = json!({"metadata": {"name": "trust", "uid": "1"}, "spec": {"namespaceSelector": selector}});
        let namespaces = ["a", "b", "off"].map(|name| Labelled {
            name: name.parse().unwrap(),
            labels: [("name".to_owned(), name.to_owned())].into(),
        });
        Plan::new(
            &from_value(store).unwrap(),
            sources,
            namespaces.iter(),
            |key| {
                let found = stored.iter().find(|it| it.0 == key.namespace);
                found.map(|it| Arc::new(it.1.clone()))
            },
        )
    }

    fn writes(plan: &Plan) -> Vec<String> {
        let line = |write: &Write| {
            let pem = write.content.iter().flat_map(|it| it.get("ca.crt"));
            let certificates = pem.flat_map(|pem| Certificate::all_from_pem(pem).unwrap());
            certificates.fold(format!("{}:", write.namespace), |line, it| {
                line + " " + &it.subject()
            })
        };
        plan.writes.iter().map(line).collect()
    }

    fn stored(ca: &Certificate, owner: &str) -> Stored {
        let form = Form::of(&from_value(json!({})).unwrap()).unwrap();
        Stored {
            owner: Some(owner.to_owned()),
            digest: Content::new([ca].into_iter(), &form).unwrap().digest(),
        }
    }

    #[test]
    fn a_namespace_gets_the_classes_that_admit_it_and_each_certificate_once() {
        let (open, private, root) = (ca("open"), ca("private"), ca("root"));
        let classes = vec![class(&open, json!(null)), class(&private, json!(["a*"]))];
        let roots = Roots {
            trusted: vec![root, open],
            left_out: Vec::new(),
        };
        let plan = plan(Sources::new(classes, vec![roots]), &[]);
        assert_eq!(
            writes(&plan),
            ["a: CN=open CN=private CN=root", "b: CN=open CN=root"]
        );
        assert_eq!(plan.wanted, Ok(2));
    }

    #[test]
    fn only_what_differs_is_written_and_what_no_longer_matches_is_removed() {
        let (old, new) = (ca("old"), ca("new"));
        let sources = || Sources::new(vec![class(&new, json!(["a", "off"]))], Vec::new());
        for (namespace, copy, expected) in [
            ("a", stored(&new, "1"), &[][..]),
            ("a", stored(&old, "1"), &["a: CN=new"]),
            ("a", stored(&new, "before a restore"), &["a: CN=new"]),
            ("b", stored(&new, "1"), &["a: CN=new", "b:"]),
            ("off", stored(&new, "1"), &["off:", "a: CN=new"]),
        ] {
            assert_eq!(writes(&plan(sources(), &[(namespace, copy)])), expected);
        }
    }

    #[test]
    fn without_its_sources_a_store_only_removes() {
        let copy = stored(&ca("old"), "1");
        let plan = plan(
            Sources::new(Vec::new(), Vec::new()),
            &[("a", copy.clone()), ("off", copy)],
        );
        assert_eq!(writes(&plan), ["off:"]);
        assert_eq!(plan.wanted.unwrap_err().reason, "InvalidSpec");
    }
}
