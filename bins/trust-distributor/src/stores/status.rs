//! Says on each store whether its ConfigMaps are current.

use jiff::Timestamp;
use keyrail_api::{
    cluster_trust_store::{ClusterTrustStore, ClusterTrustStoreStatus},
    condition::Condition,
};
use keyrail_kube::{CallError, call};
use keyrail_volume::{Notice, Reason};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::plan::{Plan, Write};

const MOST_NAMED: usize = 5;

/// `obstacles` are those of the plan's writes that have failed.
pub async fn report(
    client: &Client,
    store: &ClusterTrustStore,
    plan: &Plan,
    obstacles: &[(&Write, &Notice)],
) -> Result<(), CallError> {
    if plan
        .wanted
        .as_ref()
        .is_err_and(|cause| cause.is(Reason::Starting))
    {
        return Ok(());
    }
    let before = store.status.clone().unwrap_or_default();
    let missing = obstacles
        .iter()
        .filter(|(write, _)| write.content.is_some())
        .count();
    let current = plan.wanted.as_ref().ok().map(|wanted| wanted - missing);
    let ready = Condition::ready(
        state(plan, obstacles),
        store.metadata.generation,
        &before.conditions,
    );
    let mut status = ClusterTrustStoreStatus {
        conditions: vec![ready],
        namespaces: current.and_then(|it| it.try_into().ok()),
    };
    if status == before {
        return Ok(());
    }
    status
        .conditions
        .iter_mut()
        .for_each(|it| it.stamp(Timestamp::now()));
    let (stores, patch) = (
        Api::<ClusterTrustStore>::all(client.clone()),
        json!({"status": status}),
    );
    call(stores.patch_status(
        &store.name_any(),
        &PatchParams::default(),
        &Patch::Merge(patch),
    ))
    .await
    .map(drop)
}

fn state(plan: &Plan, obstacles: &[(&Write, &Notice)]) -> Result<Notice, Notice> {
    let wanted = plan.wanted.clone()?;
    if let Some((first, cause)) = obstacles.first() {
        let named = obstacles
            .iter()
            .take(MOST_NAMED)
            .map(|(write, _)| write.namespace.as_str());
        let mut named = Vec::from_iter(named).join(", ");
        if obstacles.len() > MOST_NAMED {
            named += &format!(" and {} more", obstacles.len() - MOST_NAMED);
        }
        return Err(Notice {
            message: format!(
                "the ConfigMap is not current in {named}. In {}, {cause}",
                first.namespace
            ),
            ..Notice::clone(cause)
        });
    }
    Ok(match (&plan.left_out, wanted) {
        (_, 0) => Notice::new(
            Reason::NoNamespaces,
            "no namespace matches the selector and a class's policy",
        ),
        (None, _) => Notice::new(Reason::Written, "every ConfigMap is current"),
        (Some(what), _) => Notice::new(
            Reason::TrustRootSkipped,
            format_args!("every ConfigMap is current. Left out of additionalTrustRoots: {what}"),
        ),
    })
}
