//! The loop that keeps one volume current: at its times, and whenever something changes that it is
//! made from. Each volume has a task of its own, so one that fails delays no other.

mod keeper;
mod plan;
#[cfg(test)]
mod tests;

use std::{future::pending, net::IpAddr, time::Duration};

use keyrail_messages::{
    follow::{Trust, Use},
    issue::{Revision, Times},
};
use keyrail_runtime::clock;
use keyrail_volume::{
    Notice, ObjectName, PodId,
    options::{Password, Renewal},
};
use tokio::time::{Instant, sleep, sleep_until};

use self::keeper::Keeper;
use crate::{
    classes::{Classes, Subscription},
    issuer::{Check, Freshness, NotServed},
};

/// A volume is looked at this often, since a repeated mount may have changed it.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Why a step failed, if the Pod's owner may need to hear of it.
pub type Failure = Option<Notice>;

/// What the loop needs of a volume, whether its content is in files or behind a socket.
pub trait Renewable: Send {
    /// What an attempt works from, such as the volume's record and its Pod.
    type Facts: Sync;

    /// Waits until those are known. `None` once the volume has gone, which ends the loop.
    fn facts(&mut self) -> impl Future<Output = Option<Self::Facts>> + Send;

    /// What the volume has now, which may be newer than `facts`.
    fn held(&self, facts: &Self::Facts) -> Held;

    /// Asks the issuer whether the content is current.
    fn check(
        &mut self,
        facts: &Self::Facts,
        check: Check<'_>,
    ) -> impl Future<Output = Result<Freshness, NotServed>> + Send;

    /// Replaces all of the content.
    fn renew(&mut self, facts: &Self::Facts) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Puts `trust` beside the key and certificate that the volume has. `password` is what a check
    /// has brought, if it was asked for.
    fn replace_trust(
        &mut self,
        facts: &Self::Facts,
        trust: &Trust,
        password: Option<Password>,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Tells of an attempt that has succeeded, or of a failure that is worth an Event.
    fn report(&self, _: &Self::Facts, _outcome: Result<(), &Notice>) {}

    /// The pause after a failure, if the usual back-off would be too long.
    fn short_pause(&self) -> Option<Duration> {
        None
    }

    /// Waits until the addresses of the Pod or its listeners differ from those in `facts`.
    fn new_addresses(&mut self, _: &Self::Facts) -> impl Future<Output = ()> + Send {
        pending()
    }
}

/// A volume's content, as far as its renewal depends on it.
#[derive(Clone)]
pub struct Held {
    /// The class that it came from, if it has any content.
    pub class: Option<ObjectName>,
    /// When it is due, and when it expires.
    pub times: Times,
    /// False without content, and after a write that was cut off.
    pub is_whole: bool,
    /// Whether the Pod sees new content.
    pub renewal: Renewal,
    /// What it was made from.
    pub revision: Revision,
    /// The Pod's addresses, if the certificate is to name them.
    pub pod_ips: Vec<IpAddr>,
    /// It names the addresses of listeners.
    pub has_listeners: bool,
    /// Its stores have their password from a Secret.
    pub has_password_secret: bool,
}

impl Held {
    /// Content of a class alone, which is renewed in place.
    pub fn new(class: Option<ObjectName>, times: Times, revision: Revision) -> Self {
        Self {
            is_whole: class.is_some(),
            class,
            times,
            renewal: Renewal::InPlace,
            revision,
            pod_ips: Vec::new(),
            has_listeners: false,
            has_password_secret: false,
        }
    }

    /// Whether the content must be replaced without a check.
    pub fn is_due(&self) -> bool {
        plan::is_due(&self.times, self.is_whole, clock::now())
    }
}

/// Keeps the volume `name` of `pod` current, until it has gone.
pub async fn keep_current(
    classes: &Classes,
    pod: &PodId,
    name: &ObjectName,
    mut volume: impl Renewable,
) {
    let (mut keeper, mut subscription) = (Keeper::new(), None::<Subscription<'_>>);
    let (mut next_attempt, mut has_just_tried) = (Some(Instant::now()), false);
    while let Some(facts) = volume.facts().await {
        let held = volume.held(&facts);
        if subscription.as_ref().map(Subscription::class) != held.class.as_ref() {
            subscription = held.class.clone().map(|class| {
                let (pod, volume) = (pod.clone(), name.clone());
                classes.subscribe(Use { class, pod, volume })
            });
            next_attempt = Some(Instant::now());
        }
        let held = keeper.under_trust(held);
        if keeper.pod_ips != held.pod_ips {
            keeper.pod_ips.clone_from(&held.pod_ips);
            (keeper.is_urgent, next_attempt) = (true, Some(Instant::now()));
        }
        let is_time = next_attempt.is_some_and(|time| time <= Instant::now());
        let is_due = keeper.failures == 0 && held.is_due();
        has_just_tried = is_time || (is_due && !has_just_tried);
        if has_just_tried {
            keeper.class = subscription
                .as_mut()
                .map(Subscription::state)
                .unwrap_or_default();
            // On the heap, so that a volume at rest does not hold the room for it.
            let outcome = Box::pin(keeper.attempt(&mut volume, &facts)).await;
            next_attempt = keeper.conclude(&volume, &facts, outcome);
            // The content may now be of another class.
            continue;
        }
        let renew_at = held.times.renew_at.filter(|_| keeper.failures == 0);
        drop(held);
        let due = async {
            match renew_at {
                // This bounds the renewals of a node whose clock is ahead of the issuer's.
                _ if is_due => sleep(plan::RETRY.first).await,
                Some(time) => clock::sleep_until(time).await,
                None => pending().await,
            }
        };
        let answered = async {
            match &mut subscription {
                Some(subscription) => subscription.changed().await,
                None => pending().await,
            }
        };
        let latest = Instant::now() + LONGEST_SLEEP;
        tokio::select! {
            () = sleep_until(next_attempt.map_or(latest, |time| time.min(latest))) => continue,
            () = due => continue,
            () = volume.new_addresses(&facts) => keeper.is_urgent = true,
            () = answered => {}
        }
        next_attempt = Some(Instant::now());
    }
}
