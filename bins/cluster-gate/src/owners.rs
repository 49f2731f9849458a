//! Finds the workload that a person wrote, behind an owner that Kubernetes made from it.

use k8s_openapi::api::{apps::v1::ReplicaSet, batch::v1::Job};
use keyrail_kube::{CallError, call};
use keyrail_volume::ObjectName;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
};

use crate::subject::ObjectId;

/// The resource of an owner that may have a workload behind it: a ReplicaSet has its Deployment,
/// and a Job its CronJob.
fn intermediate(owner: &ObjectId) -> Option<ApiResource> {
    // A tenant writes the reference, and the name becomes part of a URL.
    owner.name.parse::<ObjectName>().ok()?;
    match (owner.group(), owner.kind.as_str()) {
        ("apps", "ReplicaSet") => Some(ApiResource::erase::<ReplicaSet>(&())),
        ("batch", "Job") => Some(ApiResource::erase::<Job>(&())),
        _ => None,
    }
}

/// The controller of a ReplicaSet or Job. `None` for any other `owner`, and for one that is gone.
pub async fn workload_behind(
    client: &Client,
    owner: &ObjectId,
) -> Result<Option<ObjectId>, CallError> {
    let Some(resource) = intermediate(owner) else {
        return Ok(None);
    };
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &owner.namespace, &resource);
    let found = match call(api.get_metadata(&owner.name)).await {
        Ok(found) if found.metadata.uid == owner.uid => found.metadata,
        Err(error) if error.is_outage() => return Err(error),
        // The owner still gets its Event.
        Err(error) if !error.is_not_found() => {
            tracing::warn!(%error, "could not look for the workload behind a {}", owner.kind);
            return Ok(None);
        }
        _ => return Ok(None),
    };
    let mut references = found.owner_references.into_iter().flatten();
    let controller = references.find(|it| it.controller == Some(true));
    Ok(controller.map(|it| ObjectId::of_owner(it, &owner.namespace)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_replica_sets_and_jobs_with_valid_names_are_read() {
        for (api_version, kind, name, plural) in [
            ("apps/v1", "ReplicaSet", "web-1", Some("replicasets")),
            ("batch/v1", "Job", "backup", Some("jobs")),
            ("apps/v1", "StatefulSet", "db", None),
            ("example.com/v1", "Job", "backup", None),
            ("batch/v1", "Job", "../../other/jobs/backup", None),
            ("batch/v1", "Job", "backup?watch=1", None),
            ("batch/v1", "Job", "", None),
        ] {
            let owner = ObjectId {
                api_version: api_version.into(),
                kind: kind.into(),
                namespace: "ns".into(),
                name: name.into(),
                uid: None,
            };
            let found = intermediate(&owner).map(|it| it.plural);
            assert_eq!(found.as_deref(), plural, "{owner:?}");
        }
    }
}
