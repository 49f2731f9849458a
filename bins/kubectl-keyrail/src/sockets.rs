//! Volumes of the driver `csi.spiffe.io`, which workload-api serves.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Container, Pod},
};
use keyrail_api::socket::DEFAULT_CLASS;
use keyrail_volume::ObjectName;

use crate::{cluster::Cluster, volumes::facts_with_sockets};

const FLAG: &str = "--spiffe-class";
const VARIABLE: &str = "KEYRAIL_SPIFFE_CLASS";

/// The class of a volume that names none. `None` for a user who may not read the issuer's settings.
pub async fn default_class(cluster: &Cluster) -> Option<ObjectName> {
    let issuer = cluster.get(cluster.within::<Deployment>(&cluster.system), "issuer");
    let pod = issuer.await.ok()??.spec?.template.spec?;
    ObjectName::typed(setting(pod.containers.first()?)?).ok()
}

/// `None` if it comes from another object.
fn setting(issuer: &Container) -> Option<&str> {
    let mut words = issuer
        .args
        .iter()
        .flatten()
        .flat_map(|it| it.splitn(2, '='));
    if words.any(|word| word == FLAG) {
        return words.next();
    }
    let variable = issuer.env.iter().flatten().find(|it| it.name == VARIABLE);
    variable.map_or(Some(DEFAULT_CLASS), |it| it.value.as_deref())
}

pub fn uses_class(pod: &Pod, class: &ObjectName, default: Option<&ObjectName>) -> bool {
    let sockets = facts_with_sockets(pod)
        .into_iter()
        .flat_map(|it| it.sockets);
    let mut named = sockets.flat_map(|it| it.class);
    named.any(|named| named.as_ref().or(default) == Some(class))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn the_default_class_is_found_however_it_was_set() {
        let variable = json!([{"name": VARIABLE, "value": "b"}]);
        for (args, env, class) in [
            (json!([]), json!([]), Some(DEFAULT_CLASS)),
            (json!([]), variable.clone(), Some("b")),
            (
                json!(["--log-level=info", "--spiffe-class=a"]),
                variable,
                Some("a"),
            ),
            (json!(["--spiffe-class", "a"]), json!([]), Some("a")),
            (
                json!([]),
                json!([{"name": VARIABLE, "valueFrom": {}}]),
                None,
            ),
        ] {
            let issuer = object(json!({"name": "issuer", "args": args, "env": env}));
            assert_eq!(setting(&issuer), class);
        }
    }
}
