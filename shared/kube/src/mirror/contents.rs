//! What a mirror holds, and how much of that belongs to each namespace.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::Key;
use crate::{Omission, Unreadable};

/// The bytes that an entry takes in the map, apart from its key's text and its value.
const OVERHEAD: usize = 192;

/// How much a mirror keeps of any one namespace.
pub struct Quota<V> {
    /// The limit in MiB. An object that would exceed it is left out.
    pub mib_per_namespace: usize,
    /// About how many bytes a value takes.
    pub weigh: fn(&V) -> usize,
}

impl<V> Quota<V> {
    /// For objects that no tenant can create.
    pub const NONE: Self = Self {
        mib_per_namespace: usize::MAX >> 20,
        weigh: |_| 0,
    };

    pub(super) fn is_limit(&self) -> bool {
        self.mib_per_namespace != Self::NONE.mib_per_namespace
    }
}

impl<V> Clone for Quota<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Quota<V> {}

pub(super) struct Contents<V> {
    quota: Quota<V>,
    entries: BTreeMap<Key, Entry<V>>,
    weights: HashMap<String, usize>,
    /// The namespaces of which something did not fit, and whether anything of theirs has changed
    /// since.
    partial: HashMap<String, bool>,
    pub kind_is_missing: bool,
}

struct Entry<V> {
    value: Result<Arc<V>, Unreadable>,
    weight: usize,
}

impl<V> Contents<V> {
    pub fn new(quota: Quota<V>) -> Self {
        let (entries, weights, partial) = Default::default();
        Self {
            quota,
            entries,
            weights,
            partial,
            kind_is_missing: false,
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<V>> {
        self.entries.get(key)?.value.as_ref().ok()
    }

    pub fn starting_at(&self, key: Key) -> impl Iterator<Item = (&Key, &Arc<V>)> {
        self.entries
            .range(key..)
            .filter_map(|(key, entry)| Some((key, entry.value.as_ref().ok()?)))
    }

    pub fn has(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    pub fn omission(&self, key: &Key) -> Option<Omission> {
        match self.entries.get(key) {
            Some(entry) => entry.value.as_ref().err().map(|cause| (*cause).into()),
            None => self
                .partial
                .contains_key(&key.namespace)
                .then(|| self.over_budget()),
        }
    }

    /// An error says why there is no value under `key` now.
    pub fn insert(&mut self, key: Key, value: Result<V, Unreadable>) -> Result<(), Omission> {
        self.remove(&key);
        self.insert_new(key, value)
    }

    /// The same for a key that has no entry. It does not count as a change of the namespace.
    pub fn insert_new(&mut self, key: Key, value: Result<V, Unreadable>) -> Result<(), Omission> {
        let weight = OVERHEAD
            + key.namespace.len()
            + key.name.len()
            + value.as_ref().map_or(0, self.quota.weigh);
        let total = self.weights.get(&key.namespace).copied().unwrap_or(0) + weight;
        if total > self.quota.mib_per_namespace << 20 {
            self.partial.entry(key.namespace).or_default();
            return Err(self.over_budget());
        }
        let outcome = value.as_ref().map(drop).map_err(|cause| (*cause).into());
        self.weights.insert(key.namespace.clone(), total);
        self.entries.insert(
            key,
            Entry {
                value: value.map(Arc::new),
                weight,
            },
        );
        outcome
    }

    /// Says whether a reader may now find something else under `key`.
    pub fn remove(&mut self, key: &Key) -> bool {
        let was_partial = self
            .partial
            .get_mut(&key.namespace)
            .map(|has_changed| *has_changed = true)
            .is_some();
        let Some(entry) = self.entries.remove(key) else {
            return was_partial;
        };
        if let Some(left) = self
            .weights
            .remove(&key.namespace)
            .map(|all| all - entry.weight)
            .filter(|left| *left > 0)
        {
            self.weights.insert(key.namespace.clone(), left);
        }
        true
    }

    /// The namespaces in which more may fit than when they were last listed.
    pub fn take_worth_listing(&mut self) -> Vec<String> {
        let changed = self
            .partial
            .iter_mut()
            .filter_map(|(name, changed)| std::mem::take(changed).then_some(name));
        changed.cloned().collect()
    }

    /// After a list of one namespace.
    pub fn note_listed(&mut self, namespace: &str, is_whole: bool) {
        if is_whole {
            self.partial.remove(namespace);
        }
    }

    /// Marks the namespace to be listed again, after a list that failed.
    pub fn note_unlisted(&mut self, namespace: &str) {
        self.partial.insert(namespace.to_owned(), true);
    }

    fn over_budget(&self) -> Omission {
        Omission::OverBudget(self.quota.mib_per_namespace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HALF: usize = 500 << 10;

    fn contents() -> Contents<usize> {
        Contents::new(Quota {
            mib_per_namespace: 1,
            weigh: |size| *size,
        })
    }

    #[test]
    fn a_namespace_over_its_quota_costs_no_other_and_is_not_taken_for_empty() {
        let mut contents = contents();
        let fits =
            ["a", "b", "c"].map(|name| contents.insert(Key::new("greedy", name), Ok(HALF)).is_ok());
        assert_eq!(fits, [true, true, false]);
        assert_eq!(contents.insert(Key::new("modest", "a"), Ok(HALF)), Ok(()));
        for (namespace, name, omission) in [
            ("greedy", "a", None),
            ("greedy", "c", Some(Omission::OverBudget(1))),
            ("modest", "c", None),
        ] {
            assert_eq!(
                contents.omission(&Key::new(namespace, name)),
                omission,
                "{namespace}/{name}"
            );
        }
    }

    #[test]
    fn a_namespace_is_listed_again_only_after_a_change() {
        let mut contents = contents();
        contents
            .insert(Key::new("ns", "large"), Ok(HALF * 3))
            .unwrap_err();
        assert_eq!(contents.take_worth_listing(), [""; 0]);
        contents.remove(&Key::new("ns", "large"));
        assert_eq!(
            [contents.take_worth_listing(), contents.take_worth_listing()],
            [vec!["ns"], vec![]]
        );
        contents.note_listed("ns", true);
        assert!(
            contents.omission(&Key::new("ns", "large")).is_none() && contents.weights.is_empty()
        );
    }

    #[test]
    fn an_object_that_turns_unreadable_leaves_no_stale_value() {
        let (mut contents, key) = (contents(), Key::new("ns", "a"));
        contents.insert(key.clone(), Ok(1)).unwrap();
        contents
            .insert(key.clone(), Err(Unreadable::Malformed))
            .unwrap_err();
        assert_eq!(
            (contents.get(&key), contents.omission(&key)),
            (None, Some(Unreadable::Malformed.into()))
        );
    }
}
