//! Tells a node which volume is behind each of a Pod's PersistentVolumes, so that it can adopt
//! those without a record.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use keyrail_api::pod::PodFacts;
use keyrail_kube::{CallError, call};
use keyrail_messages::{issue::WhichClaims, listeners::Resolution};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::Api;

use super::authorize::{Authorizer, Claimed};
use crate::{audit, context::Context};

const AT_ONCE: usize = 4;

type Volumes = BTreeMap<ObjectName, ObjectName>;

pub async fn which_claims(
    authorizer: Arc<Authorizer>,
    question: WhichClaims,
) -> Resolution<Volumes> {
    let mut authorization = authorizer.begin(audit::Request::new(&question.pod, ""));
    let pod = async {
        let node = authorization.node(&question.token).await?;
        authorization.pod(node, Claimed::default()).await
    };
    match pod.await {
        Ok(pod) => volumes_of(&authorizer.context, &pod.facts).await.into(),
        Err(not_served) => Resolution::Waiting(not_served.into_cause()),
    }
}

async fn volumes_of(context: &Context, pod: &PodFacts) -> Result<Volumes, Notice> {
    let claims: Vec<(ObjectName, ObjectName)> = (pod.volumes.iter())
        .filter_map(|volume| {
            Some((
                volume.name.clone(),
                pod.claims.get(&volume.name)?.parse().ok()?,
            ))
        })
        .collect();
    let _permit = context
        .rate_limits
        .meter(&pod.id.namespace)
        .charge_reads(claims.len(), 0)
        .await?;
    let api = &Api::<PersistentVolumeClaim>::namespaced(
        context.client.clone(),
        pod.id.namespace.as_str(),
    );
    let bound = stream::iter(claims).map(|(volume, claim)| async move {
        let claim = call(api.get_opt(claim.as_str())).await?;
        Ok::<_, CallError>(
            claim.and_then(|claim| Some((claim.spec?.volume_name?.parse().ok()?, volume))),
        )
    });
    let bound: Result<Vec<_>, _> = bound.buffer_unordered(AT_ONCE).try_collect().await;
    let unread = |error| {
        Notice::new(
            Reason::KeyrailUnavailable,
            format_args!("the issuer cannot read the Pod's claims: {error}"),
        )
    };
    Ok(bound.map_err(unread)?.into_iter().flatten().collect())
}
