//! A simulated node. It runs csi-node's own renewal loop, client, limits and rounds. It has no
//! kubelet, and writes no files, annotations or Events.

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
    renewal::{self, Attempted, Held, Renewable, Schedule, Step},
    rounds::Rounds,
    token::TokenFile,
};
use keyrail_runtime::Metrics;
use keyrail_volume::{Notice, options::Options};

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
            let volume = Volume {
                node: &self,
                pod: &pod,
                name: &name,
                options: &options,
                tally: &tally,
                content,
                has_new_trust: false,
            };
            let schedule = Schedule {
                rounds: &self.rounds,
                connections: self.bus.connections(),
                namespace: &pod.id.namespace,
                first_check: self.rounds.until_next(),
                patience: Patience::default(),
            };
            schedule.keep_current(volume).await;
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
    has_new_trust: bool,
}

impl Renewable for Volume<'_> {
    type Facts = ();

    async fn facts(&mut self) -> Option<()> {
        Some(())
    }

    fn held(&self, (): &()) -> Held {
        Held {
            class: Some(self.options.class.clone()),
            times: self.content.times,
            is_whole: true,
        }
    }

    async fn attempt(
        &mut self,
        (): &(),
        patience: &mut Patience,
    ) -> Result<Attempted, Option<Notice>> {
        let outcome = self.check_and_renew(patience).await;
        self.tally
            .failures
            .fetch_add(outcome.is_err().into(), Relaxed);
        outcome
    }

    fn report(&self, (): &(), cause: &Notice) {
        self.tally.first_event.get_or_init(|| cause.clone());
        self.tally.events.fetch_add(1, Relaxed);
    }
}

impl Volume<'_> {
    async fn check_and_renew(
        &mut self,
        patience: &mut Patience,
    ) -> Result<Attempted, Option<Notice>> {
        let (Node { issuer, limits, .. }, namespace) = (self.node, self.pod.id.namespace.as_str());
        let mut request = IssueRequest {
            in_use_by: Some(self.pod),
            patience: *patience,
            ..IssueRequest::new(&self.pod.id, self.name, self.options)
        };
        let _permit = limits.renewals.acquire(namespace).await;
        if !renewal::is_due(&self.content.times, true, Timestamp::now()) {
            let answer = issuer.check(&mut request, &self.content.revision).await;
            *patience = request.patience;
            let is_made = !matches!(answer, Ok(Freshness::Postponed(_)));
            self.tally.checks.fetch_add(is_made.into(), Relaxed);
            match renewal::after_check(answer, self.content.renewal) {
                Step::Nothing => return Ok(Attempted::Done),
                Step::Postpone(time) => {
                    self.tally.postponed.fetch_add(1, Relaxed);
                    return Ok(Attempted::Postponed(time));
                }
                Step::RestartBefore(_) => {
                    self.note_new_trust();
                    return Ok(Attempted::Done);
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
        Ok(Attempted::Done)
    }

    fn note_new_trust(&mut self) {
        let is_news = !std::mem::replace(&mut self.has_new_trust, true);
        self.tally.with_new_trust.fetch_add(is_news.into(), Relaxed);
    }
}
