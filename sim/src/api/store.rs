//! The objects, their versions, and the recent changes from which watches resume.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use http::StatusCode;
use keyrail_runtime::clock;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Selector;

/// Of each kind. It is short, so that a watch that was cut off often has to list again.
const HISTORY: usize = 64;

pub type Outcome = Result<Arc<Value>, StatusCode>;

#[derive(Clone, Debug)]
pub struct Name {
    pub plural: String,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(plural: &str, namespace: &str, name: &str) -> Self {
        Self {
            plural: plural.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }
    }

    fn key(&self) -> (String, String) {
        (self.namespace.clone(), self.name.clone())
    }
}

#[derive(Default)]
pub struct Store(Mutex<State>);

#[derive(Default)]
struct State {
    version: u64,
    kinds: BTreeMap<String, Kind>,
}

#[derive(Default)]
struct Kind {
    objects: BTreeMap<(String, String), Arc<Value>>,
    history: VecDeque<Change>,
    /// The version of the last change that has left the history.
    forgotten: u64,
    changes: watch::Sender<()>,
}

struct Change {
    version: u64,
    before: Option<Arc<Value>>,
    after: Arc<Value>,
    is_removal: bool,
}

impl Store {
    pub fn version(&self) -> u64 {
        self.0.lock().version
    }

    pub fn get(&self, name: &Name) -> Option<Arc<Value>> {
        self.with(&name.plural, |kind| kind.objects.get(&name.key()).cloned())
    }

    pub fn list(&self, plural: &str, selector: &Selector) -> Vec<Arc<Value>> {
        self.with(plural, |kind| {
            let wanted = kind.objects.values().filter(|it| selector.matches(it));
            wanted.cloned().collect()
        })
    }

    /// Signals each change of an object of that kind.
    pub fn changes(&self, plural: &str) -> watch::Receiver<()> {
        self.with(plural, |kind| kind.changes.subscribe())
    }

    /// A watch's events after a version, or `None` if that is too old.
    pub fn events(
        &self,
        plural: &str,
        selector: &Selector,
        after: u64,
    ) -> Option<Vec<(&'static str, Arc<Value>)>> {
        self.with(plural, |kind| {
            let first = kind.history.partition_point(|it| it.version <= after);
            let events = kind.history.range(first..).filter_map(|change| {
                let was = change
                    .before
                    .as_ref()
                    .is_some_and(|it| selector.matches(it));
                let event = match (was, !change.is_removal && selector.matches(&change.after)) {
                    (false, false) => return None,
                    (false, true) => "ADDED",
                    (true, true) => "MODIFIED",
                    (true, false) => "DELETED",
                };
                Some((event, change.after.clone()))
            });
            (after >= kind.forgotten).then(|| events.collect())
        })
    }

    /// The object is named by `name`, or else by its own metadata.
    pub fn create(&self, name: &Name, mut object: Value) -> Outcome {
        let mut name = name.clone();
        let metadata = &mut object["metadata"];
        if let Some(own) = metadata["name"].as_str() {
            own.clone_into(&mut name.name);
        }
        if self.get(&name).is_some() {
            return Err(StatusCode::CONFLICT);
        }
        let set = json!({
            "name": name.name,
            "namespace": Some(&name.namespace).filter(|it| !it.is_empty()),
            "uid": format!("00000000-0000-4000-8000-{:012x}", self.version()),
            "creationTimestamp": timestamp(),
            "generation": 1,
        });
        json_patch::merge(metadata, &set);
        Ok(self.write(&name, object, false))
    }

    pub fn replace(&self, name: &Name, mut object: Value) -> Outcome {
        let old = self.get(name).ok_or(StatusCode::NOT_FOUND)?;
        let (before, metadata) = (&old["metadata"], &mut object["metadata"]);
        let version = &metadata["resourceVersion"];
        if !version.is_null() && *version != before["resourceVersion"] {
            return Err(StatusCode::CONFLICT);
        }
        for field in [
            "uid",
            "namespace",
            "creationTimestamp",
            "generation",
            "resourceVersion",
        ] {
            if let Some(value) = before.get(field) {
                metadata[field] = value.clone();
            }
        }
        if object == *old {
            return Ok(old);
        }
        if object["spec"] != old["spec"] {
            object["metadata"]["generation"] =
                json!(before["generation"].as_u64().map(|it| it + 1));
        }
        Ok(self.write(name, object, false))
    }

    /// An array is a JSON patch, and anything else a merge patch.
    pub fn patch(&self, name: &Name, patch: Value) -> Outcome {
        let mut object = Value::clone(&*self.get(name).ok_or(StatusCode::NOT_FOUND)?);
        let Value::Array(steps) = patch else {
            json_patch::merge(&mut object, &patch);
            return self.replace(name, object);
        };
        for step in steps {
            // The API server takes a test for null to mean "absent".
            let is_absent = step["path"]
                .as_str()
                .and_then(|it| object.pointer(it))
                .is_none();
            if step["op"] == "test" && step["value"].is_null() && is_absent {
                continue;
            }
            let step = serde_json::from_value(step).map_err(|_| StatusCode::BAD_REQUEST)?;
            json_patch::patch(&mut object, &[step])
                .map_err(|_| StatusCode::UNPROCESSABLE_ENTITY)?;
        }
        self.replace(name, object)
    }

    /// A Pod on a node is only marked, and stays until its kubelet removes it.
    pub fn delete(&self, name: &Name) -> Outcome {
        let object = self.get(name).ok_or(StatusCode::NOT_FOUND)?;
        if object["spec"]["nodeName"].is_null() {
            return self.remove(name);
        }
        if !object["metadata"]["deletionTimestamp"].is_null() {
            return Ok(object);
        }
        self.patch(
            name,
            json!({"metadata": {"deletionTimestamp": timestamp()}}),
        )
    }

    /// Deletes a Pod if it has that UID.
    pub fn evict(&self, name: &Name, uid: &Value) -> Outcome {
        match self.get(name) {
            Some(pod) if pod["metadata"]["uid"] != *uid => Err(StatusCode::CONFLICT),
            _ => self.delete(name),
        }
    }

    pub fn remove(&self, name: &Name) -> Outcome {
        let object = self.get(name).ok_or(StatusCode::NOT_FOUND)?;
        Ok(self.write(name, Value::clone(&object), true))
    }

    fn write(&self, name: &Name, mut object: Value, is_removal: bool) -> Arc<Value> {
        self.0.lock().version += 1;
        let version = self.version();
        object["metadata"]["resourceVersion"] = version.to_string().into();
        let after = Arc::new(object);
        self.with(&name.plural, |kind| {
            let before = match is_removal {
                true => kind.objects.remove(&name.key()),
                false => kind.objects.insert(name.key(), after.clone()),
            };
            kind.history.push_back(Change {
                version,
                before,
                after: after.clone(),
                is_removal,
            });
            if kind.history.len() > HISTORY {
                kind.forgotten = kind.history.pop_front().map_or(0, |it| it.version);
            }
            kind.changes.send_replace(());
        });
        after
    }

    fn with<T>(&self, plural: &str, work: impl FnOnce(&mut Kind) -> T) -> T {
        work(self.0.lock().kinds.entry(plural.to_owned()).or_default())
    }
}

/// The present, as the API writes it.
pub fn timestamp() -> String {
    format!("{:.0}", clock::now())
}
