//! Tells the API server which creations to send here.
//!
//! The two webhook configurations are installed empty, and the Lease holder writes all that is in them.

use std::{fmt, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use keyrail_api::gate::{Action, ENABLED, Expression, NAMESPACE_LABEL, Operator, WhenUnavailable};
use keyrail_kube::{CallError, Key, Mirror, call};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    gate::Gate,
    policy::{NAMESPACE_NAME, Policy},
};

const CONFIGURATION: &str = "keyrail-gate";
const TIMEOUT_SECONDS: u8 = 5;

pub struct Registrar<'a> {
    gate: &'a Gate,
    mutating: Configuration<MutatingWebhookConfiguration>,
    validating: Configuration<ValidatingWebhookConfiguration>,
    in_force: Mutex<Result<Vec<Arc<Policy>>, CallError>>,
}

impl<'a> Registrar<'a> {
    pub fn start(gate: &'a Gate) -> Self {
        let (mutating, validating) = (
            Configuration::watch(&gate.client),
            Configuration::watch(&gate.client),
        );
        Self {
            gate,
            mutating,
            validating,
            in_force: Mutex::new(Ok(Vec::new())),
        }
    }

    pub fn is_in_force(&self, policy: &Policy) -> Result<bool, CallError> {
        let is_same =
            |it: &Arc<Policy>| it.name == policy.name && it.generation == policy.generation;
        self.in_force
            .lock()
            .as_ref()
            .map(|policies| policies.iter().any(is_same))
            .map_err(Clone::clone)
    }

    /// Writes what differs, and says whether nothing did.
    pub async fn register(&self, bundle: &str) -> Result<bool, CallError> {
        // Registering before the policies are known would take them out of force.
        if self.gate.policies.loaded().cause().is_some() {
            return Ok(false);
        }
        let policies = self.gate.usable();
        let (mutating, validating) = Hooks {
            gate: self.gate,
            bundle: BASE64_STANDARD.encode(bundle),
        }
        .all(&policies);
        let outcome = async {
            Ok(self.mutating.hold(mutating).await? & self.validating.hold(validating).await?)
        }
        .await;
        if outcome != Ok(false) {
            *self.in_force.lock() = outcome.clone().map(|_| policies);
        }
        outcome
    }
}

struct Configuration<K> {
    api: Api<K>,
    /// The resource version, and the webhooks.
    mirror: Mirror<(Option<String>, Value)>,
}

impl<K> Configuration<K>
where
    K: Resource<DynamicType = ()>
        + Clone
        + Serialize
        + DeserializeOwned
        + fmt::Debug
        + Send
        + 'static,
{
    fn watch(client: &Client) -> Self {
        let api = Api::all(client.clone());
        let by_name = watcher::Config::default().fields(&format!("metadata.name={CONFIGURATION}"));
        let keep = |it: K| Some((it.resource_version(), json!(it)["webhooks"].take()));
        Self {
            mirror: Mirror::start(K::kind(&()), api.clone(), by_name, keep),
            api,
        }
    }

    async fn hold(&self, webhooks: Value) -> Result<bool, CallError> {
        let version = match self.mirror.get(&Key::global(CONFIGURATION)) {
            Some(current) if current.1 == webhooks => return Ok(true),
            Some(current) => current.0.clone(),
            None if self.mirror.loaded().cause().is_some() => return Ok(false),
            None => {
                let message = format!(
                    "{} {CONFIGURATION} does not exist: apply Keyrail's kustomization",
                    K::kind(&())
                );
                return Err(CallError::Status { code: 404, message });
            }
        };
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": version}, "webhooks": webhooks}));
        match call(
            self.api
                .patch_metadata(CONFIGURATION, &PatchParams::default(), &patch),
        )
        .await
        {
            Ok(_) => tracing::info!("wrote the {}", K::kind(&())),
            Err(error) if error.is_conflict() => {}
            Err(error) => return Err(error),
        }
        Ok(false)
    }
}

/// Spells out every default, so that what is read back equals what was written.
struct Hooks<'a> {
    gate: &'a Gate,
    bundle: String,
}

impl Hooks<'_> {
    /// The mutating and the validating webhooks. None is ever called for a deletion or a subresource.
    fn all(&self, policies: &[Arc<Policy>]) -> (Value, Value) {
        let (create, change) = (&["CREATE"][..], &["CREATE", "UPDATE"][..]);
        let labelled = [Expression::new(NAMESPACE_LABEL, Operator::In, [ENABLED])];
        let mut pods = self.hook(
            "pods",
            "/hold",
            vec![rule("", &["pods"], create)],
            &labelled,
            &[],
        );
        if self.gate.flags.deny_when_unavailable {
            pods["failurePolicy"] = "Fail".into();
        }
        let workloads = vec![
            rule(
                "apps",
                &["daemonsets", "deployments", "statefulsets"],
                change,
            ),
            rule("batch", &["cronjobs", "jobs"], change),
        ];
        let mut gates = rule("keyrail.dev", &["creationgates"], change);
        gates["scope"] = "Cluster".into();
        let mut mutating = vec![pods];
        let mut validating = vec![
            self.hook("workloads", "/workload", workloads, &labelled, &[]),
            self.hook("creationgates", "/creationgate", vec![gates], &[], &[]),
        ];
        if let Some(postgres) = &self.gate.postgres {
            let clusters = vec![rule("acid.zalan.do", &["postgresqls"], create)];
            validating.push(self.hook("postgresqls", "/postgresql", clusters, &[], &[]));
            let sets = vec![rule("apps", &["statefulsets"], create)];
            let named = [Expression {
                key: postgres.name_label(),
                operator: Operator::Exists,
                values: Vec::new(),
            }];
            validating.push(self.hook(
                "postgres-statefulsets",
                "/postgres-statefulset",
                sets,
                &[],
                &named,
            ));
        }
        for policy in policies {
            if policy.action == Action::Hold {
                &mut mutating
            } else {
                &mut validating
            }
            .push(self.of_policy(policy));
        }
        // A later webhook may add references.
        mutating
            .iter_mut()
            .for_each(|hook| hook["reinvocationPolicy"] = "IfNeeded".into());
        (mutating.into(), validating.into())
    }

    fn of_policy(&self, policy: &Policy) -> Value {
        // Rules know only plurals. A whole group and a condition also cover a CRD from the moment it is installed.
        let rules = policy
            .kinds
            .iter()
            .map(|it| rule(&it.group, &["*"], &["CREATE"]))
            .collect();
        let kinds: Vec<_> = policy
            .kinds
            .iter()
            .map(|it| format!("{}/{}", it.group, it.kind))
            .collect();
        let path = format!(
            "/{}/{}",
            if policy.action == Action::Hold {
                "hold"
            } else {
                "check"
            },
            policy.name
        );
        let mut hook = self.hook(
            &format!("{}.policy", policy.name),
            &path,
            rules,
            &policy.namespaces,
            &policy.objects,
        );
        let ours = format!("system:serviceaccount:{}:", self.gate.namespace);
        hook["matchConditions"] = json!([
            {"name": "kind", "expression": format!("(request.kind.group + '/' + request.kind.kind.lowerAscii()) in {kinds:?}")},
            {"name": "not-keyrail", "expression": format!("!request.userInfo.username.startsWith({ours:?})")},
        ]);
        if policy.when_unavailable == WhenUnavailable::Deny {
            hook["failurePolicy"] = "Fail".into();
        }
        hook
    }

    fn hook(
        &self,
        name: &str,
        path: &str,
        rules: Vec<Value>,
        namespaces: &[Expression],
        objects: &[Expression],
    ) -> Value {
        let namespaces = [
            &[Expression::new(
                NAMESPACE_NAME,
                Operator::NotIn,
                self.gate.exempt(),
            )],
            namespaces,
        ]
        .concat();
        let service = json!({"namespace": self.gate.namespace, "name": crate::NAME, "path": path, "port": 443});
        json!({
            "name": format!("{name}.gate.keyrail.dev"),
            "admissionReviewVersions": ["v1"],
            "clientConfig": {"service": service, "caBundle": self.bundle},
            "rules": rules,
            "namespaceSelector": {"matchExpressions": namespaces},
            "objectSelector": if objects.is_empty() { json!({}) } else { json!({"matchExpressions": objects}) },
            "failurePolicy": "Ignore",
            "matchPolicy": "Equivalent",
            "sideEffects": "NoneOnDryRun",
            "timeoutSeconds": TIMEOUT_SECONDS,
        })
    }
}

fn rule(group: &str, resources: &[&str], operations: &[&str]) -> Value {
    json!({"apiGroups": [group], "apiVersions": ["*"], "resources": resources, "operations": operations, "scope": "Namespaced"})
}
