//! What a workload last had, and whether it is to roll. This is a pure rule.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keyrail_api::gate::Kind;
use keyrail_kube::Key;
use serde::{Deserialize, Serialize};

use super::{
    key::DigestKey,
    sources::{Lookup, Source},
    wishes::Selection,
    workload::Workload,
};

/// The annotation with the [`Record`]. It is outside the template, so writing it rolls nothing.
pub const RECORD: &str = "keyrail.dev/inputs";
const MOST_OBJECTS: usize = 200;
/// An object with more keys in use has one digest for all, under [`ALL_KEYS`].
const MOST_KEYS: usize = 100;
const ALL_KEYS: &str = "*";
/// With the size of a pattern, this bounds the time that it takes.
const MOST_NAME_BYTES: usize = 512 << 10;
/// A quarter of what an object's annotations may have.
const LARGEST: usize = 64 << 10;

/// Digests by key.
type Keys = BTreeMap<String, String>;

/// Later releases may only add optional fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Tells of another key, or of another workload's record that was copied.
    id: String,
    /// Rises with each write. It falls when `kubectl rollout undo` puts an old record back.
    pub serial: u64,
    template: String,
    /// By `<kind> <name>`. One that is optional and absent has no keys.
    objects: BTreeMap<String, Keys>,
    /// Those of them of which every key is in use.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    whole: BTreeSet<String>,
}

pub enum Step {
    Nothing,
    /// `cause` completes "since …". It is no trouble while a new workload waits for its Secrets.
    Hold {
        cause: String,
        is_trouble: bool,
    },
    Write(Plan),
}

#[derive(Debug, PartialEq)]
pub struct Plan {
    pub record: Record,
    /// What has changed, in words. With none, the record is only written.
    pub changes: Vec<String>,
    /// Set if the template has changed too: Pods from this time on have the new values already.
    pub unless_newer_than: Option<Timestamp>,
    /// The length of its text.
    pub weight: usize,
}

/// `serial` is the highest that the workload's record is known to have had.
pub fn step(workload: &Workload, serial: u64, sources: &impl Lookup, key: &DigestKey) -> Step {
    let id = key.digest([workload.uid().as_bytes()]);
    let last = workload
        .record
        .as_ref()
        .filter(|it| it.id == id && it.serial >= serial);
    let wishes = match &workload.wishes {
        Ok(wishes) => wishes,
        Err(cause) => {
            return Step::Hold {
                cause: cause.clone(),
                is_trouble: true,
            };
        }
    };
    if let Some(cause) = missing(workload, sources) {
        return Step::Hold {
            cause,
            is_trouble: last.is_some(),
        };
    }
    let mut reading = Reading {
        workload,
        key,
        last,
        objects: BTreeMap::new(),
        whole: BTreeSet::new(),
        last_write: Timestamp::MIN,
    };
    for (kind, selection) in &wishes.kinds {
        if let Err(cause) = reading.add(*kind, selection, sources) {
            return Step::Hold {
                cause,
                is_trouble: true,
            };
        }
    }
    let mut record = Record {
        id,
        serial: last.map_or(serial, |it| it.serial),
        template: key.digest([&workload.shape[..]]),
        objects: reading.objects,
        whole: reading.whole,
    };
    if last == Some(&record) {
        return Step::Nothing;
    }
    let length = serde_json::to_vec(&record).map_or(0, |it| it.len());
    if length > LARGEST {
        return Step::Hold {
            cause: too_many(),
            is_trouble: true,
        };
    }
    record.serial = record.serial.saturating_add(1);
    let is_edited = last.is_some_and(|it| it.template != record.template);
    let changes = last
        .map(|it| changes(it, &record, is_edited))
        .unwrap_or_default();
    Step::Write(Plan {
        weight: length + changes.iter().map(String::len).sum::<usize>(),
        unless_newer_than: is_edited.then_some(reading.last_write),
        changes,
        record,
    })
}

/// A new Pod could not start without it.
fn missing(workload: &Workload, sources: &impl Lookup) -> Option<String> {
    workload.needs.iter().find_map(|need| {
        let object = format!("{} {:.253}", need.kind, need.name);
        match sources.get(need.kind, &Key::new(workload.namespace(), &need.name)) {
            Ok(Some(source)) => {
                let absent = need.key.as_ref().filter(|it| source.value(it).is_none());
                absent.map(|key| format!("{object} lacks the key {key}"))
            }
            Ok(None) => Some(format!("{object} does not exist")),
            Err(cause) => Some(format!("{object} is not known: {cause}")),
        }
    })
}

fn too_many() -> String {
    format!("it follows over {MOST_OBJECTS} objects, or too many keys to record: name fewer")
}

struct Reading<'a> {
    workload: &'a Workload,
    key: &'a DigestKey,
    last: Option<&'a Record>,
    objects: BTreeMap<String, Keys>,
    whole: BTreeSet<String>,
    /// Of the objects that differ from the last record.
    last_write: Timestamp,
}

impl Reading<'_> {
    fn add(
        &mut self,
        kind: Kind,
        selection: &Selection,
        sources: &impl Lookup,
    ) -> Result<(), String> {
        // Each object that the Pod names, with its keys in use. `None` among those stands for all.
        let mut used = BTreeMap::<&str, BTreeSet<Option<&str>>>::new();
        for input in self.workload.inputs.iter().filter(|it| it.kind == kind) {
            used.entry(&input.name)
                .or_default()
                .insert(input.key.as_deref());
        }
        let mut listed = selection.names.clone();
        if let Some(patterns) = &selection.patterns {
            let all = sources.names(kind, self.workload.namespace());
            if all.iter().map(String::len).sum::<usize>() > MOST_NAME_BYTES {
                return Err(format!(
                    "its namespace has too many of kind {kind} for a pattern: list names"
                ));
            }
            let all = all.into_iter();
            listed.extend(
                all.filter(|it| patterns.is_match(it.as_bytes()))
                    .take(MOST_OBJECTS + 1),
            );
        }
        for name in BTreeSet::from_iter(
            used.keys()
                .copied()
                .chain(listed.iter().map(String::as_str)),
        ) {
            let source = sources.get(kind, &Key::new(self.workload.namespace(), name));
            let source =
                source.map_err(|cause| format!("{kind} {name:.253} is not known: {cause}"))?;
            let is_found = selection.is_search && source.as_ref().is_some_and(|it| it.is_match);
            let is_left_out = selection.excluded.contains(name)
                || source.as_ref().is_some_and(|it| it.is_ignored);
            if is_left_out || !(selection.is_auto || is_found || listed.contains(name)) {
                continue;
            }
            let object = format!("{kind} {name}");
            if used.get(name).is_none_or(|it| it.contains(&None)) {
                self.whole.insert(object.clone());
            }
            let before = self.last.and_then(|it| it.objects.get(&object));
            let keys = match (&source, used.get(name)) {
                (Some(source), in_use) => Some(self.digests(&object, source, in_use)),
                (None, Some(_)) => Some(Keys::new()),
                // It may be made again with other values.
                (None, None) => before.cloned(),
            };
            if keys.as_ref() != before {
                self.last_write = self
                    .last_write
                    .max(source.map_or(Timestamp::MAX, |it| it.last_write));
            }
            self.objects.extend(keys.map(|it| (object, it)));
            if self.objects.len() > MOST_OBJECTS {
                return Err(too_many());
            }
        }
        Ok(())
    }

    fn digests(
        &self,
        object: &str,
        source: &Source,
        in_use: Option<&BTreeSet<Option<&str>>>,
    ) -> Keys {
        let is_used =
            |key: &str| in_use.is_none_or(|it| it.contains(&None) || it.contains(&Some(key)));
        let values = Vec::from_iter(source.values.iter().filter(|it| is_used(&it.0)));
        let digest = |values: &[&(Box<str>, [u8; 16])]| {
            let parts = values
                .iter()
                .flat_map(|(key, value)| [key.as_bytes(), value]);
            self.key.digest(
                [self.workload.uid().as_bytes(), object.as_bytes()]
                    .into_iter()
                    .chain(parts),
            )
        };
        match values.len() > MOST_KEYS {
            true => [(ALL_KEYS.to_owned(), digest(&values))].into(),
            false => values
                .iter()
                .map(|it| (it.0.to_string(), digest(&[it])))
                .collect(),
        }
    }
}

/// An object that has only now come to count is no change. Nor is a key that an edit has added.
fn changes(last: &Record, new: &Record, is_edited: bool) -> Vec<String> {
    let mut changes = Vec::new();
    for (object, keys) in &new.objects {
        let Some(before) = last.objects.get(object) else {
            continue;
        };
        let is_same_use = !is_edited || [last, new].iter().all(|it| it.whole.contains(object));
        for key in BTreeSet::from_iter(keys.keys().chain(before.keys())) {
            let what = match (before.get(key), keys.get(key)) {
                (Some(old), Some(new)) if old != new => "has changed",
                (None, Some(_)) if is_same_use => "was added",
                (Some(_), None) if is_same_use => "was removed",
                _ => continue,
            };
            changes.push(match key.as_str() {
                ALL_KEYS => format!("a key of {object} has changed"),
                _ => format!("key {key} of {object} {what}"),
            });
        }
    }
    changes
}
