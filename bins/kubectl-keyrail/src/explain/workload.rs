//! Why a workload lacks Pods, and what would stop the Pods of one that has none.

use jiff::Timestamp;

use super::{Explanation, Path, class, node, steps};
use crate::{
    cluster::Cluster,
    events::{Events, Reported},
    output::{self, Finding, State},
    selection::Selected,
    target::Type,
    volumes::{facts_with_sockets, signed_volumes, store_volumes, uses_keyrail},
    workload::Workload,
};

const LONGEST_REFUSAL: usize = 800;

/// `None` if its Pods say all that there is to say.
pub async fn explain(
    cluster: &Cluster,
    selected: &Selected,
    is_search: bool,
) -> Option<Explanation> {
    let Selected { workload, is_bare } = selected;
    let mut events = Vec::new();
    if workload.is_short() {
        let all = Events::of(cluster, workload.namespace())
            .await
            .unwrap_or_default();
        events = all.about(&workload.kind.to_string(), &workload.metadata);
    }
    let refusal = refusal(workload, &events);
    let is_ours = uses_keyrail(&workload.template_pod())
        || refusal.is_some_and(|(message, _)| message.contains("keyrail.dev"));
    if is_search && !is_ours {
        return None;
    }
    let of = "the creation of its Pods".to_owned();
    let mut paths = match (refusal, workload.idleness()) {
        (Some((message, reported_at)), _) => vec![Path {
            reported_at,
            ..Path::new(of, None, vec![refused(workload, message)])
        }],
        _ if !is_bare => return None,
        (None, Some(cause)) => {
            let step = Finding::new(
                "pods",
                State::Ok,
                format_args!("it has no Pods, since {cause}"),
            );
            vec![Path::new(of, None, vec![step])]
        }
        (None, None) => {
            let step = Finding {
                fix: Some(command("describe", workload)),
                ..Finding::new("pods", State::Waiting, "its controller has made no Pod yet")
            };
            vec![Path::new(of, None, vec![step])]
        }
    };
    if *is_bare {
        paths.extend(template_faults(cluster, workload).await);
    }
    Some(Explanation::new(workload.kind, &workload.metadata, paths))
}

/// What the API server last answered its controller, and the time if that is from an Event.
fn refusal<'a>(
    workload: &'a Workload,
    events: &'a [Reported],
) -> Option<(&'a str, Option<Timestamp>)> {
    if matches!(workload.kind, Type::Deployment | Type::ReplicaSet) {
        return Some((workload.condition("ReplicaFailure")?, None));
    }
    let last = events
        .iter()
        .find(|event| event.reason.ends_with("Create"))?;
    (last.reason == "FailedCreate").then_some((&last.message, Some(last.time)))
}

fn refused(workload: &Workload, message: &str) -> Finding {
    // Each controller puts its own words, with a Pod's random name, before the cause.
    let cause = [
        "is forbidden: ",
        "denied the request: ",
        "failed error: ",
        "Error creating: ",
    ]
    .iter()
    .find_map(|before| Some(message.split_once(before)?.1))
    .unwrap_or(message);
    let fix = if cause.starts_with("exceeded quota") || cause.starts_with("failed quota") {
        format!("kubectl -n {} describe resourcequota", workload.namespace())
    } else if cause.starts_with("violates PodSecurity") {
        command("edit", workload)
    } else {
        command("describe", workload)
    };
    let made = if workload.kind == Type::CronJob {
        "Jobs"
    } else {
        "Pods"
    };
    let cause = output::cut(cause, LONGEST_REFUSAL);
    Finding::stuck("pods", format_args!("new {made} are refused: {cause}"), fix)
}

fn command(verb: &str, workload: &Workload) -> String {
    let (namespace, resource) = (workload.namespace(), workload.kind.resource());
    format!(
        "kubectl -n {namespace} {verb} {resource}/{}",
        output::quoted(workload.name())
    )
}

/// The faults that need no Pod and no node to be seen.
async fn template_faults(cluster: &Cluster, workload: &Workload) -> Vec<Path> {
    let (pod, mut steps) = (workload.template_pod(), Vec::new());
    if let Some(facts) = facts_with_sockets(&pod) {
        for volume in &facts.volumes {
            let step = match facts.options_to_mount(volume) {
                Err(faults) => Finding::stuck("options", faults, steps::edit(&pod)),
                Ok(mut options) => {
                    // k8sSearch would look for a Secret of a Pod whose name is not known yet.
                    options
                        .scopes
                        .retain(|scope| *scope != keyrail_volume::scope::Scope::Pod);
                    Finding::or_unknown(
                        "class",
                        class::step(cluster, &pod, &facts, &options, None).await,
                    )
                }
            };
            steps.push((volume.name.to_string(), step));
        }
        for volume in &facts.sockets {
            let step = super::socket::class(cluster, &pod, volume).await;
            steps.push((volume.name.to_string(), step));
        }
    }
    for (name, volume) in store_volumes(&pod) {
        steps.push((name.to_owned(), node::provider(cluster, &pod, volume).await));
    }
    for (name, class) in signed_volumes(&pod) {
        let step = super::signer::class_step(cluster, &pod, &class, None).await;
        steps.push((name.to_owned(), Finding::or_unknown("class", step)));
    }
    let path = |(name, step)| Path::new(format!("volume {name}"), None, vec![step]);
    steps.into_iter().map(path).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn job() -> Workload {
        Workload::new(
            Type::Job,
            &json!({"metadata": {"namespace": "shop", "name": "a"}}),
        )
        .unwrap()
    }

    #[test]
    fn a_refusal_is_given_without_the_controllers_words() {
        for (message, cause, fix) in [
            (
                r#"Error creating: pods "a-x1" is forbidden: exceeded quota: q"#,
                "exceeded quota: q",
                "describe resourcequota",
            ),
            (
                r#"create Pod a-0 in StatefulSet a failed error: pods "a-0" is forbidden: violates PodSecurity "restricted""#,
                r#"violates PodSecurity "restricted""#,
                "edit job/a",
            ),
            (
                r#"admission webhook "a.keyrail.dev" denied the request: no Secret"#,
                "no Secret",
                "describe job/a",
            ),
            ("other", "other", "describe job/a"),
        ] {
            let finding = refused(&job(), message);
            assert_eq!(finding.detail, format!("new Pods are refused: {cause}"));
            assert_eq!(finding.fix, Some(format!("kubectl -n shop {fix}")));
        }
    }

    #[test]
    fn a_later_success_ends_a_refusal() {
        for (newest_first, is_refused) in [
            (["FailedCreate", "SuccessfulCreate"], true),
            (["SuccessfulCreate", "FailedCreate"], false),
        ] {
            let events = newest_first.map(|reason| Reported {
                reason: reason.to_owned(),
                ..Reported::default()
            });
            assert_eq!(refusal(&job(), &events).is_some(), is_refused);
        }
    }
}
