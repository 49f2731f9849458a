//! What a node knows of the classes that its volumes use, and which of them it has to ask about.
//!
//! All volumes of one class and namespace share one entry, so the issuer's work does not grow with
//! their number.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use keyrail_messages::{
    follow::{Followed, MOST_USES, Trust, Use},
    issue::Revision,
};
use keyrail_runtime::{Backoff, clock};
use keyrail_volume::{Notice, ObjectName, Reason};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

const RETRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(60),
};

/// The classes that one binary's volumes use.
#[derive(Default)]
pub struct Classes {
    all: Mutex<BTreeMap<ObjectName, Class>>,
    marked: Notify,
}

#[derive(Default)]
struct Class {
    trust: Option<Arc<Trust>>,
    namespaces: BTreeMap<ObjectName, Users>,
}

/// The volumes of one class in one namespace.
struct Users {
    volumes: Vec<Use>,
    state: watch::Sender<ClassState>,
    /// When to ask the issuer about them.
    ask_at: Option<Instant>,
    /// Questions in a row that did not tell all about them.
    failures: u32,
    /// Questions in a row that got no answer at all.
    unanswered: u32,
}

/// What the issuer last said of one class in one namespace.
#[derive(Clone, Default)]
pub struct ClassState {
    /// What its volumes are made from.
    pub sources: Sources,
    /// `None` if the class has no CA of its own, and until the issuer has answered.
    pub trust: Option<Arc<Trust>>,
}

/// What a class makes one namespace's volumes from, apart from trust.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Sources {
    /// The issuer has yet to answer.
    #[default]
    Unasked,
    /// Content whose revision has this hash is current.
    Known(String),
    /// Something is wrong, and a volume's check will say what.
    Faulty,
}

/// One volume's subscription to its class. Dropping it unsubscribes.
pub struct Subscription<'a> {
    classes: &'a Classes,
    volume: Use,
    state: watch::Receiver<ClassState>,
}

/// The parts of one question.
pub(crate) struct Due {
    pub uses: Vec<Use>,
    pub held: BTreeMap<ObjectName, String>,
    /// The most times in a row that a question about any of the uses got no answer.
    pub unanswered: u32,
}

impl Classes {
    /// Follows the volume's class for as long as the subscription lives.
    pub fn subscribe(&self, volume: Use) -> Subscription<'_> {
        let mut all = self.all.lock();
        let class = all.entry(volume.class.clone()).or_default();
        let users = class.namespaces.entry(volume.pod.namespace.clone());
        let users = users.or_insert_with(|| {
            // The class may have changed since this volume got its content.
            self.marked.notify_one();
            Users {
                volumes: Vec::new(),
                state: watch::Sender::new(ClassState {
                    sources: Sources::Unasked,
                    trust: class.trust.clone(),
                }),
                ask_at: Some(Instant::now()),
                failures: 0,
                unanswered: 0,
            }
        });
        users.volumes.push(volume.clone());
        Subscription {
            classes: self,
            state: users.state.subscribe(),
            volume,
        }
    }

    /// What the issuer last said of `class` in `namespace`.
    pub fn state(&self, class: &ObjectName, namespace: &ObjectName) -> ClassState {
        let all = self.all.lock();
        let users = all.get(class).and_then(|it| it.namespaces.get(namespace));
        users.map_or_else(ClassState::default, |it| it.state.borrow().clone())
    }

    /// Has the issuer asked about each class and namespace that `is_affected`.
    pub(crate) fn mark(&self, is_affected: impl Fn(&ObjectName, &ObjectName) -> bool) {
        for (name, class) in self.all.lock().iter_mut() {
            for (namespace, users) in &mut class.namespaces {
                if is_affected(name, namespace) {
                    users.ask_at = Some(Instant::now());
                    self.marked.notify_one();
                }
            }
        }
    }

    /// Waits until there is something to ask. Pass the outcome to [`Self::note`].
    pub(crate) async fn next_due(&self) -> Due {
        loop {
            match self.take_due() {
                Ok(due) => return due,
                Err(next) => tokio::select! {
                    () = self.marked.notified() => {}
                    () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
                },
            }
        }
    }

    /// Those that have waited longest, or else when the next will be due.
    fn take_due(&self) -> Result<Due, Option<Instant>> {
        let (mut all, now) = (self.all.lock(), Instant::now());
        let mut marked = Vec::new();
        for class in all.values_mut() {
            let tag = class.trust.as_ref().map(|it| &it.tag);
            let users = class.namespaces.values_mut();
            marked.extend(users.filter_map(|it| Some((it.ask_at?, tag, it))));
        }
        marked.sort_by_key(|(at, ..)| *at);
        let next = marked.first().map(|(at, ..)| *at);
        marked.retain(|(at, ..)| *at <= now);
        let mut due = Due {
            uses: Vec::new(),
            held: BTreeMap::new(),
            unanswered: 0,
        };
        for (_, tag, users) in marked.into_iter().take(MOST_USES) {
            users.ask_at = None;
            // Any will do, and the one that failed last may be of a Pod that has gone.
            let volume = &users.volumes[fastrand::usize(..users.volumes.len())];
            due.held
                .extend(tag.map(|tag| (volume.class.clone(), tag.clone())));
            due.uses.push(volume.clone());
            due.unanswered = due.unanswered.max(users.unanswered);
        }
        if due.uses.is_empty() {
            Err(next)
        } else {
            Ok(due)
        }
    }

    /// Tells the volumes what the issuer has said of `uses`, and plans to ask again where it has
    /// said nothing.
    pub(crate) fn note(&self, uses: &[Use], answer: Option<Followed>) {
        let (mut all, chance) = (self.all.lock(), fastrand::f64());
        let Followed { sources, trust, .. } = answer.unwrap_or_default();
        let mut outdated = Vec::new();
        for (name, trust) in trust {
            if all.get_mut(&name).is_some_and(|it| !it.set_trust(trust)) {
                outdated.push(name);
            }
        }
        for (position, volume) in uses.iter().enumerate() {
            let class = all.get_mut(&volume.class);
            let Some(users) = class.and_then(|it| it.namespaces.get_mut(&volume.pod.namespace))
            else {
                continue;
            };
            users.unanswered = match sources.is_empty() {
                true => users.unanswered.saturating_add(1),
                false => 0,
            };
            match sources.get(position) {
                // Sent even if it is the same: volumes with sources of their own are checked now.
                Some(Some(sources)) => {
                    let known = Sources::Known(sources.clone());
                    users.state.send_modify(|state| state.sources = known);
                    match outdated.contains(&volume.class) {
                        true => users.retry(chance),
                        false => users.failures = 0,
                    }
                }
                Some(None) => {
                    // With several volumes, the fault may be only that one's, so another is tried.
                    if users.failures > 0 || users.volumes.len() == 1 {
                        users.state.send_modify(|it| it.sources = Sources::Faulty);
                    }
                    users.retry(chance);
                }
                None if sources.is_empty() => users.retry(chance),
                // The answer was full.
                None => users.ask_at = Some(Instant::now()),
            }
        }
    }

    /// For content from a replica that lags: the trust to put in place of its own, which `revision`
    /// then describes. It fails if the certificate is from a CA that has been replaced.
    pub(crate) fn newer_trust(
        &self,
        class: &ObjectName,
        revision: &mut Revision,
    ) -> Result<Option<Arc<Trust>>, Notice> {
        let known = self.all.lock().get(class).and_then(|it| it.trust.clone());
        let newer = known.filter(|known| {
            let own = revision.signed.as_ref().map(|it| &it.trust);
            own.is_some_and(|it| it.would_undo(&known.revision))
        });
        if let Some(trust) = &newer {
            if revision
                .signer()
                .is_some_and(|id| trust.is_replaced(id, clock::now()))
            {
                let cause = format_args!(
                    "an issuer has yet to see the present CAs of SecretClass {class}: if this lasts, check its way to the API server"
                );
                return Err(Notice::new(Reason::KeyrailUnavailable, cause));
            }
            revision.set_trust(trust);
        }
        Ok(newer)
    }
}

impl Class {
    /// False if `trust` is from a replica that lags.
    fn set_trust(&mut self, trust: Option<Trust>) -> bool {
        if let (Some(new), Some(known)) = (&trust, &self.trust)
            && new.revision.is_behind(&known.revision)
        {
            return false;
        }
        self.trust = trust.map(Arc::new);
        for users in self.namespaces.values() {
            users
                .state
                .send_modify(|state| state.trust.clone_from(&self.trust));
        }
        true
    }
}

impl Users {
    fn retry(&mut self, chance: f64) {
        self.failures = self.failures.saturating_add(1);
        let pause = RETRY.widely_jittered(self.failures, chance);
        self.ask_at.get_or_insert(Instant::now() + pause);
    }
}

impl Subscription<'_> {
    /// The class that it follows.
    pub fn class(&self) -> &ObjectName {
        &self.volume.class
    }

    /// What is known now.
    pub fn state(&mut self) -> ClassState {
        self.state.borrow_and_update().clone()
    }

    /// Waits for an answer of the issuer's that [`Self::state`] has not shown yet.
    pub async fn changed(&mut self) {
        // The sender lives as long as any subscription to it.
        let _ = self.state.changed().await;
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        let mut all = self.classes.all.lock();
        let Entry::Occupied(mut class) = all.entry(self.volume.class.clone()) else {
            return;
        };
        let (namespaces, namespace) = (&mut class.get_mut().namespaces, &self.volume.pod.namespace);
        if let Some(Users { volumes, .. }) = namespaces.get_mut(namespace) {
            if let Some(own) = volumes.iter().position(|it| *it == self.volume) {
                volumes.swap_remove(own);
            }
            if volumes.is_empty() {
                namespaces.remove(namespace);
            }
        }
        if namespaces.is_empty() {
            class.remove();
        }
    }
}
