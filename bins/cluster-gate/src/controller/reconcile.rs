//! One reconcile pass over held Pods, `postgresql`s and CreationGates. It reads only caches, and
//! returns the writes as jobs.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use keyrail_api::{
    condition::Condition,
    gate::{Action, Blocked, CreationGateStatus, Kind, Need},
};
use keyrail_kube::Key;
use keyrail_volume::{Notice, Reason};

use crate::{
    classes::ClassCache,
    gate::{Gate, PolicyEntry},
    jobs::{Job, QueuedJob, WarningEvent},
    kinds::ServedKinds,
    metrics::MissingCounts,
    pods::{HeldCondition, HeldPod},
    policy::GatePolicy,
    postgres::{Cluster, NeedsStatus, Postgres, Step},
    reachability::Reachability,
    registration::Registrar,
    status,
    subject::ObjectId,
    verdict::{Dependency, Verdict, judge},
};

pub struct Reconciler<'a> {
    gate: &'a Gate,
    registrar: &'a Registrar<'a>,
    classes: &'a ClassCache,
    kinds: &'a ServedKinds,
    reachability: &'a Reachability,
    wanted_classes: RefCell<HashSet<Dependency>>,
    /// Jobs that unblock something, or report for many Pods at once. They run before `reports`,
    /// which are about single objects.
    urgent: Vec<Job>,
    reports: Vec<Job>,
    missing: MissingCounts,
    blocking: HashMap<String, Blocking>,
}

/// The objects that one policy blocks.
#[derive(Default)]
struct Blocking {
    listed: Vec<Blocked>,
    count: usize,
    is_pending: bool,
}

impl<'a> Reconciler<'a> {
    pub fn new(
        gate: &'a Gate,
        registrar: &'a Registrar<'a>,
        classes: &'a ClassCache,
        kinds: &'a ServedKinds,
        reachability: &'a Reachability,
    ) -> Self {
        let (wanted_classes, urgent, reports, missing, blocking) = Default::default();
        Self {
            gate,
            registrar,
            classes,
            kinds,
            reachability,
            wanted_classes,
            urgent,
            reports,
            missing,
            blocking,
        }
    }

    pub fn run(mut self, mut held: Vec<Arc<HeldPod>>) -> Vec<QueuedJob> {
        let gate = self.gate;
        held.sort_by(|one, other| one.subject.id.cmp(&other.subject.id));
        held.iter().for_each(|pod| self.reconcile_pod(pod));
        gate.postgres
            .iter()
            .for_each(|postgres| self.reconcile_postgres(postgres));
        gate.policies
            .values()
            .iter()
            .for_each(|entry| self.reconcile_policy(entry));
        self.classes.retain(&self.wanted_classes.borrow());
        let namespaces = held.iter().map(|pod| pod.subject.id.namespace.as_str());
        gate.metrics.set_gauges(namespaces, self.missing);
        let mut seen = HashSet::new();
        let jobs = self
            .urgent
            .into_iter()
            .chain(self.reports)
            .map(QueuedJob::from);
        jobs.filter(|queued| !gate.writer.was_reported(queued) && seen.insert(queued.clone()))
            .collect()
    }

    fn judge<'n>(
        &self,
        namespace: &str,
        needs: impl IntoIterator<Item = &'n Need>,
        providers: &[String],
    ) -> Verdict {
        judge(namespace, needs, providers, |dependency| {
            match dependency.kind {
                Kind::SecretClass => {
                    self.wanted_classes.borrow_mut().insert(dependency.clone());
                    self.classes.get(dependency)
                }
                _ => self.gate.inventory.cached(dependency),
            }
        })
    }

    fn reconcile_pod(
        &mut self,
        HeldPod {
            subject,
            references,
            resource_version,
            condition_message,
        }: &HeldPod,
    ) {
        let pod = &subject.id;
        let namespace = &subject.id.namespace;
        // Without its namespace's labels, we cannot tell which policies cover the Pod.
        if self.gate.namespaces.get(&Key::global(namespace)).is_none() {
            return;
        }
        let mut required = Vec::new();
        for policy in self
            .gate
            .covering(subject, None)
            .iter()
            .filter(|policy| policy.action == Action::Hold)
        {
            let needs = policy.needs(&subject.object);
            let verdict = self.judge(namespace, &needs, &references.providers);
            if !verdict.is_met() {
                let blocking = self.blocking.entry(policy.name.clone()).or_default();
                blocking.listed.extend(
                    (blocking.count < status::MAX_LISTED)
                        .then(|| status::blocked(policy, pod, &verdict)),
                );
                blocking.count += 1;
                blocking.is_pending |= verdict.is_pending();
            }
            required.extend(needs);
        }
        let verdict = self.judge(
            namespace,
            references.needs.iter().chain(&required),
            &references.providers,
        );
        if verdict.is_met() {
            return self.urgent.push(Job::Release(pod.clone()));
        }
        self.gate.metrics.count_missing(
            &mut self.missing,
            subject.owner.as_ref().unwrap_or(pod),
            &verdict,
        );
        if verdict.is_pending() {
            return;
        }
        let reason = verdict.reason();
        let message = verdict.to_string();
        // It names no Pod, so that all the replicas make one Event.
        let to_owner = |owner| {
            Job::WarnOwner(WarningEvent::new(
                owner,
                reason,
                format!("Its Pods are held: {message}"),
            ))
        };
        self.urgent.extend(subject.owner.clone().map(to_owner));
        self.reports.push(Job::Warn(WarningEvent::new(
            pod.clone(),
            reason,
            format!("The Pod is held: {message}"),
        )));
        if condition_message.as_ref() != Some(&message) {
            let pod = pod.clone();
            let resource_version = resource_version.clone();
            let is_first = condition_message.is_none();
            self.reports.push(Job::SetCondition(HeldCondition {
                pod,
                resource_version,
                reason,
                message,
                is_first,
            }));
        }
    }

    fn reconcile_postgres(&mut self, postgres: &Postgres) {
        for cluster in postgres.clusters.values() {
            if postgres.manages(&cluster)
                && !self.gate.exempt().contains(&cluster.id.namespace.as_str())
            {
                self.reconcile_cluster(postgres, &cluster);
            } else if cluster.state.is_held && postgres.knows_its_scope() {
                self.urgent.push(Job::Advance(
                    cluster.id.clone(),
                    cluster.update(Step::Prompt(None)),
                ));
            }
        }
        // What the operator itself needs is reported on its configuration, which only its
        // administrators see.
        let Ok(Some(configuration)) = postgres.configuration() else {
            return;
        };
        let of_operator = configuration.settings.of_operator.iter();
        let verdict = Verdict(
            of_operator
                .flat_map(|(namespace, need)| self.judge(namespace, [need], &[]).0)
                .collect(),
        );
        if verdict.is_certain() {
            let message = format!(
                "Clusters will lack roles until this is supplied and the operator restarts: {verdict}"
            );
            self.urgent.push(Job::Warn(WarningEvent::new(
                configuration.id.clone(),
                verdict.reason(),
                message,
            )));
        }
    }

    fn reconcile_cluster(&mut self, postgres: &Postgres, cluster: &Cluster) {
        let id = &cluster.id;
        let (needs, unknown) = postgres.needs(cluster);
        let warn = |id: &ObjectId, reason, message| {
            Job::Warn(WarningEvent {
                occasion: cluster.occasion,
                ..WarningEvent::new(id.clone(), reason, message)
            })
        };
        self.reports.extend(
            postgres
                .missing_config_warning()
                .map(|message| warn(id, "OperatorConfigurationMissing", message)),
        );
        let mut verdict = self.judge(&id.namespace, &needs, &cluster.references.providers);
        verdict.0.extend(unknown);
        let backups = self.judge(&id.namespace, &postgres.needs_of_backups(cluster), &[]);
        let needs = match (verdict.is_met(), backups.is_met()) {
            (true, true) => NeedsStatus::Met,
            (true, false) if backups.is_certain() => NeedsStatus::MetButBackups,
            _ if verdict.is_certain() => NeedsStatus::Missing,
            _ => NeedsStatus::Unknown,
        };
        let state = cluster.state;
        self.urgent.extend(
            state
                .next(needs)
                .map(|step| Job::Advance(id.clone(), postgres.update(cluster, step))),
        );

        let consequence = if state.has_run {
            "cannot be created again"
        } else {
            "cannot be created"
        };
        for (part, consequence, verdict) in [
            ("StatefulSet", consequence, verdict),
            ("backup job", "cannot be written", backups),
        ] {
            self.gate
                .metrics
                .count_missing(&mut self.missing, id, &verdict);
            // A broken watch is no reason to alarm every healthy cluster.
            let is_undisturbed = !verdict.is_certain() && state.has_run && state.mark.is_none();
            if !(verdict.is_met() || verdict.is_pending() || is_undisturbed) {
                let message = format!(
                    "The {part} of postgresql {} {consequence}: {verdict}",
                    id.name
                );
                let targets = [id].into_iter().chain(&cluster.owner);
                self.urgent
                    .extend(targets.map(|it| warn(it, verdict.reason(), message.clone())));
            }
        }
    }

    fn reconcile_policy(&mut self, entry: &PolicyEntry) {
        let blocking = match &entry.policy {
            Ok(policy) if policy.action != Action::Hold => {
                self.attempts(policy, &entry.status.blocked)
            }
            _ => self.blocking.remove(&entry.name).unwrap_or_default(),
        };
        let before = &entry.status.conditions;
        let ready = self
            .readiness(entry)
            .map(|state| vec![Condition::ready(state, Some(entry.generation), before)]);
        let status = CreationGateStatus {
            conditions: ready.unwrap_or_else(|| before.clone()),
            blocked: blocking.listed,
            blocked_count: status::count(blocking.count),
        };
        if status != entry.status && !blocking.is_pending {
            let (policy, resource_version) = (entry.name.clone(), entry.resource_version.clone());
            self.urgent.push(Job::Status {
                policy,
                resource_version,
                status,
            });
        }
    }

    /// The listed attempts that would still fail.
    fn attempts(&mut self, policy: &GatePolicy, listed: &[Blocked]) -> Blocking {
        let now = Timestamp::now();
        let mut left = Vec::new();
        for entry in listed
            .iter()
            .filter(|entry| status::is_current(entry, policy, now))
        {
            let verdict = self.judge(&entry.namespace, &entry.missing, &[]);
            let kind = entry.kind.clone();
            let namespace = entry.namespace.clone();
            let name = entry.name.clone();
            let who = ObjectId {
                api_version: String::new(),
                kind,
                namespace,
                name,
                uid: None,
            };
            self.gate
                .metrics
                .count_missing(&mut self.missing, &who, &verdict);
            left.extend(status::revised(entry, &verdict));
        }
        Blocking {
            count: left.len(),
            listed: left,
            is_pending: false,
        }
    }

    /// The gate's Ready condition, or `None` while that is not known yet.
    fn readiness(&self, entry: &PolicyEntry) -> Option<Result<Notice, Notice>> {
        let policy = match &entry.policy {
            Ok(policy) => policy,
            Err(faults) => {
                return Some(Err(Notice::new(
                    Reason::Invalid,
                    format_args!("it is not in force: {faults}"),
                )));
            }
        };
        match self.registrar.is_in_force(policy) {
            Ok(is_in_force) => is_in_force.then_some(())?,
            Err(error) => return Some(Err(Notice::new(Reason::NotRegistered, error))),
        }
        if let Err(obstacle) = self.reachability.verdict(policy)? {
            let advice = obstacle.advice(self.gate.webhook_port);
            return Some(Err(Notice::new(
                Reason::Unreachable,
                format_args!("the API server cannot reach cluster-gate: {advice}"),
            )));
        }
        for kind in &policy.kinds {
            if !self.kinds.is_served(kind)? {
                let fix = "compare its group and kind with `kubectl api-resources --namespaced`, or install its CRD";
                return Some(Err(Notice::new(
                    Reason::UnknownKind,
                    format_args!("there is no namespaced kind {kind}: {fix}"),
                )));
            }
        }
        Some(Ok(Notice::new(
            Reason::InForce,
            "the API server sends the covered creations to the gate",
        )))
    }
}
