//! Registers the webhooks with the API server.
//!
//! The two webhook configurations are installed empty, and the Lease holder writes all that is in
//! them.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_api::gate::{
    Action, ENABLED, Expression, HELD_LABEL, NAMESPACE_LABEL, Operator, WhenUnavailable, probe,
};
use keyrail_kube::CallError;
use keyrail_runtime::Check;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    admission,
    configurations::Configurations,
    gate::Gate,
    policy::{GatePolicy, NAMESPACE_NAME},
    tokens::{self, NoRandomness, TokenRotation},
};

const TIMEOUT_SECONDS: u8 = 5;
/// Shorter than the deadline of the gate's own calls, so that the API server's error arrives.
const PROBE_TIMEOUT_SECONDS: u8 = 3;

pub struct Registrar<'a> {
    gate: &'a Gate,
    rotation: Mutex<Option<TokenRotation>>,
    in_force: Mutex<Result<Vec<Arc<GatePolicy>>, CallError>>,
    logged: Check,
}

impl<'a> Registrar<'a> {
    pub fn new(gate: &'a Gate) -> Self {
        Self {
            gate,
            rotation: Mutex::default(),
            in_force: Mutex::new(Ok(Vec::new())),
            logged: Check::detached("webhook registration"),
        }
    }

    fn tokens(&self) -> Result<TokenRotation, NoRandomness> {
        let mut rotation = self.rotation.lock();
        let found = self.gate.configurations.mutating.get();
        let resume = || {
            TokenRotation::resume(
                found.as_ref().and_then(|it| it.token()),
                found.and_then(|it| it.next_token.clone()),
            )
        };
        let now = rotation
            .take()
            .map_or_else(resume, TokenRotation::advance)?;
        Ok(rotation.insert(now).clone())
    }

    pub fn is_in_force(&self, policy: &GatePolicy) -> Result<bool, CallError> {
        let is_same =
            |it: &Arc<GatePolicy>| it.name == policy.name && it.generation == policy.generation;
        self.in_force
            .lock()
            .as_ref()
            .map(|policies| policies.iter().any(is_same))
            .map_err(Clone::clone)
    }

    /// Updates both webhook configurations, and says whether the API server trusts `bundle`.
    ///
    /// That depends on the `caBundle` alone. Whatever else is wrong with a webhook, it would only
    /// get worse with no certificate.
    pub async fn register(&self, bundle: &str) -> bool {
        let bundle = BASE64_STANDARD.encode(bundle);
        match self.reconcile(&bundle).await {
            Ok(true) => self.logged.pass(),
            Ok(false) => {}
            Err(error) => self.logged.pend(error),
        }
        self.gate.configurations.trust(&bundle)
    }

    /// Returns true if both were already up to date.
    async fn reconcile(&self, bundle: &str) -> Result<bool, CallError> {
        // Registering before the policies are known would take them out of force.
        let Configurations {
            mutating,
            validating,
        } = &self.gate.configurations;
        if self.gate.policies.loaded().cause().is_some() || !mutating.is_loaded() {
            return Ok(false);
        }
        let Ok(TokenRotation { current, next, .. }) = self
            .tokens()
            .inspect_err(|error| tracing::error!(%error, "no token"))
        else {
            return Ok(false);
        };
        let prefix = format!("{}{current}", tokens::PREFIX);
        let policies = self.gate.usable();
        let hooks = Hooks {
            gate: self.gate,
            bundle,
            prefix,
        }
        .all(&policies);
        let outcome = async {
            Ok(mutating.reconcile(hooks.0, &next).await?
                & validating.reconcile(hooks.1, &next).await?)
        }
        .await;
        if outcome != Ok(false) {
            *self.in_force.lock() = outcome.clone().map(|_| policies);
        }
        outcome
    }
}

/// Builds the webhooks. Every default is spelled out, so that what is read back equals what was
/// written.
struct Hooks<'a> {
    gate: &'a Gate,
    /// In base64.
    bundle: &'a str,
    /// The token prefix of every webhook's path.
    prefix: String,
}

impl Hooks<'_> {
    /// The mutating and the validating webhooks. None is ever called for a deletion or a
    /// subresource.
    fn all(&self, policies: &[Arc<GatePolicy>]) -> (Vec<Value>, Vec<Value>) {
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
            let with = |key: String| {
                [Expression {
                    key,
                    operator: Operator::Exists,
                    values: Vec::new(),
                }]
            };
            let clusters = |operations| vec![rule("acid.zalan.do", &["postgresqls"], operations)];
            let marked = with(HELD_LABEL.to_owned());
            mutating.push(self.hook("postgresqls", "/postgresql", clusters(create), &[], &[]));
            mutating.push(self.hook(
                "marked-postgresqls",
                "/postgresql",
                clusters(&["UPDATE"]),
                &[],
                &marked,
            ));
            let sets = vec![rule("apps", &["statefulsets"], create)];
            let named = with(postgres.name_label());
            validating.push(self.hook(
                "postgres-statefulsets",
                "/postgres-statefulset",
                sets,
                &[],
                &named,
            ));
        }
        for policy in policies {
            let hooks = if policy.action == Action::Hold {
                &mut mutating
            } else {
                &mut validating
            };
            hooks.push(self.of_policy(policy));
        }
        // Not the first, from whose path the token in use is read.
        mutating.push(self.probe());
        // A later webhook may add references.
        mutating
            .iter_mut()
            .for_each(|hook| hook["reinvocationPolicy"] = "IfNeeded".into());
        (mutating, validating)
    }

    fn probe(&self) -> Value {
        let labelled = json!({"key": probe::LABEL, "operator": Operator::Exists});
        let here = Expression::new(NAMESPACE_NAME, Operator::In, [&self.gate.namespace]);
        let events = vec![rule("", &["events"], &["CREATE"])];
        let mut hook = self.hook("probe", "", events, &[], &[]);
        hook["name"] = probe::WEBHOOK.into();
        // With no token, since the API server quotes this path to whoever probes.
        hook["clientConfig"]["service"]["path"] = admission::probe::PATH.into();
        hook["namespaceSelector"] = json!({"matchExpressions": [here]});
        hook["objectSelector"] = json!({"matchExpressions": [labelled]});
        hook["failurePolicy"] = "Fail".into();
        hook["timeoutSeconds"] = PROBE_TIMEOUT_SECONDS.into();
        hook
    }

    fn of_policy(&self, policy: &GatePolicy) -> Value {
        // Rules take resource plurals, and a policy has kinds. So match the whole group and filter
        // by kind in a condition, which also covers a CRD from the moment it is installed.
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
        let path = format!("{}{path}", self.prefix);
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
