//! Keeps the ClassCatalogs, which tell each namespace's users the classes that they may use.
//!
//! Classes that are open to all share one catalog, so that a change to one is a single write.

use std::{collections::BTreeMap, fmt};

use keyrail_api::class_catalog::{ClassCatalog, ClassCatalogSpec, ClassSummary, GRANTED, OPEN};
use keyrail_issuance::policy::Policy;
use keyrail_kube::{CallError, Key, Mirror, call, run_work_queue};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
    runtime::watcher,
};
use parking_lot::Mutex;

use crate::{COMPONENT, context::Context, namespaces};

/// A catalog's new content, or `None` to delete it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Update(Key, Option<Vec<ClassSummary>>);

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write ClassCatalog {}", self.0)
    }
}

type Catalogs = BTreeMap<Key, Vec<ClassSummary>>;

/// `system` is Keyrail's own namespace.
pub async fn reconcile(context: &Context, system: &str) {
    let namespaces = &context.namespaces.mirror;
    let catalogs = Mirror::start(
        "ClassCatalogs",
        Api::all(context.client.clone()),
        watcher::Config::default(),
        |catalog: ClassCatalog| {
            let is_ours = [OPEN, GRANTED].contains(&catalog.name_any().as_str());
            is_ours.then_some(catalog.spec.classes)
        },
    );
    let mut changes = (
        context.classes.changes(),
        namespaces.changes(),
        catalogs.changes(),
    );
    tokio::join!(
        context.classes.until_loaded(),
        namespaces.until_loaded(),
        catalogs.until_loaded()
    );
    let compare = || {
        let entries = context.classes.entries();
        let classes: Vec<_> = entries
            .iter()
            .filter_map(|entry| Some((entry.summary.as_ref()?, &entry.class.as_ref().ok()?.policy)))
            .collect();
        let namespaces = namespaces.values();
        let stored = catalogs.entries().into_iter();
        updates(
            wanted(system, &classes, namespaces.iter().map(AsRef::as_ref)),
            stored.map(|(key, it)| (key, it.to_vec())).collect(),
        )
    };
    // Every namespace is matched against every policy, which is too much after each job.
    let compared = Mutex::new(None);
    let due = || match catalogs.kind_is_missing() {
        true => Vec::new(),
        false => compared.lock().get_or_insert_with(compare).clone(),
    };
    let changed = async || {
        tokio::select! {
            () = changes.0.any() => {}
            () = changes.1.any() => {}
            () = changes.2.any() => {}
        }
        *compared.lock() = None;
    };
    run_work_queue(due, changed, async |update| write(context, update).await).await;
}

fn wanted<'a>(
    system: &str,
    classes: &[(&ClassSummary, &Policy)],
    namespaces: impl Iterator<Item = &'a namespaces::Entry>,
) -> Catalogs {
    let (open, restricted): (Vec<_>, Vec<_>) = classes
        .iter()
        .partition(|(_, policy)| policy.namespaces.admits_all());
    let summary = |(summary, _): &(&ClassSummary, &Policy)| (*summary).clone();
    let mut catalogs =
        Catalogs::from([(Key::new(system, OPEN), open.iter().map(summary).collect())]);
    for namespace in namespaces.filter(|it| !it.is_deleting) {
        let granted: Vec<_> = restricted
            .iter()
            .filter(|(_, policy)| {
                policy
                    .namespaces
                    .admits(&namespace.name, Some(&namespace.labels))
            })
            .map(summary)
            .collect();
        if !granted.is_empty() {
            catalogs.insert(Key::new(&namespace.name, GRANTED), granted);
        }
    }
    catalogs
}

fn updates(wanted: Catalogs, mut stored: Catalogs) -> Vec<Update> {
    let mut updates = Vec::new();
    for (key, classes) in wanted {
        if stored.remove(&key).as_ref() != Some(&classes) {
            updates.push(Update(key, Some(classes)));
        }
    }
    updates.extend(stored.into_keys().map(|key| Update(key, None)));
    updates
}

async fn write(context: &Context, Update(key, classes): &Update) -> Result<(), CallError> {
    let api = Api::<ClassCatalog>::namespaced(context.client.clone(), &key.namespace);
    let Some(classes) = classes.clone() else {
        return match call(api.delete(&key.name, &DeleteParams::default())).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        };
    };
    let catalog = Patch::Apply(ClassCatalog::new(&key.name, ClassCatalogSpec { classes }));
    call(api.patch(&key.name, &PatchParams::apply(COMPONENT).force(), &catalog))
        .await
        .map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn summary(name: &str) -> ClassSummary {
        from_value(json!({"name": name, "backend": "autoTls", "ready": true})).unwrap()
    }

    fn catalogs(content: &[(&str, &str, &[&str])]) -> Catalogs {
        let catalog = |(namespace, name, classes): &(&str, &str, &[&str])| {
            let classes = classes.iter().copied().map(summary).collect();
            (Key::new(namespace, name), classes)
        };
        content.iter().map(catalog).collect()
    }

    #[test]
    fn a_restricted_class_is_listed_only_in_the_namespaces_that_it_admits() {
        let class = |name, namespaces: Value| {
            let policy = from_value(json!({"namespaces": namespaces})).unwrap();
            (summary(name), Policy::parse(policy).unwrap())
        };
        let classes = [
            class("closed", json!([])),
            class("shop", json!(["shop", "team-b"])),
            class("teams", json!(["team-*"])),
            class("tls", Value::Null),
        ];
        let classes: Vec<_> = classes.iter().map(|(it, policy)| (it, policy)).collect();
        let namespaces = ["other", "team-a", "team-b"].map(|name| namespaces::Entry {
            name: name.parse().unwrap(),
            labels: Default::default(),
            is_deleting: false,
        });
        assert_eq!(
            wanted("system", &classes, namespaces.iter()),
            catalogs(&[
                ("system", OPEN, &["tls"]),
                ("team-a", GRANTED, &["teams"]),
                ("team-b", GRANTED, &["shop", "teams"]),
            ])
        );
    }

    #[test]
    fn only_catalogs_that_differ_are_written_and_those_left_over_are_deleted() {
        let wanted = catalogs(&[("a", GRANTED, &["x"]), ("b", GRANTED, &["y"])]);
        let stored = catalogs(&[
            ("a", GRANTED, &["x"]),
            ("b", GRANTED, &["x"]),
            ("c", GRANTED, &["x"]),
        ]);
        assert_eq!(
            updates(wanted, stored),
            [
                Update(Key::new("b", GRANTED), Some(vec![summary("y")])),
                Update(Key::new("c", GRANTED), None),
            ]
        );
    }
}
