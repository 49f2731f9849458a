//! Tells a node what has changed in the classes that its Pods use.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use keyrail_messages::{
    follow::{Follow, Followed, MOST_USES, Trust, Use, VolumeKind},
    svids::Reply,
};
use keyrail_volume::{Notice, ObjectName};

use super::{
    authorize::{Authorizer, Claimed},
    issue, svids,
};
use crate::{audit::Request, backend::auto_tls::AutoTls, class::Class};

pub async fn answer(authorizer: &Authorizer, question: Follow) -> Reply<Followed> {
    let mut answer = Followed {
        is_cut_off: !authorizer.context.classes.is_current(),
        ..Followed::default()
    };
    let Some(first) = question.uses.first() else {
        return Reply::Granted(answer);
    };
    let mut authorization = authorizer.begin(request(first));
    let node = match authorization.node(&question.token).await {
        Ok(node) => node,
        Err(not_served) => {
            let unrecorded = authorization.record(Err(&not_served)).err();
            return Reply::Waiting(unrecorded.unwrap_or(not_served).into_cause());
        }
    };
    let (mut is_sound, mut seen) = (HashMap::new(), HashSet::new());
    for used in question.uses.iter().take(MOST_USES) {
        // A question is one request of the node's rate. So it pays for no repeat, for at most one
        // read of a Pod, and for one class's trust, which may fill a message.
        let is_new_class = !is_sound.contains_key(&used.class);
        if !seen.insert((&used.class, &used.pod.namespace))
            || (is_new_class && !answer.trust.is_empty())
        {
            break;
        }
        let is_cached = authorizer.context.pods.has(&used.pod);
        let Some((class, sources)) = authorize(authorizer, &node, used, question.kind).await else {
            answer.sources.push(None);
            break;
        };
        if is_new_class {
            let trust = trust_of(&class, question.kind).await;
            // A lasting fault has the volumes checked, so their Pods hear of it before they are due.
            let is_healthy = class.health().err().is_none_or(|it| it.is_transient());
            is_sound.insert(&used.class, is_healthy && trust.is_ok());
            answer.is_cut_off |= trust.is_ok() && class.ca().is_some_and(AutoTls::is_cut_off);
            let held = question.held.get(&used.class);
            if let Some(news) = trust
                .ok()
                .filter(|it| it.as_ref().map(|it| &it.tag) != held)
            {
                let size = news.as_ref().map_or(0, |it| it.anchors.size());
                if let Err(cause) = authorizer.limits.charge_node_for(&node, size) {
                    return Reply::Waiting(cause);
                }
                answer.trust.insert(used.class.clone(), news);
            }
        }
        answer
            .sources
            .push(is_sound[&used.class].then_some(sources));
        if !is_cached {
            break;
        }
    }
    Reply::Granted(answer)
}

fn request(used: &Use) -> Request<'_> {
    Request {
        is_renewal: true,
        ..Request::new(&used.pod, used.volume.as_str())
    }
}

/// The class and its sources, if the volume is on `node` and may use it. A refusal here gives
/// nothing away, not even its cause. The check that follows gets that, and a record.
async fn authorize(
    authorizer: &Authorizer,
    node: &ObjectName,
    used: &Use,
    kind: VolumeKind,
) -> Option<(Arc<Class>, String)> {
    let mut authorization = authorizer.begin(request(used));
    let pod = authorization
        .pod(node.clone(), Claimed::default())
        .await
        .ok()?;
    let (facts, default) = (&pod.facts, &authorizer.context.spiffe_class);
    let is_its_class = match kind {
        VolumeKind::Files => {
            issue::volume_of(facts, &used.volume, true).ok()?.1.class == used.class
        }
        VolumeKind::Socket => *svids::class_of(facts, &used.volume, default).ok()? == used.class,
    };
    let class = is_its_class
        .then(|| authorization.class(&used.class, None))?
        .ok()?;
    let sources = authorization.sources(&pod, &class)?;
    Some((class, sources))
}

async fn trust_of(class: &Class, kind: VolumeKind) -> Result<Option<Trust>, Notice> {
    match class.ca() {
        Some(ca) => ca.trust_for(kind).await.map(Some),
        None => Ok(None),
    }
}
