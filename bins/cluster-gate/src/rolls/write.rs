//! Writes a workload's record, and with it the annotation that rolls it.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_kube::{
    CallError, call,
    event::{Event, Kind},
};
use keyrail_runtime::clock;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams, Patch, PatchParams},
    core::{PartialObjectMeta, Selector},
};
use serde_json::json;

use super::{
    Rolls,
    record::{Plan, RECORD},
    workload::{ROLLED_AT, Workload},
};
use crate::{NAME, verdict::join_at_most};

const MOST_PODS: u32 = 500;

#[derive(Clone)]
pub struct Job {
    pub workload: Arc<Workload>,
    pub plan: Arc<Plan>,
}

impl Job {
    pub fn namespace(&self) -> &str {
        self.workload.namespace()
    }

    /// Only one write can succeed for each version.
    fn id(&self) -> (&str, &str) {
        (self.workload.uid(), &self.workload.version)
    }
}

impl PartialEq for Job {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Job {}

impl Hash for Job {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let workload = &self.workload;
        write!(
            f,
            "patch {} {}/{}",
            workload.resource.kind,
            workload.namespace(),
            workload.name()
        )
    }
}

impl Rolls {
    pub(super) async fn write(&self, Job { workload, plan }: &Job) -> Result<(), CallError> {
        let rolls = match plan.unless_newer_than {
            _ if plan.changes.is_empty() => false,
            Some(time) => self
                .template_in_use_since(workload)
                .await?
                .is_some_and(|it| it < time),
            None => true,
        };
        let annotations = json!({RECORD: json!(plan.record).to_string()});
        let mut patch =
            json!({"metadata": {"resourceVersion": workload.version, "annotations": annotations}});
        if rolls {
            patch["spec"] = json!({"template": {"metadata": {"annotations": {ROLLED_AT: format!("{:.0}", clock::now())}}}});
        }
        let api = Api::<DynamicObject>::namespaced_with(
            self.client.clone(),
            workload.namespace(),
            workload.resource,
        );
        let params = PatchParams {
            field_manager: Some(NAME.to_owned()),
            ..PatchParams::default()
        };
        let tell = |kind, reason, message| {
            self.recorder.record(
                Event::new(kind, workload.reference.clone(), reason, message)
                    .of_part(&workload.version),
            )
        };
        match call(api.patch_metadata(workload.name(), &params, &Patch::Merge(patch))).await {
            Ok(_) if rolls => {
                let changes = join_at_most(plan.changes.iter(), 5, ", ");
                let note = if workload.is_manual {
                    ". It is paused or has the strategy OnDelete, so its Pods stay for now"
                } else {
                    ""
                };
                tracing::info!(
                    namespace = workload.namespace(),
                    name = workload.name(),
                    "rolled"
                );
                self.rolls.inc();
                tell(
                    Kind::Normal,
                    "Rolled",
                    format!("rolled, since {changes}{note}"),
                );
            }
            Err(error) if !(error.is_conflict() || error.is_not_found()) => {
                if !error.is_outage() {
                    tell(
                        Kind::Warning,
                        "RollFailed",
                        format!("it does not roll on changes, since {error}"),
                    );
                }
                return Err(error);
            }
            _ => {}
        }
        Ok(())
    }

    /// When the first Pod of its newest template was made. `None` if it has no Pod.
    async fn template_in_use_since(
        &self,
        workload: &Workload,
    ) -> Result<Option<Timestamp>, CallError> {
        let Ok(selector) = Selector::try_from(workload.selector.clone()) else {
            return Ok(Some(Timestamp::MIN));
        };
        let pods =
            Api::<PartialObjectMeta<Pod>>::namespaced(self.client.clone(), workload.namespace());
        let pods = call(
            pods.list(
                &ListParams::default()
                    .labels_from(&selector)
                    .limit(MOST_PODS),
            ),
        )
        .await?;
        let revision = |pod: &PartialObjectMeta<Pod>| {
            let hash = ["pod-template-hash", "controller-revision-hash"]
                .map(|it| pod.labels().get(it).cloned());
            Some((pod.creation_timestamp()?.0, hash))
        };
        let pods = Vec::from_iter(pods.iter().filter_map(revision));
        let newest = pods.iter().max().map(|it| &it.1);
        Ok(pods
            .iter()
            .filter(|it| Some(&it.1) == newest)
            .map(|it| it.0)
            .min())
    }
}
