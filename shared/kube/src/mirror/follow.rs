//! The task that keeps a mirror current: list, watch, and list again when the watch cannot resume.

use std::{
    collections::HashSet,
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use keyrail_runtime::Backoff;
use kube::{Resource, api::ListParams, runtime::watcher};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Contents, Key, Quota, Shared};
use crate::{
    CallError, Omission, Unreadable, omission,
    read::{Event, Item, Reader},
};

/// The longest pause also bounds how late a kind that is installed later is noticed.
const RETRY: Backoff = Backoff {
    first: Duration::from_millis(250),
    longest: Duration::from_secs(3),
};
/// A list that fails after this long is tried again with smaller pages.
const SLOW: Duration = Duration::from_secs(20);
const SMALLEST_PAGE: u32 = 10;
/// How often a namespace that was over its quota may be listed again.
const REFILL_EVERY: Duration = Duration::from_secs(5);
/// After those lists, pause this many times as long as they took, so that a namespace cannot keep
/// us listing.
const REFILL_REST: u32 = 20;

pub(super) struct Follower<K, V, Keep> {
    shared: Arc<Shared<V>>,
    reader: Reader<K>,
    config: watcher::Config,
    quota: Quota<V>,
    keep: Keep,
    /// The namespace that is being listed again, and the names that the watch has updated since
    /// that list began.
    refilling: Mutex<Option<(String, HashSet<String>)>>,
}

impl<K: Resource + DeserializeOwned, V, Keep: Fn(K) -> Option<V>> Follower<K, V, Keep> {
    pub fn new(
        shared: Arc<Shared<V>>,
        reader: Reader<K>,
        config: watcher::Config,
        quota: Quota<V>,
        keep: Keep,
    ) -> Self {
        Self {
            shared,
            reader,
            config,
            quota,
            keep,
            refilling: Mutex::default(),
        }
    }

    pub async fn run(self) {
        let (mut failures, mut page) = (0_u32, self.config.page_size);
        loop {
            let began = Instant::now();
            let error = match self.list(page).await {
                Ok(version) => {
                    failures = 0;
                    tokio::select! {
                        error = self.watch(version) => error,
                        never = self.refill(), if self.quota.is_limit() => match never {},
                    }
                }
                Err(error) => {
                    // A page of large objects may be more than the API server can send in its
                    // time.
                    page = page.map(|size| {
                        if began.elapsed() > SLOW {
                            SMALLEST_PAGE.max(size / 2)
                        } else {
                            size
                        }
                    });
                    error
                }
            };
            failures = failures.saturating_add(1);
            if error.is_not_found() {
                self.note_missing_kind();
                sleep(RETRY.longest).await;
            } else {
                self.note(&error);
                sleep(RETRY.after(failures)).await;
            }
        }
    }

    fn params(&self, page: Option<u32>) -> ListParams {
        let watcher::Config {
            label_selector,
            field_selector,
            ..
        } = self.config.clone();
        let params = ListParams {
            label_selector,
            field_selector,
            limit: page,
            ..ListParams::default()
        };
        // Metadata is watched where objects are large, and to list it from etcd the API server
        // would decode them all. Its cache may be a moment behind, which the watch makes up
        // for.
        if K::metadata_api() {
            ListParams {
                limit: None,
                ..params
            }
            .match_any()
        } else {
            params
        }
    }

    async fn list(&self, page: Option<u32>) -> Result<String, CallError> {
        // A mirror of a missing kind is not stale just because we check for the kind again.
        if !self.shared.contents.read().kind_is_missing {
            self.shared.health.listing();
        }
        let mut listed = Contents::new(self.quota);
        let add = |Item { identity, object }| {
            let added = object
                .map(&self.keep)
                .transpose()
                .map(|value| listed.insert(identity.key(), value));
            added
                .and_then(Result::err)
                .inspect(|cause| omission::report(&identity, *cause));
        };
        let version = self.reader.list(&self.params(page), add).await?;
        self.note_version(&version);
        self.replace(listed);
        Ok(version)
    }

    /// Returns when only a new list will do.
    async fn watch(&self, mut version: String) -> CallError {
        let mut failures = 0_u32;
        loop {
            let began = Instant::now();
            match self.watch_once(&mut version).await {
                Ok(()) => {
                    failures = 0;
                    sleep_until(began + RETRY.first).await;
                }
                // Too old, of a kind that has gone, or from a version that the API server has
                // not reached.
                Err(
                    error @ CallError::Status {
                        code: 404 | 410 | 504,
                        ..
                    },
                ) => return error,
                Err(error) => {
                    self.note(&error);
                    failures = failures.saturating_add(1);
                    sleep(RETRY.after(failures)).await;
                }
            }
        }
    }

    async fn watch_once(&self, version: &mut String) -> Result<(), CallError> {
        let mut watch = self.reader.watch(&self.config, version).await?;
        while let Some(event) = watch.next().await? {
            let (identity, object) = match event {
                Event::Applied(Item { identity, object }) => (identity, Some(object)),
                Event::Deleted(identity) => (identity, None),
                Event::Bookmark(identity) => {
                    identity.version().clone_into(version);
                    continue;
                }
            };
            identity.version().clone_into(version);
            self.note_version(version);
            let (key, value) = (
                identity.key(),
                object.and_then(|object| object.map(&self.keep).transpose()),
            );
            let mut refilling = self.refilling.lock();
            if let Some((_, newer)) = refilling
                .as_mut()
                .filter(|(namespace, _)| *namespace == key.namespace)
            {
                newer.insert(key.name.clone());
            }
            if let Err(cause) = self.update(key, value) {
                omission::report(&identity, cause);
                // The list under way may lack this object, so the namespace stays partial.
                refilling.take_if(|(namespace, _)| {
                    is_over_budget(cause) && *namespace == identity.key().namespace
                });
            }
        }
        Ok(())
    }

    fn update(&self, key: Key, value: Option<Result<V, Unreadable>>) -> Result<(), Omission> {
        let mut contents = self.shared.contents.write();
        let (has_changed, outcome) = match value {
            Some(value) => (true, contents.insert(key.clone(), value)),
            None => (contents.remove(&key), Ok(())),
        };
        drop(contents);
        self.shared.health.current();
        if has_changed {
            let _ = self.shared.changes.send(Some(key));
        }
        outcome
    }

    /// Fetches what was left out of a namespace that may have room again. The watch goes on
    /// meanwhile.
    async fn refill(&self) -> Infallible {
        let mut pause = REFILL_EVERY;
        loop {
            sleep(pause).await;
            let began = Instant::now();
            let namespaces = self.shared.contents.write().take_worth_listing();
            for namespace in namespaces {
                self.refill_one(&namespace).await;
            }
            pause = REFILL_EVERY.max(began.elapsed() * REFILL_REST);
        }
    }

    async fn refill_one(&self, namespace: &str) {
        let mut params = self.params(self.config.page_size);
        let fields = params
            .field_selector
            .take()
            .map(|fields| fields + ",")
            .unwrap_or_default();
        let params = params.fields(&format!("{fields}metadata.namespace={namespace}"));
        *self.refilling.lock() = Some((namespace.to_owned(), HashSet::new()));
        let mut is_whole = true;
        let add = |Item { identity, object }| {
            let key = identity.key();
            let is_news = self
                .refilling
                .lock()
                .as_ref()
                .is_some_and(|(_, newer)| !newer.contains(&key.name));
            if let Some(value) = object.map(&self.keep).transpose().filter(|_| is_news) {
                let is_held = self.shared.contents.read().has(&key);
                is_whole &= is_held || !self.add_quietly(key, value);
            }
        };
        let listed = self.reader.list(&params, add).await;
        let was_undisturbed = self.refilling.lock().take().is_some();
        let mut contents = self.shared.contents.write();
        match listed {
            Ok(_) => contents.note_listed(namespace, is_whole && was_undisturbed),
            Err(_) => contents.note_unlisted(namespace),
        }
    }

    /// Adds an object, and says whether it was over budget. That is not reported, since it was when
    /// the object was first seen.
    fn add_quietly(&self, key: Key, value: Result<V, Unreadable>) -> bool {
        let is_over = self
            .shared
            .contents
            .write()
            .insert_new(key.clone(), value)
            .is_err_and(is_over_budget);
        if !is_over {
            let _ = self.shared.changes.send(Some(key));
        }
        is_over
    }

    fn note_version(&self, version: &str) {
        let version = version.parse().unwrap_or_default();
        self.shared.version.store(version, Ordering::SeqCst);
    }

    fn note_missing_kind(&self) {
        if !self.shared.contents.read().kind_is_missing {
            let mut nothing = Contents::new(self.quota);
            nothing.kind_is_missing = true;
            self.replace(nothing);
        }
    }

    fn replace(&self, contents: Contents<V>) {
        *self.shared.contents.write() = contents;
        self.shared.health.current();
        self.shared.loaded.pass();
        let _ = self.shared.changes.send(None);
    }

    fn note(&self, error: &CallError) {
        let url = self.reader.url();
        self.shared.health.failed(error);
        match error {
            _ if self.shared.loaded.cause().is_some() => {
                let before = self.shared.loaded.cause();
                self.shared.loaded.pend(error);
                // Readers report why a mirror is not loaded, so a new cause is a change.
                if self.shared.loaded.cause() != before {
                    let _ = self.shared.changes.send(None);
                }
            }
            CallError::Status { code: 410, .. } => {
                tracing::debug!(url, "the watch is too old, and is listed anew")
            }
            _ => tracing::warn!(url, %error, "the watch broke, and is tried again"),
        }
    }
}

fn is_over_budget(omission: Omission) -> bool {
    matches!(omission, Omission::OverBudget(_))
}
