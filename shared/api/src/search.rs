//! Which Secret a k8sSearch volume's scopes ask for. These are pure rules.

use keyrail_volume::{Notice, ObjectName, keys, options::Options, scope::Scope};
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
    labels: Vec<(String, String)>,
    /// The services in the scopes. As with secret-operator, only the last must match.
    services: Vec<String>,
}

impl Query {
    /// The query for a volume of `pod`, on any node. `listeners` are in the order of the scopes.
    pub fn new(
        namespace: &ObjectName,
        pod: &ObjectName,
        options: &Options,
        listeners: &[Listener],
    ) -> Self {
        let mut labels = vec![(CLASS.to_owned(), options.class.to_string())];
        labels.extend(
            options
                .scopes
                .contains(&Scope::Pod)
                .then(|| (POD.to_owned(), pod.to_string())),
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

    /// Whether `secret` has the labels. Its namespace is not checked.
    pub fn matches(&self, secret: &ObjectMeta) -> bool {
        self.labels
            .iter()
            .all(|(key, value)| label(secret, key) == Some(value))
            && self
                .services
                .last()
                .is_none_or(|service| is_for_service(secret, service))
    }

    /// The index of the best match, with warnings for the Pod. `None` if there are no matches.
    ///
    /// The best is the one that is labelled for the most services, and then the first by name.
    pub fn choose(&self, matches: &[&ObjectMeta]) -> Option<(usize, Vec<Notice>)> {
        let unmatched = |secret: &ObjectMeta| {
            self.services
                .iter()
                .filter(|it| !is_for_service(secret, it))
                .collect::<Vec<_>>()
        };
        let (position, secret) = matches
            .iter()
            .enumerate()
            .min_by_key(|(_, secret)| (unmatched(secret).len(), &secret.name))?;
        let key = format!(
            "{}/{}",
            self.namespace,
            secret.name.as_deref().unwrap_or_default()
        );
        let not_for = |service: &&String| {
            let fix = format!("if it is, label it {ALSO_SERVICE}{service}=true");
            Notice::new(
                "ScopeNotMatched",
                format_args!("Secret {key} is not labelled for service {service}: {fix}"),
            )
        };
        let mut warnings: Vec<_> = unmatched(secret).iter().map(not_for).collect();
        let equals = matches
            .iter()
            .filter(|other| unmatched(other).len() == unmatched(secret).len())
            .count();
        if equals > 1 {
            let message = format!(
                "{equals} Secrets have the labels {}, and {key} is the first by name: label only one",
                self.selector()
            );
            warnings.push(Notice::new("SeveralSecrets", message));
        }
        Some((position, warnings))
    }

    /// What to tell the Pod's owner when no Secret matches.
    pub fn no_match(&self) -> Notice {
        let (namespace, selector) = (&self.namespace, self.selector());
        Notice::new(
            "WaitingForSecret",
            format_args!(
                "no Secret in namespace {namespace} has the labels {selector}: create one"
            ),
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
