//! Answers a node's wish for a Secret or a status. The node gives content, and nothing else that it says is believed.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::{
    pod::{PodFacts, PodView},
    store::Class,
};
use keyrail_bus::{
    UNAVAILABLE,
    store::{NotSynced, Part, SyncVolume},
};
use keyrail_caller::Callers;
use keyrail_kube::{CallError, Key, call, save};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName};
use kube::Api;
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::{Knowledge, secret::Wish, status};

/// The Pods of one Deployment start together, and race for the same Secret.
const TRIES: usize = 5;

pub struct Desk {
    known: Arc<Knowledge>,
    callers: Callers,
    answers: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Desk {
    pub fn new(server: &Server, known: Arc<Knowledge>, callers: Callers) -> Self {
        Self {
            known,
            callers,
            answers: server.metrics.add(
                "syncs",
                "Questions from nodes, by outcome",
                Family::default(),
            ),
        }
    }

    pub async fn answer(self: Arc<Self>, question: SyncVolume) -> Result<(), NotSynced> {
        let answer = self.decide(&question).await;
        let outcome = match &answer {
            Ok(true) => "written",
            Ok(false) => "unchanged",
            Err(NotSynced::Waiting(_)) => "waiting",
            Err(NotSynced::Refused(cause)) => {
                tracing::warn!(pod = %question.pod, volume = %question.volume, %cause, "refused");
                "refused"
            }
        };
        self.answers.get_or_create(&[("outcome", outcome)]).inc();
        answer.map(drop)
    }

    /// Says whether anything was written.
    async fn decide(&self, question: &SyncVolume) -> Result<bool, NotSynced> {
        let (pod, node) = self.callers_pod(question).await?;
        let consumer = pod
            .outside
            .as_ref()
            .ok_or_else(|| forbidden("the Pod has no such volume"))?;
        let name = consumer
            .class_of(&question.volume)
            .ok_or_else(|| forbidden("the Pod has no such volume"))?;
        if pod.is_deleting || pod.is_finished {
            return Ok(false);
        }
        let class = self
            .known
            .class(&pod.id.namespace, name)
            .ok()
            .filter(|it| it.version == question.class_version);
        let class = class.ok_or_else(|| {
            let cause = format_args!(
                "waiting for csi-node and store-sync to see the same SecretProviderClass {name}"
            );
            NotSynced::Waiting(Notice::new("WaitingForClass", cause))
        })?;
        match &question.part {
            Part::Secret {
                name,
                files,
                is_fresh,
            } => {
                let secret = class
                    .secret(name)
                    .ok_or_else(|| forbidden("the class lists no such Secret"))?;
                let wish = Wish {
                    class: &class.name,
                    secret,
                    files,
                    is_fresh: *is_fresh,
                    owners: &consumer.owners,
                };
                self.write_secret(&pod.id.namespace, &wish).await
            }
            // Volumes of one class share a status, and would take turns rewriting it.
            Part::Status { .. }
                if consumer
                    .volumes
                    .iter()
                    .find(|it| it.class.as_ref() == Some(name))
                    .is_some_and(|first| first.name != question.volume) =>
            {
                Ok(false)
            }
            Part::Status {
                target_path,
                objects,
            } => {
                let written = status::write(
                    &self.known.client,
                    &pod.id,
                    &node,
                    &class.name,
                    target_path,
                    objects,
                )
                .await;
                written.map_err(|error| unavailable("write the Pod's status object", &error))
            }
        }
    }

    /// The Pod in question, provided that it is the caller's to speak for.
    async fn callers_pod(
        &self,
        question: &SyncVolume,
    ) -> Result<(Arc<PodFacts>, ObjectName), NotSynced> {
        let node = self.callers.node_of(&question.token).await;
        let node =
            node.map_err(|cause| NotSynced::Waiting(Notice::new("NodeNotAuthenticated", cause)))?;
        let id = &question.pod;
        let is_callers = |pod: &Arc<PodFacts>| pod.id == *id && pod.node.as_ref() == Some(&node);
        let mut pod = self
            .known
            .pods
            .get(&Key::new(&id.namespace, &id.name))
            .filter(is_callers);
        if pod.is_none() {
            let pods = Api::<PodView>::namespaced(self.known.client.clone(), id.namespace.as_str());
            let fetched = call(pods.get_opt(id.name.as_str()))
                .await
                .map_err(|error| unavailable("read the Pod", &error))?;
            pod = fetched
                .and_then(|pod| pod.facts_with_outside())
                .map(Arc::new)
                .filter(is_callers);
        }
        // One answer for "absent" and "elsewhere", so that a node learns nothing about other nodes.
        match pod {
            None => Err(forbidden(&format!("no such Pod is on node {node}"))),
            Some(pod) if pod.is_mirror => Err(forbidden(
                "a static Pod syncs nothing, since any node can make one up",
            )),
            Some(pod) => Ok((pod, node)),
        }
    }

    async fn write_secret(
        &self,
        namespace: &ObjectName,
        wish: &Wish<'_>,
    ) -> Result<bool, NotSynced> {
        let (api, name) = (
            Api::<Secret>::namespaced(self.known.client.clone(), namespace.as_str()),
            &wish.secret.name,
        );
        let notice = |cause: &dyn std::fmt::Display| {
            Notice::new(
                "SecretNotSynced",
                format_args!("Secret {name} is not synced: {cause}"),
            )
        };
        let lists_it = |other: &str| {
            let class = other
                .parse()
                .ok()
                .and_then(|other| self.known.class(namespace, &other).ok());
            class.is_some_and(|class: Arc<Class>| class.secret(name).is_some())
        };
        for _ in 0..TRIES {
            let stored = call(api.get_opt(name.as_str()))
                .await
                .map_err(|error| unavailable("read a Secret", &error))?;
            let wanted = wish
                .apply(stored.as_ref(), lists_it)
                .map_err(|cause| NotSynced::Refused(notice(&cause)))?;
            if stored
                .as_ref()
                .is_some_and(|stored| stored.metadata.deletion_timestamp.is_some())
            {
                return Err(NotSynced::Waiting(notice(
                    &"it is being deleted, and is made anew once its finalizers are gone",
                )));
            } else if stored.as_ref() == Some(&wanted) {
                return Ok(false);
            }
            match save(&api, &wanted).await {
                Ok(_) => {
                    tracing::info!(%namespace, secret = %name, class = wish.class, "synced");
                    return Ok(true);
                }
                Err(error) if error.is_conflict() || error.is_not_found() => {}
                Err(
                    error @ CallError::Status {
                        code: 400 | 413 | 422,
                        ..
                    },
                ) => {
                    return Err(NotSynced::Refused(notice(&error)));
                }
                Err(error) => return Err(NotSynced::Waiting(notice(&error))),
            }
        }
        Err(NotSynced::Waiting(notice(&"others keep changing it")))
    }
}

fn forbidden(cause: &str) -> NotSynced {
    NotSynced::Refused(Notice::new("Forbidden", cause))
}

fn unavailable(action: &str, error: &CallError) -> NotSynced {
    NotSynced::Waiting(Notice::new(
        UNAVAILABLE,
        format_args!("store-sync cannot {action}: {error}"),
    ))
}
