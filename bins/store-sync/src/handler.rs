//! Handles a node's request to sync a Secret or a status object. The node supplies the content.
//! What may be written, and where, comes from the Pod and its class.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::pod::PodFacts;
use keyrail_caller::Callers;
use keyrail_kube::{CallError, call, save};
use keyrail_messages::secrets_store::{NotSynced, Part, SyncVolume};
use keyrail_pods::Found;
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, ResourceExt};
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::{
    Caches,
    limits::Limits,
    secret::{DesiredSecret, SYNCED_FROM},
    status,
};

/// The Pods of one Deployment start together, and race for the same Secret.
const MAX_ATTEMPTS: usize = 5;

pub struct SyncHandler {
    caches: Arc<Caches>,
    callers: Callers,
    limits: Limits,
    answers: Family<[(&'static str, &'static str); 1], Counter>,
}

impl SyncHandler {
    pub fn new(server: &Server, caches: Arc<Caches>, callers: Callers) -> Self {
        Self {
            caches,
            callers,
            limits: Limits::default(),
            answers: server.metrics.add(
                "syncs",
                "Questions from nodes, by outcome",
                Family::default(),
            ),
        }
    }

    pub async fn handle(self: Arc<Self>, request: SyncVolume) -> Result<(), NotSynced> {
        let answer = self.sync(&request).await;
        let outcome = match &answer {
            Ok(true) => "written",
            Ok(false) => "unchanged",
            Err(NotSynced::Waiting(_)) => "waiting",
            Err(NotSynced::Refused(cause)) => {
                tracing::warn!(pod = %request.pod, volume = %request.volume, %cause, "refused");
                "refused"
            }
        };
        self.answers.get_or_create(&[("outcome", outcome)]).inc();
        answer.map(drop)
    }

    /// Authorizes the request and carries it out. Returns whether anything was written.
    async fn sync(&self, request: &SyncVolume) -> Result<bool, NotSynced> {
        let node = self
            .callers
            .node_of(&request.token)
            .await
            .map_err(|cause| NotSynced::Waiting(cause.into()))?;
        let _permits = self
            .limits
            .acquire(&request.pod.namespace, &request.part)
            .await
            .map_err(NotSynced::Waiting)?;
        let pod = self.callers_pod(request, &node).await?;
        let consumer = pod
            .outside
            .as_ref()
            .ok_or_else(|| forbidden("the Pod has no such volume"))?;
        let name = consumer
            .class_of(&request.volume)
            .ok_or_else(|| forbidden("the Pod has no such volume"))?;
        if pod.is_deleting || pod.is_finished {
            return Ok(false);
        }
        let class = self
            .caches
            .classes
            .get(&pod.id.namespace, name)
            .await
            .map_err(NotSynced::Waiting)?;
        let class = Some(class)
            .filter(|it| it.version == request.class_version)
            .ok_or_else(|| {
                let cause = format_args!(
                    "waiting for csi-node and store-sync to see the same SecretProviderClass {name}"
                );
                NotSynced::Waiting(Notice::new(Reason::WaitingForClass, cause))
            })?;
        match &request.part {
            Part::Secret {
                name,
                files,
                is_fresh,
            } => {
                let secret = class
                    .secret(name)
                    .ok_or_else(|| forbidden("the class lists no such Secret"))?;
                let desired = DesiredSecret {
                    class: &class.name,
                    secret,
                    shape: &class.shape,
                    files,
                    is_fresh: *is_fresh,
                    owners: &consumer.owners,
                };
                self.write_secret(&pod.id.namespace, &desired).await
            }
            // Volumes of one class share a status object. Only the first writes it, or they would
            // keep overwriting each other.
            Part::Status { .. }
                if consumer
                    .volumes
                    .iter()
                    .find(|it| it.class.as_ref() == Some(name))
                    .is_some_and(|first| first.name != request.volume) =>
            {
                Ok(false)
            }
            Part::Status {
                target_path,
                objects,
            } => {
                let written = status::write(
                    &self.caches.client,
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

    /// The request's Pod, provided that it runs on the caller's node.
    async fn callers_pod(
        &self,
        request: &SyncVolume,
        node: &ObjectName,
    ) -> Result<Arc<PodFacts>, NotSynced> {
        let is_callers = |pod: &PodFacts| pod.node.as_ref() == Some(node);
        let found = self.caches.pods.find(&request.pod, is_callers).await;
        let pod = found
            .and_then(Found::into_pod)
            .map_err(|error| unavailable("read the Pod", &error))?;
        // One answer for "absent" and "elsewhere", so that a node learns nothing about other nodes.
        match pod.filter(|pod| is_callers(pod)) {
            None => Err(forbidden(&format!("no such Pod is on node {node}"))),
            Some(pod) if pod.is_mirror => Err(forbidden(
                "a static Pod syncs nothing, since any node can make one up",
            )),
            Some(pod) => Ok(pod),
        }
    }

    async fn write_secret(
        &self,
        namespace: &ObjectName,
        desired: &DesiredSecret<'_>,
    ) -> Result<bool, NotSynced> {
        let api = Api::<Secret>::namespaced(self.caches.client.clone(), namespace.as_str());
        let name = &desired.secret.name;
        let notice = |cause: &dyn std::fmt::Display| {
            Notice::new(
                Reason::SecretNotSynced,
                format_args!("Secret {name} is not synced: {cause}"),
            )
        };
        for _ in 0..MAX_ATTEMPTS {
            let stored = call(api.get_opt(name.as_str()))
                .await
                .map_err(|error| unavailable("read a Secret", &error))?;
            let last_class = stored
                .as_ref()
                .and_then(|it| it.annotations().get(SYNCED_FROM)?.parse().ok());
            let is_listed = match last_class {
                Some(class) => self
                    .caches
                    .classes
                    .lists(namespace, &class, name)
                    .await
                    .map_err(NotSynced::Waiting)?,
                None => false,
            };
            let wanted = desired
                .apply(stored.as_ref(), |_| is_listed)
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
                    tracing::info!(%namespace, secret = %name, class = desired.class, "synced");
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
    NotSynced::Refused(Notice::new(Reason::Forbidden, cause))
}

fn unavailable(action: &str, error: &CallError) -> NotSynced {
    NotSynced::Waiting(Notice::new(
        Reason::KeyrailUnavailable,
        format_args!("store-sync cannot {action}: {error}"),
    ))
}
