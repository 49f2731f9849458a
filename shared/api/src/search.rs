//! Which Secret a k8sSearch volume's scopes ask for. These are pure rules.

use keyrail_volume::{Notice, ObjectName, PodId, Reason, keys, options::Options, scope::Scope};
use kube::api::ObjectMeta;

/// The label that offers a Secret to the volumes of one class.
pub const CLASS: &str = keys::CLASS;
/// The label that ties a Secret to one node.
pub const NODE: &str = "secrets.stackable.tech/node";
const POD: &str = "secrets.stackable.tech/pod";
const SERVICE: &str = "secrets.stackable.tech/service";
const LISTENER: &str = "secrets.stackable.tech/listener.";
/// One label can name only one service, so each further one gets a label of its own.
const ALSO_SERVICE: &str = "service.keyrail.dev/";

/// The value of a Secret's label `key`.
pub fn label<'a>(secret: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    secret.labels.as_ref()?.get(key).map(String::as_str)
}

fn is_for_service(secret: &ObjectMeta, service: &str) -> bool {
    label(secret, SERVICE) == Some(service)
        || label(secret, &format!("{ALSO_SERVICE}{service}")) == Some("true")
}

/// The Listener behind a scope `listener-volume`.
pub struct Listener {
    /// The Listener's name, which the Secret must have in a label.
    pub name: String,
    /// Whether it is exposed by NodePort, which ties the Secret to a node.
    pub is_node_port: bool,
}

/// The labels that a volume's Secret must have, and where to look for it.
pub struct Query {
    /// The namespace to search.
    pub namespace: ObjectName,
    /// Whether the Secret must be for the Pod's node. See [`Self::pin_to`].
    pub is_node_scoped: bool,
    /// The Pod is in another namespace than the Secrets.
    is_foreign: bool,
    labels: Vec<(String, String)>,
    /// The services in the scopes. As with secret-operator, only the last must match.
    services: Vec<String>,
}

impl Query {
    /// The query for a volume of `pod`, on any node. `listeners` are in the order of the scopes.
    pub fn new(
        namespace: &ObjectName,
        pod: &PodId,
        options: &Options,
        listeners: &[Listener],
    ) -> Self {
        let mut labels = vec![(CLASS.to_owned(), options.class.to_string())];
        labels.extend(
            options
                .scopes
                .contains(&Scope::Pod)
                .then(|| (POD.to_owned(), pod.name.to_string())),
        );
        labels.extend(
            listeners
                .iter()
                .enumerate()
                .map(|(position, it)| (format!("{LISTENER}{position}"), it.name.clone())),
        );
        let service = |scope: &Scope| {
            if let Scope::Service(name) = scope {
                Some(name.clone())
            } else {
                None
            }
        };
        Self {
            namespace: namespace.clone(),
            is_node_scoped: options.scopes.contains(&Scope::Node)
                || listeners.iter().any(|it| it.is_node_port),
            is_foreign: *namespace != pod.namespace,
            labels,
            services: options.scopes.iter().filter_map(service).collect(),
        }
    }

    /// Narrows a node-scoped query to the Secrets of `node`. Any other query stays as it is.
    pub fn pin_to(&mut self, node: &ObjectName) {
        self.labels.extend(
            self.is_node_scoped
                .then(|| (NODE.to_owned(), node.to_string())),
        );
    }

    /// Whether the volume may have `secret`. Its namespace is not checked.
    pub fn matches(&self, secret: &ObjectMeta) -> bool {
        self.has_labels(secret) && self.unasked_scopes(secret).next().is_none()
    }

    /// Whether `secret` has the labels that the volume asks for.
    pub fn has_labels(&self, secret: &ObjectMeta) -> bool {
        self.labels
            .iter()
            .all(|(key, value)| label(secret, key) == Some(value))
            && self
                .services
                .last()
                .is_none_or(|service| is_for_service(secret, service))
    }

    /// The labels that keep `secret` from this Pod: they tie it to a node, Pod, Service or listener,
    /// and the volume has no such scope. A Pod in the Secret's own namespace could mount it anyway.
    pub fn unasked_scopes<'a>(&self, secret: &'a ObjectMeta) -> impl Iterator<Item = &'a String> {
        let is_unasked = |key: &&String| match key.as_str() {
            NODE => !self.is_node_scoped,
            key if key == SERVICE || key.starts_with(ALSO_SERVICE) => self.services.is_empty(),
            key if key == POD || key.starts_with(LISTENER) => {
                !self.labels.iter().any(|(asked, _)| asked == key)
            }
            _ => false,
        };
        let labels = secret.labels.iter().filter(|_| self.is_foreign);
        labels.flat_map(|it| it.keys()).filter(is_unasked)
    }

    /// The index of the best match, with warnings for the Pod. `None` if there are no matches.
    ///
    /// The best is the one that is labelled for the most services. In a tie it is `held`, the one
    /// that the volume has, and else the first by name.
    pub fn choose(
        &self,
        matches: &[&ObjectMeta],
        held: Option<&str>,
    ) -> Option<(usize, Vec<Notice>)> {
        let unmatched = |secret: &ObjectMeta| {
            self.services
                .iter()
                .filter(|it| !is_for_service(secret, it))
                .collect::<Vec<_>>()
        };
        let (position, secret) = matches.iter().enumerate().min_by_key(|(_, secret)| {
            (
                unmatched(secret).len(),
                secret.name.as_deref() != held,
                &secret.name,
            )
        })?;
        let key = format!(
            "{}/{}",
            self.namespace,
            secret.name.as_deref().unwrap_or_default()
        );
        let not_for = |service: &&String| {
            let fix = format!("if it is, label it {ALSO_SERVICE}{service}=true");
            Notice::new(
                Reason::ScopeNotMatched,
                format_args!("Secret {key} is not labelled for service {service}: {fix}"),
            )
        };
        let mut warnings: Vec<_> = unmatched(secret).iter().map(not_for).collect();
        let equals = matches
            .iter()
            .filter(|other| unmatched(other).len() == unmatched(secret).len())
            .count();
        if equals > 1 {
            let why = match secret.name.as_deref() == held {
                true => "the one that the volume has had",
                false => "the first by name",
            };
            let message = format!(
                "{equals} Secrets have the labels {}, and {key} is {why}: label only one",
                self.selector()
            );
            warnings.push(Notice::new(Reason::SeveralSecrets, message));
        }
        Some((position, warnings))
    }

    /// What to tell the Pod's owner when no Secret matches.
    pub fn no_match(&self) -> Notice {
        let (namespace, selector) = (&self.namespace, self.selector());
        let fix = match self.is_foreign {
            true => {
                "create one. A Secret that is also labelled for a node, Pod, Service or listener goes to \
                     another namespace only if the volume has that scope: add the scope, or remove that label"
            }
            false => "create one",
        };
        Notice::new(
            Reason::WaitingForSecret,
            format_args!("no Secret in namespace {namespace} has the labels {selector}: {fix}"),
        )
    }

    /// The labels, written as for `kubectl get --selector`.
    pub fn selector(&self) -> String {
        let mut terms: Vec<_> = self
            .labels
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        terms.extend(
            self.services
                .last()
                .map(|service| format!("{SERVICE}={service}")),
        );
        terms.extend(
            (self.is_node_scoped && !self.labels.iter().any(|(key, _)| key == NODE))
                .then(|| NODE.to_owned()),
        );
        terms.join(",")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn query(pod_namespace: &str, scope: &str) -> Query {
        let pod =
            from_value(json!({"namespace": pod_namespace, "name": "web", "uid": "1"})).unwrap();
        let raw = [(keys::CLASS, "c"), (keys::SCOPE, scope)]
            .into_iter()
            .collect();
        let options = Options::parse(&raw).unwrap();
        let listener = |name: &ObjectName| Listener {
            name: name.to_string(),
            is_node_port: false,
        };
        let listeners: Vec<_> = options.listener_volumes().map(listener).collect();
        let mut query = Query::new(&"a".parse().unwrap(), &pod, &options, &listeners);
        query.pin_to(&"node1".parse().unwrap());
        query
    }

    fn secret(name: &str, (key, value): (&str, &str)) -> ObjectMeta {
        from_value(json!({"name": name, "labels": {CLASS: "c", key: value}})).unwrap()
    }

    #[test]
    fn a_secret_with_a_scope_label_leaves_its_namespace_only_for_that_scope() {
        for (label, scope) in [
            ((SERVICE, "db"), "service=db"),
            (("service.keyrail.dev/db", "true"), "service=db"),
            ((POD, "web"), "pod"),
            ((NODE, "node1"), "node"),
            (
                ("secrets.stackable.tech/listener.0", "in"),
                "listener-volume=in",
            ),
        ] {
            let secret = secret("s", label);
            let gets = |namespace, scope| query(namespace, scope).matches(&secret);
            assert!(gets("a", "") && gets("b", scope), "{scope}");
            assert!(!gets("b", "") && !gets("b", "service=other"), "{scope}");
        }
        assert!(query("b", "").matches(&secret("s", ("team", "a"))));
    }

    #[test]
    fn a_volume_keeps_its_secret_in_a_tie_and_only_then() {
        let (plain, for_db) = (("team", "a"), (SERVICE, "db"));
        let tied = [secret("1", plain), secret("2", plain)];
        let uneven = [secret("1", for_db), secret("2", plain)];
        for (secrets, held, chosen) in [
            (&tied, None, 0),
            (&tied, Some("2"), 1),
            (&tied, Some("gone"), 0),
            (&uneven, Some("2"), 0),
        ] {
            let found = query("a", "service=db").choose(&secrets.each_ref(), held);
            assert_eq!(found.unwrap().0, chosen, "{held:?}");
        }
    }
}
