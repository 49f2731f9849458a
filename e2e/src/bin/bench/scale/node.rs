//! A simulated node. It checks and renews with csi-node's own client, limits, rounds and retries.
//! It has no kubelet, writes no files, annotations or Events, and does not check after a reconnect.

use std::{
    fs,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_bus::Bus;
use keyrail_e2e::{Cluster, FakeNode, unique};
use keyrail_messages::issue::Content;
use keyrail_node::{
    issuer::{Freshness, IssueRequest, IssuerClient, NotServed, Patience},
    keys::Keys,
    limits::Limits,
    renewal::{self, Step},
    rounds::Rounds,
    token::TokenFile,
};
use keyrail_runtime::Metrics;
use keyrail_volume::{Notice, options::Options};
use tokio::time::sleep;

/// csi-node's default.
pub const CHECK_EVERY: Duration = Duration::from_secs(300);

pub struct Node {
    pub name: String,
    pub bus: Bus,
    pub token: String,
    issuer: IssuerClient,
    limits: Arc<Limits>,
    rounds: Rounds,
}

/// What all simulated volumes have done so far.
#[derive(Default)]
pub struct Tally {
    pub mounted: AtomicUsize,
    pub checks: AtomicUsize,
    pub renewals: AtomicUsize,
    /// The volumes that have a second CA, or whose Pod will be restarted for it.
    pub with_new_trust: AtomicUsize,
    pub failures: AtomicUsize,
    pub postponed: AtomicUsize,
    /// The failures and warnings that csi-node would have made an Event of.
    pub events: AtomicUsize,
    pub first_event: OnceLock<Notice>,
}

impl Node {
    /// It has the bus credentials of `real`, as all nodes do.
    pub async fn connect(cluster: &Cluster, real: &FakeNode) -> Result<Arc<Self>> {
        let (name, limits) = (unique("simulated"), Arc::<Limits>::default());
        let (token, bus) = (
            FakeNode::register(cluster, &name).await.1,
            real.bus(cluster).await,
        );
        let token_file = real.root.path().join(&name);
        fs::write(&token_file, &token)?;
        let keys = Keys::start(0, &Metrics::default())?;
        let node = Arc::new(Self {
            issuer: IssuerClient::new(bus.clone(), limits.clone(), TokenFile(token_file), keys),
            rounds: Rounds::new(CHECK_EVERY, fastrand::f64()),
            name,
            bus,
            token,
            limits,
        });
        let following = node.clone();
        tokio::spawn(async move {
            let Self { issuer, rounds, .. } = &*following;
            tokio::join!(
                issuer.follow_class_changes(),
                rounds.follow(issuer.class_changes())
            )
        });
        Ok(node)
    }

    /// Mounts the volume, and then keeps it current in a task of its own.
    pub async fn mount(
        self: Arc<Self>,
        pod: Arc<PodFacts>,
        volume: &PodVolume,
        tally: Arc<Tally>,
    ) -> Result<()> {
        let (options, name) = (
            pod.options(volume)
                .map_err(|faults| anyhow::anyhow!("{faults:?}"))?,
            volume.name.clone(),
        );
        let mut request = IssueRequest::new(&pod.id, &name, &options);
        let mut content = keyrail_e2e::eventually("a simulated mount", async || {
            let issued = self.issuer.for_live_pod(&mut request).await;
            issued
                .map(|it| it.content)
                .map_err(|cause| anyhow::anyhow!("{cause:?}"))
        })
        .await;
        // In a cluster that has run for days, the volumes are of all ages.
        let now = Timestamp::now();
        content.times.renew_at = content
            .times
            .renew_at
            .map(|time| now + time.duration_since(now).mul_f64(fastrand::f64()));
        tally.mounted.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            let mut volume = Volume {
                node: &self,
                pod: &pod,
                name: &name,
                options: &options,
                tally: &tally,
                content,
                patience: Patience::default(),
                has_new_trust: false,
            };
            volume.keep_current().await;
        });
        Ok(())
    }
}

struct Volume<'a> {
    node: &'a Node,
    pod: &'a PodFacts,
    name: &'a keyrail_volume::ObjectName,
    options: &'a Options,
    tally: &'a Tally,
    content: Content,
    patience: Patience,
    has_new_trust: bool,
}

impl Volume<'_> {
    async fn keep_current(&mut self) {
        let (rounds, mut failures) = (&self.node.rounds, 0);
        let (mut changes, mut postponed) = (rounds.changes(), None);
        loop {
            let (times, now) = (&self.content.times, Timestamp::now());
            let until_round = postponed.take().unwrap_or_else(|| rounds.until_next());
            let pause = renewal::pause(until_round, times, failures, now, fastrand::f64());
            let until_due = times
                .renew_at
                .filter(|_| failures == 0)
                .map_or(Duration::MAX, |time| {
                    time.duration_since(now).try_into().unwrap_or_default()
                });
            tokio::select! {
                () = sleep(pause.min(until_due)) => {}
                () = changes.of(Some(&self.options.class), &self.pod.id.namespace) => {}
            }
            // On the heap, so that a volume at rest does not hold the room for it.
            let cause = match Box::pin(self.attempt()).await {
                Ok(None) => {
                    (failures, self.patience) = (0, Patience::default());
                    continue;
                }
                Ok(time) => {
                    postponed = time;
                    continue;
                }
                Err(cause) => cause,
            };
            let is_due = renewal::is_due(&self.content.times, true, Timestamp::now());
            failures += 1;
            self.tally.failures.fetch_add(1, Relaxed);
            if let Some(cause) = cause.filter(|it| renewal::is_worth_an_event(it, failures, is_due))
            {
                self.tally.first_event.get_or_init(|| cause);
                self.tally.events.fetch_add(1, Relaxed);
            }
        }
    }

    /// Returns the time for which its check is postponed, if it is.
    async fn attempt(&mut self) -> Result<Option<Duration>, Option<Notice>> {
        let (Node { issuer, limits, .. }, namespace) = (self.node, self.pod.id.namespace.as_str());
        let mut request = IssueRequest {
            in_use_by: Some(self.pod),
            patience: self.patience,
            ..IssueRequest::new(&self.pod.id, self.name, self.options)
        };
        let _permit = limits.renewals.acquire(namespace).await;
        if !renewal::is_due(&self.content.times, true, Timestamp::now()) {
            let answer = issuer.check(&mut request, &self.content.revision).await;
            self.patience = request.patience;
            let is_made = !matches!(answer, Ok(Freshness::Postponed(_)));
            self.tally.checks.fetch_add(is_made.into(), Relaxed);
            match renewal::after_check(answer, self.content.renewal) {
                Step::Nothing => return Ok(None),
                Step::Postpone(time) => {
                    self.tally.postponed.fetch_add(1, Relaxed);
                    return Ok(Some(time));
                }
                Step::RestartBefore(_) => {
                    self.note_new_trust();
                    return Ok(None);
                }
                Step::Retry(cause) => return Err(cause),
                Step::Renew => {}
            }
        }
        limits.renewal_rate.take(namespace).await;
        self.content = match issuer.for_live_pod(&mut request).await {
            Ok(issued) => issued.content,
            Err(NotServed::PodIsDeleting) => return Err(None),
            Err(NotServed::Waiting(cause) | NotServed::Refused(cause)) => return Err(Some(cause)),
        };
        self.tally.renewals.fetch_add(1, Relaxed);
        self.tally
            .events
            .fetch_add(self.content.warnings.len(), Relaxed);
        if self.content.revision.authorities.len() > 1 {
            self.note_new_trust();
        }
        Ok(None)
    }

    fn note_new_trust(&mut self) {
        let is_news = !std::mem::replace(&mut self.has_new_trust, true);
        self.tally.with_new_trust.fetch_add(is_news.into(), Relaxed);
    }
}
