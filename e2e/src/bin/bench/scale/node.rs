//! A simulated node. It runs csi-node's own renewal loop, client and limits. It has no
//! kubelet, and writes no files, annotations or Events.

use std::{
    fs,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_bus::Bus;
use keyrail_e2e::{Cluster, FakeNode, unique};
use keyrail_messages::{
    follow::{Trust, VolumeKind},
    issue::{Body, Content},
};
use keyrail_node::{
    issuer::{Check, Freshness, IssueRequest, IssuerClient, NotServed},
    keys::Keys,
    limits::Limits,
    renewal::{self, Failure, Held, Renewable},
    token::TokenFile,
};
use keyrail_runtime::Metrics;
use keyrail_volume::{
    Notice,
    options::{Options, Password, Renewal},
};

/// csi-node's default.
pub const CHECK_EVERY: Duration = Duration::from_secs(300);

pub struct Node {
    pub name: String,
    pub bus: Bus,
    pub token: String,
    issuer: IssuerClient,
    limits: Arc<Limits>,
}

/// What all simulated volumes have done so far.
#[derive(Default)]
pub struct Tally {
    pub mounted: AtomicUsize,
    pub checks: AtomicUsize,
    pub renewals: AtomicUsize,
    /// The renewals of volumes that were not due.
    pub early_renewals: AtomicUsize,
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
            name,
            bus,
            token,
            limits,
        });
        let following = node.clone();
        tokio::spawn(async move {
            following
                .issuer
                .follow_classes(VolumeKind::Files, CHECK_EVERY)
                .await;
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
        // Only its revision and times are needed from here on.
        content.body = Body::Files(Vec::new());
        tally.mounted.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            let volume = Volume {
                node: &self,
                pod: &pod,
                name: &name,
                options: &options,
                tally: &tally,
                content,
                has_new_trust: AtomicBool::default(),
            };
            renewal::keep_current(&self.issuer.classes, &pod.id, &name, volume).await;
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
    has_new_trust: AtomicBool,
}

impl Renewable for Volume<'_> {
    type Facts = ();

    async fn facts(&mut self) -> Option<()> {
        Some(())
    }

    fn held(&self, (): &()) -> Held {
        let Content {
            times,
            revision,
            renewal,
            ..
        } = &self.content;
        Held {
            renewal: *renewal,
            has_listeners: self.options.listener_volumes().next().is_some(),
            ..Held::new(Some(self.options.class.clone()), *times, revision.clone())
        }
    }

    async fn check(&mut self, (): &(), check: Check<'_>) -> Result<Freshness, NotServed> {
        let (Node { issuer, limits, .. }, tally) = (self.node, self.tally);
        let _permit = limits
            .renewals
            .acquire(self.pod.id.namespace.as_str())
            .await;
        let answer = issuer.check(&mut self.request(), check).await;
        let counter = match answer {
            Ok(Freshness::Postponed) => &tally.postponed,
            Ok(_) => &tally.checks,
            Err(_) => &tally.failures,
        };
        counter.fetch_add(1, Relaxed);
        answer
    }

    async fn renew(&mut self, (): &()) -> Result<(), Failure> {
        let (Node { issuer, limits, .. }, tally) = (self.node, self.tally);
        let (namespace, is_early) = (self.pod.id.namespace.as_str(), !self.held(&()).is_due());
        let _permit = limits.renewals.acquire(namespace).await;
        limits.renewal_rate.take(namespace).await;
        let issued = issuer.for_live_pod(&mut self.request()).await;
        tally.failures.fetch_add(issued.is_err().into(), Relaxed);
        self.content = match issued {
            Ok(issued) => issued.content,
            Err(NotServed::PodIsDeleting) => return Err(None),
            Err(NotServed::Waiting(cause) | NotServed::Refused(cause)) => return Err(Some(cause)),
        };
        tally.renewals.fetch_add(1, Relaxed);
        tally.early_renewals.fetch_add(is_early.into(), Relaxed);
        tally.events.fetch_add(self.content.warnings.len(), Relaxed);
        if self.content.revision.authorities.len() > 1 {
            self.note_new_trust();
        }
        Ok(())
    }

    async fn replace_trust(
        &mut self,
        (): &(),
        trust: &Trust,
        _: Option<Password>,
    ) -> Result<(), Failure> {
        self.content.revision.set_trust(trust);
        self.note_new_trust();
        Ok(())
    }

    fn report(&self, (): &(), outcome: Result<(), &Notice>) {
        // csi-node gives such a volume a restart time, once it has heard of the new CA.
        let (class, namespace) = (&self.options.class, &self.pod.id.namespace);
        let trust = self.node.issuer.classes.state(class, namespace).trust;
        if self.content.renewal == Renewal::Restart && trust.is_some_and(|it| it.cas.len() > 1) {
            self.note_new_trust();
        }
        if let Err(cause) = outcome {
            self.tally.first_event.get_or_init(|| cause.clone());
            self.tally.events.fetch_add(1, Relaxed);
        }
    }
}

impl<'a> Volume<'a> {
    fn request(&self) -> IssueRequest<'a> {
        IssueRequest {
            in_use_by: Some(self.pod),
            ..IssueRequest::new(&self.pod.id, self.name, self.options)
        }
    }

    fn note_new_trust(&self) {
        let is_news = !self.has_new_trust.swap(true, Relaxed);
        self.tally.with_new_trust.fetch_add(is_news.into(), Relaxed);
    }
}
