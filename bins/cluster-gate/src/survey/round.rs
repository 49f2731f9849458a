//! One look at all that waits. It reads only caches.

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
use keyrail_volume::Notice;

use crate::{
    classes::Answers,
    gate::{Entry, Gate},
    jobs::{Job, Tell, Ticket},
    kinds::Kinds,
    metrics::Missing,
    pods::{Explanation, Held},
    policy::Policy,
    postgres::{Cluster, Postgres},
    registration::Registrar,
    status,
    subject::About,
    verdict::{Thing, Verdict, judge},
};

pub struct Round<'a> {
    gate: &'a Gate,
    registrar: &'a Registrar<'a>,
    classes: &'a Answers,
    kinds: &'a Kinds,
    wanted_classes: RefCell<HashSet<Thing>>,
    /// What lets something go on, or speaks for many. It is done before the reports on single Pods.
    urgent: Vec<Job>,
    reports: Vec<Job>,
    missing: Missing,
    holds: HashMap<String, Holds>,
}

/// The Pods that one policy holds.
#[derive(Default)]
struct Holds {
    listed: Vec<Blocked>,
    count: usize,
    is_pending: bool,
}

impl<'a> Round<'a> {
    pub fn new(
        gate: &'a Gate,
        registrar: &'a Registrar<'a>,
        classes: &'a Answers,
        kinds: &'a Kinds,
    ) -> Self {
        let (wanted_classes, urgent, reports, missing, holds) = Default::default();
        Self {
            gate,
            registrar,
            classes,
            kinds,
            wanted_classes,
            urgent,
            reports,
            missing,
            holds,
        }
    }

    pub fn run(mut self, mut held: Vec<Arc<Held>>) -> Vec<Ticket> {
        let gate = self.gate;
        held.sort_by(|one, other| one.subject.about.cmp(&other.subject.about));
        held.iter().for_each(|pod| self.pod(pod));
        gate.postgres
            .iter()
            .for_each(|postgres| self.postgres(postgres));
        gate.policies
            .values()
            .iter()
            .for_each(|entry| self.policy(entry));
        self.classes.keep_only(&self.wanted_classes.borrow());
        gate.metrics.show(held.len(), self.missing);
        let mut seen = HashSet::new();
        let tickets = self
            .urgent
            .into_iter()
            .chain(self.reports)
            .map(Ticket::from);
        tickets
            .filter(|ticket| !gate.writer.has_told(ticket) && seen.insert(ticket.clone()))
            .collect()
    }

    fn judge<'n>(
        &self,
        namespace: &str,
        needs: impl IntoIterator<Item = &'n Need>,
        providers: &[String],
    ) -> Verdict {
        judge(namespace, needs, providers, |thing| match thing.kind {
            Kind::SecretClass => {
                self.wanted_classes.borrow_mut().insert(thing.clone());
                self.classes.get(thing)
            }
            _ => self.gate.inventory.cached(thing),
        })
    }

    fn pod(
        &mut self,
        Held {
            subject,
            own,
            resource_version,
            explanation,
        }: &Held,
    ) {
        let (pod, namespace) = (&subject.about, &subject.about.namespace);
        // Which policies cover it is not known yet.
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
            let verdict = self.judge(namespace, &needs, &own.providers);
            if !verdict.is_met() {
                let holds = self.holds.entry(policy.name.clone()).or_default();
                holds.listed.extend(
                    (holds.count < status::MOST_LISTED)
                        .then(|| status::blocked(policy, pod, &verdict)),
                );
                holds.count += 1;
                holds.is_pending |= verdict.is_pending();
            }
            required.extend(needs);
        }
        let verdict = self.judge(namespace, own.needs.iter().chain(&required), &own.providers);
        if verdict.is_met() {
            return self.urgent.push(Job::Release(pod.clone()));
        }
        self.gate.metrics.tally(
            &mut self.missing,
            subject.owner.as_ref().unwrap_or(pod),
            &verdict,
        );
        if verdict.is_pending() {
            return;
        }
        let (reason, message) = (verdict.reason(), verdict.to_string());
        // It names no Pod, so that all the replicas make one Event.
        let to_owner = |owner| {
            Job::Tell(Tell::new(
                owner,
                reason,
                format!("Its Pods are held: {message}"),
            ))
        };
        self.urgent.extend(subject.owner.clone().map(to_owner));
        self.reports.push(Job::Tell(Tell::new(
            pod.clone(),
            reason,
            format!("The Pod is held: {message}"),
        )));
        if explanation.as_ref() != Some(&message) {
            let (pod, resource_version, is_first) =
                (pod.clone(), resource_version.clone(), explanation.is_none());
            self.reports.push(Job::Explain(Explanation {
                pod,
                resource_version,
                reason,
                message,
                is_first,
            }));
        }
    }

    fn postgres(&mut self, postgres: &Postgres) {
        for cluster in postgres.clusters.values() {
            if postgres.manages(&cluster)
                && !self
                    .gate
                    .exempt()
                    .contains(&cluster.about.namespace.as_str())
            {
                self.cluster(postgres, &cluster);
            }
        }
        // These are in the operator's namespace, so they are told to the operator's keepers alone.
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
            self.urgent.push(Job::Tell(Tell::new(
                configuration.about.clone(),
                verdict.reason(),
                message,
            )));
        }
    }

    fn cluster(&mut self, postgres: &Postgres, cluster: &Cluster) {
        let (about, (needs, unknown)) = (&cluster.about, postgres.needs(cluster));
        let tell = |about: &About, reason, message| {
            Job::Tell(Tell {
                occasion: cluster.occasion,
                ..Tell::new(about.clone(), reason, message)
            })
        };
        self.reports.extend(
            postgres
                .unconfigured()
                .map(|message| tell(about, "OperatorConfigurationMissing", message)),
        );
        let mut verdict = self.judge(&about.namespace, &needs, &cluster.own.providers);
        verdict.0.extend(unknown);
        self.gate.metrics.tally(&mut self.missing, about, &verdict);
        if verdict.is_met() && cluster.is_marked {
            self.urgent.push(Job::Prompt {
                cluster: about.clone(),
                resource_version: cluster.resource_version.clone(),
            });
        }
        // A broken watch is no reason to alarm every healthy cluster, or to prompt them all afterwards.
        let is_undisturbed = !verdict.is_certain() && cluster.has_run && !cluster.is_marked;
        if verdict.is_met() || verdict.is_pending() || is_undisturbed {
            return;
        }
        self.urgent
            .extend((!cluster.is_marked).then(|| Job::Mark(about.clone(), cluster.has_run)));
        let fate = if cluster.has_run {
            "cannot be created again"
        } else {
            "cannot be created"
        };
        let message = format!(
            "The StatefulSet of postgresql {} {fate}: {verdict}",
            about.name
        );
        self.urgent.extend(
            [about]
                .into_iter()
                .chain(&cluster.owner)
                .map(|it| tell(it, verdict.reason(), message.clone())),
        );
    }

    fn policy(&mut self, entry: &Entry) {
        let holds = match &entry.policy {
            Ok(policy) if policy.action != Action::Hold => {
                self.attempts(policy, &entry.status.blocked)
            }
            _ => self.holds.remove(&entry.name).unwrap_or_default(),
        };
        let before = &entry.status.conditions;
        let ready = self
            .readiness(entry)
            .map(|state| vec![Condition::ready(state, Some(entry.generation), before)]);
        let status = CreationGateStatus {
            conditions: ready.unwrap_or_else(|| before.clone()),
            blocked: holds.listed,
            blocked_count: status::count(holds.count),
        };
        if status != entry.status && !holds.is_pending {
            let (policy, resource_version) = (entry.name.clone(), entry.resource_version.clone());
            self.urgent.push(Job::Status {
                policy,
                resource_version,
                status,
            });
        }
    }

    /// The listed attempts that would still fail.
    fn attempts(&mut self, policy: &Policy, listed: &[Blocked]) -> Holds {
        let (now, mut left) = (Timestamp::now(), Vec::new());
        for entry in listed
            .iter()
            .filter(|entry| status::is_current(entry, policy, now))
        {
            let verdict = self.judge(&entry.namespace, &entry.missing, &[]);
            let (kind, namespace, name) = (
                entry.kind.clone(),
                entry.namespace.clone(),
                entry.name.clone(),
            );
            let who = About {
                api_version: String::new(),
                kind,
                namespace,
                name,
                uid: None,
            };
            self.gate.metrics.tally(&mut self.missing, &who, &verdict);
            left.extend(status::revised(entry, &verdict));
        }
        Holds {
            count: left.len(),
            listed: left,
            is_pending: false,
        }
    }

    /// `None` while that is being found out.
    fn readiness(&self, entry: &Entry) -> Option<Result<Notice, Notice>> {
        let policy = match &entry.policy {
            Ok(policy) => policy,
            Err(faults) => {
                return Some(Err(Notice::new(
                    "Invalid",
                    format_args!("it is not in force: {faults}"),
                )));
            }
        };
        match self.registrar.is_in_force(policy) {
            Ok(is_in_force) => is_in_force.then_some(())?,
            Err(error) => return Some(Err(Notice::new("NotRegistered", error))),
        }
        for kind in &policy.kinds {
            if !self.kinds.is_served(kind)? {
                let fix = "compare its group and kind with `kubectl api-resources --namespaced`, or install its CRD";
                return Some(Err(Notice::new(
                    "UnknownKind",
                    format_args!("there is no namespaced kind {kind}: {fix}"),
                )));
            }
        }
        Some(Ok(Notice::new(
            "InForce",
            "the API server sends the covered creations to the gate",
        )))
    }
}
