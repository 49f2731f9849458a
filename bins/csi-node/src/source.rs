//! Gets a volume's material over the bus.

use std::{collections::HashMap, path::PathBuf};

use futures::StreamExt;
use jiff::Timestamp;
use keyrail_bus::{
    Bus, Notifications, Pace,
    classes::ClassChanged,
    issue::{Body, Issue, Revision, Verdict},
    listeners::{AreListenersReady, ListenerVolumes, Resolution},
    subjects::Topic,
};
use keyrail_pki::{KeyType, PrivateKey};
use keyrail_volume::{Notice, ObjectName, PodId, options::Options};
use parking_lot::Mutex;
use secrecy::SecretString;
use tokio::sync::broadcast;

use crate::{content::Material, keys::Keys};

pub struct Source {
    pub bus: Bus,
    token_file: PathBuf,
    keys: Keys,
    /// The key that each class last asked for, which saves a round trip. `None` for a class that gives files.
    key_types: Mutex<HashMap<ObjectName, Option<KeyType>>>,
    class_news: broadcast::Sender<ClassChanged>,
}

/// One volume's wish, kept between attempts so that its key is made only once.
pub struct Order<'a> {
    pub pod: &'a PodId,
    pub volume: &'a ObjectName,
    pub options: &'a Options,
    pub key: Option<PrivateKey>,
    /// The Pod as we know it, if the volume is in use already.
    pub in_use_by: Option<&'a keyrail_api::pod::PodFacts>,
    pub pace: Pace,
}

impl<'a> Order<'a> {
    /// For a volume that is not in use yet.
    pub fn new(pod: &'a PodId, volume: &'a ObjectName, options: &'a Options) -> Self {
        Self {
            pod,
            volume,
            options,
            key: None,
            in_use_by: None,
            pace: Pace::default(),
        }
    }
}

pub enum NotServed {
    Waiting(Notice),
    Refused(Notice),
    PodIsDeleting,
}

pub enum Freshness {
    Current,
    /// From `by` on, peers may have certificates that the volume does not trust.
    Stale {
        by: Option<Timestamp>,
    },
}

impl Source {
    pub fn new(bus: Bus, token_file: PathBuf, keys: Keys) -> Self {
        Self {
            bus,
            token_file,
            keys,
            key_types: Mutex::default(),
            class_news: broadcast::Sender::new(64),
        }
    }

    /// Feeds `class_news` from one subscription for the whole node.
    pub async fn pass_on_class_news(&self) {
        let Ok(mut news) = self.bus.reports().await else {
            return;
        };
        while let Some(change) = news.next().await {
            let _ = self.class_news.send(change);
        }
    }

    pub fn class_news(&self) -> broadcast::Receiver<ClassChanged> {
        self.class_news.subscribe()
    }

    /// One attempt for a live Pod. No key is made while it waits for its listeners.
    pub async fn for_live_pod(&self, order: &mut Order<'_>) -> Result<Material, NotServed> {
        self.check_listeners(order)
            .await
            .map_err(NotServed::Waiting)?;
        let expected = self
            .key_types
            .lock()
            .get(&order.options.class)
            .copied()
            .flatten();
        self.ask_issuer(order, expected, false).await
    }

    pub async fn for_deleting_pod(&self, order: &mut Order<'_>) -> Result<Material, NotServed> {
        self.ask_issuer(order, Some(KeyType::P256), true).await
    }

    /// Whether the class has been seen to give something other than a certificate for our own key.
    pub fn gives_files(&self, class: &ObjectName) -> bool {
        self.key_types.lock().get(class) == Some(&None)
    }

    /// Whether it has been seen to give such a certificate.
    pub fn gives_certificates(&self, class: &ObjectName) -> bool {
        self.key_types
            .lock()
            .get(class)
            .is_some_and(Option::is_some)
    }

    pub async fn check(
        &self,
        order: &mut Order<'_>,
        held: &Revision,
    ) -> Result<Freshness, NotServed> {
        let question = Issue {
            check: Some(held.clone()),
            ..self.question(order, false)?
        };
        match self.ask(order, &question).await? {
            Verdict::Changed { by } => Ok(Freshness::Stale { by }),
            _ => Ok(Freshness::Current),
        }
    }

    /// News of the Pod's listeners, if the volume has any and the bus is up.
    pub async fn news(&self, order: &Order<'_>) -> Option<Notifications> {
        order.options.listener_volumes().next()?;
        self.bus
            .listen(Topic::ListenersChanged, &order.pod.uid)
            .await
    }

    async fn check_listeners(&self, order: &mut Order<'_>) -> Result<(), Notice> {
        let volumes: Vec<_> = order.options.listener_volumes().cloned().collect();
        if volumes.is_empty() {
            return Ok(());
        }
        let question = AreListenersReady(ListenerVolumes {
            pod: order.pod.clone(),
            volumes,
        });
        let answer = self.bus.ask(&question, order.pace.patience()).await;
        // With the addresses there, it is the issuer's answer that sets the pace.
        if !matches!(answer, Ok(Resolution::Ready(_))) {
            order.pace.note(&answer);
        }
        answer?.into_result().map(drop)
    }

    async fn ask_issuer(
        &self,
        order: &mut Order<'_>,
        mut key_type: Option<KeyType>,
        pod_is_deleting: bool,
    ) -> Result<Material, NotServed> {
        for _with_the_key_it_asked_for in [false, true] {
            if let Some(key_type) = key_type.filter(|_| order.options.output.private_parts) {
                self.provide_key(order, key_type)
                    .await
                    .map_err(NotServed::Refused)?;
            }
            let question = self.question(order, pod_is_deleting)?;
            match self.ask(order, &question).await? {
                Verdict::Issued(content) => {
                    return Ok(Material {
                        content: *content,
                        key: order.key.take(),
                    });
                }
                Verdict::NeedsKey(needed) => key_type = Some(needed),
                _ => break,
            }
        }
        let cause = format_args!(
            "waiting for the issuers to agree on the key type of SecretClass {}",
            order.options.class
        );
        Err(NotServed::Waiting(Notice::new("WaitingForClass", cause)))
    }

    fn question(&self, order: &Order<'_>, pod_is_deleting: bool) -> Result<Issue, NotServed> {
        Ok(Issue {
            token: self.token().map_err(NotServed::Waiting)?,
            pod: order.pod.clone(),
            volume: order.volume.clone(),
            public_key: order.key.as_ref().map(PrivateKey::public_key),
            pod_is_deleting,
            is_renewal: order.in_use_by.is_some(),
            pod_has_ips: order.in_use_by.is_some_and(|pod| !pod.ips.is_empty()),
            check: None,
        })
    }

    /// The verdict, unless it is one that ends the attempt.
    async fn ask(&self, order: &mut Order<'_>, question: &Issue) -> Result<Verdict, NotServed> {
        let verdict = self.bus.ask_sealed(question, order.pace.patience()).await;
        order.pace.note(&verdict);
        let verdict = verdict.map_err(|error| NotServed::Waiting(error.into()))?;
        let learnt = match &verdict {
            Verdict::NeedsKey(needed) => Some(Some(*needed)),
            Verdict::Issued(content) if matches!(content.body, Body::Files(_)) => Some(None),
            Verdict::WaitingForFiles(_) => Some(None),
            _ => None,
        };
        self.key_types
            .lock()
            .extend(learnt.map(|key_type| (order.options.class.clone(), key_type)));
        match verdict {
            Verdict::PodIsDeleting => Err(NotServed::PodIsDeleting),
            Verdict::Waiting(cause) | Verdict::WaitingForFiles(cause) => {
                Err(NotServed::Waiting(cause))
            }
            Verdict::Refused(cause) => Err(NotServed::Refused(cause)),
            other => Ok(other),
        }
    }

    async fn provide_key(&self, order: &mut Order<'_>, key_type: KeyType) -> Result<(), Notice> {
        if order
            .key
            .as_ref()
            .is_none_or(|key| key.public_key().key_type() != Some(key_type))
        {
            order.key = Some(
                self.keys
                    .take(key_type)
                    .await
                    .map_err(|error| Notice::new("KeyFailed", error))?,
            );
        }
        Ok(())
    }

    /// Read for each question, because the kubelet replaces it. It is a small file in memory.
    pub fn token(&self) -> Result<SecretString, Notice> {
        std::fs::read_to_string(&self.token_file)
            .map(|token| token.trim().into())
            .map_err(|error| {
                let file = self.token_file.display();
                Notice::new(
                    "NodeNotAuthenticated",
                    format_args!("csi-node cannot read {file} ({error}): check --token-file"),
                )
            })
    }
}
