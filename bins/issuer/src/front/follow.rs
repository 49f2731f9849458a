//! Tells a node what has changed in the classes that its Pods use.

use std::{collections::HashMap, sync::Arc};

use keyrail_messages::{
    follow::{Follow, Followed, MOST_USES, Trust, Use, VolumeKind},
    svids::Reply,
};
use keyrail_volume::{Notice, ObjectName};

use super::{
    authorize::{Authorizer, Claimed},
    issue, svids,
};
use crate::{audit::Request, class::Class};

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
    let mut is_sound = HashMap::new();
    for used in question.uses.iter().take(MOST_USES) {
        let is_cached = authorizer.context.pods.has(&used.pod);
        let mut sources = None;
        if let Some((class, found)) = authorize(authorizer, &node, used, question.kind).await {
            if !is_sound.contains_key(&used.class) {
                let trust = trust_of(&class, question.kind).await;
                is_sound.insert(&used.class, trust.is_ok());
                let is_news = |it: &Option<Trust>| {
                    it.as_ref().map(|it| &it.tag) != question.held.get(&used.class)
                };
                let news = trust.ok().filter(is_news);
                answer.trust.extend(news.map(|it| (used.class.clone(), it)));
            }
            sources = is_sound[&used.class].then_some(found);
        }
        answer.sources.push(sources);
        // One question costs the node one request of its rate. So it gets at most one read from
        // the API server, and one class's trust, which may fill a message.
        let is_last = |next: &Use| !answer.trust.is_empty() && !is_sound.contains_key(&next.class);
        if !is_cached || question.uses.get(answer.sources.len()).is_some_and(is_last) {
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

/// The class and its sources, if the volume is on `node` and may use it. A refusal here has no
/// cause and no record, since the check that follows gets both.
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

/// Fails for a class with a lasting fault, so that its Pods hear of that before they are due.
async fn trust_of(class: &Class, kind: VolumeKind) -> Result<Option<Trust>, Notice> {
    let trust = match class.ca() {
        Some(ca) => Some(ca.trust_for(kind).await?),
        None => None,
    };
    match class.health() {
        Err(cause) if !cause.is_transient() => Err(cause),
        _ => Ok(trust),
    }
}
