//! The objects that a command is about, written as kubectl takes them.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use keyrail_volume::ObjectName;

#[derive(clap::Args)]
pub struct TargetFlags {
    /// POD, TYPE/NAME or TYPE NAME, each with as many names as you like, or only a TYPE. The types
    /// are pod, deploy, sts, ds, rs, job, cronjob, secretclass, secretproviderclass, secretsync, truststore,
    /// certificate, certificaterequest and namespace [default: all that uses Keyrail]
    #[arg(value_name = "OBJECT")]
    pub objects: Vec<String>,
    /// Only objects with these labels, such as app=web
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
    /// In every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Keep looking, and print again when the answer changes
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Pod,
    Deployment,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    Job,
    CronJob,
    SecretClass,
    SecretProviderClass,
    SecretSync,
    TrustStore,
    Certificate,
    CertificateRequest,
    Namespace,
}

/// Each type's API group and spellings.
#[rustfmt::skip]
const SPELLINGS: [(Type, &str, &[&str]); 14] = [
    (Type::Pod, "", &["pod", "pods", "po"]),
    (Type::Deployment, "apps", &["deployment", "deployments", "deploy"]),
    (Type::StatefulSet, "apps", &["statefulset", "statefulsets", "sts"]),
    (Type::DaemonSet, "apps", &["daemonset", "daemonsets", "ds"]),
    (Type::ReplicaSet, "apps", &["replicaset", "replicasets", "rs"]),
    (Type::Job, "batch", &["job", "jobs"]),
    (Type::CronJob, "batch", &["cronjob", "cronjobs", "cj"]),
    (Type::SecretClass, "secrets.stackable.tech", &["secretclass", "secretclasses", "class", "classes"]),
    (Type::SecretProviderClass, "secrets-store.csi.x-k8s.io", &["secretproviderclass", "secretproviderclasses", "spc"]),
    (Type::SecretSync, "secret-sync.x-k8s.io", &["secretsync", "secretsyncs"]),
    (Type::TrustStore, "secrets.stackable.tech", &["truststore", "truststores"]),
    (Type::Certificate, "cert-manager.io", &["certificate", "certificates", "cert", "certs"]),
    (Type::CertificateRequest, "cert-manager.io", &["certificaterequest", "certificaterequests", "cr", "crs"]),
    (Type::Namespace, "", &["namespace", "namespaces", "ns"]),
];

impl Type {
    /// From `deploy`, `Deployment`, `deployments.apps` or `deployments.v1.apps`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let (resource, rest) = text.split_once('.').unwrap_or((&text, ""));
        let (kind, group, _) = SPELLINGS.iter().find(|it| it.2.contains(&resource))?;
        let after_version = rest
            .split_once('.')
            .filter(|(version, _)| version.starts_with("v1"))
            .map(|(_, group)| group);
        (rest.is_empty() || rest == *group || after_version == Some(group)).then_some(*kind)
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(self, Self::SecretClass | Self::Namespace)
    }

    /// As a command names it.
    pub fn resource(self) -> String {
        self.to_string().to_ascii_lowercase()
    }

    /// A class stands for the Pods that use it, which `-l` then narrows.
    fn is_class(self) -> bool {
        matches!(self, Self::SecretClass | Self::SecretProviderClass)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Debug, PartialEq)]
pub enum Target {
    Everything,
    Types(Vec<Type>),
    Named(Vec<(Type, ObjectName)>),
    /// One word such as `job`, which is a type unless a Pod has that name.
    PodOrType(ObjectName, Type),
}

impl TargetFlags {
    pub fn target(&self) -> Result<Target> {
        let target = parse(&self.objects)?;
        let is_search = self.all_namespaces || self.selector.is_some();
        if let Target::Named(objects) = &target {
            for (kind, name) in objects {
                ensure!(
                    !self.all_namespaces || *kind == Type::SecretClass,
                    "{kind} {name} cannot be looked up by name in all namespaces: use -n, or leave out the name"
                );
                ensure!(
                    self.selector.is_none() || kind.is_class(),
                    "give either the name {name} or -l, not both"
                );
            }
        }
        Ok(match target {
            Target::PodOrType(_, kind) if is_search => Target::Types(vec![kind]),
            target => target,
        })
    }
}

fn parse(words: &[String]) -> Result<Target> {
    let Some((first, rest)) = words.split_first() else {
        return Ok(Target::Everything);
    };
    let types: Option<Vec<_>> = first.split(',').map(Type::parse).collect();
    let Some(types) = types.filter(|_| rest.iter().all(|word| !word.contains('/'))) else {
        if first.contains(',') && !first.contains('/') {
            bail!(unknown_type(first));
        }
        let named = words.iter().map(|word| named(word));
        return Ok(Target::Named(named.collect::<Result<_>>()?));
    };
    if rest.is_empty() {
        return Ok(match (ObjectName::typed(first), types.as_slice()) {
            (Ok(name), [kind]) => Target::PodOrType(name, *kind),
            _ => Target::Types(types),
        });
    }
    let pairs = types
        .iter()
        .flat_map(|kind| rest.iter().map(move |word| Ok((*kind, name(word)?))));
    Ok(Target::Named(pairs.collect::<Result<_>>()?))
}

fn named(word: &str) -> Result<(Type, ObjectName)> {
    let (kind, text) = word.trim().split_once('/').unwrap_or(("pod", word));
    let kind = Type::parse(kind).with_context(|| unknown_type(kind))?;
    Ok((kind, name(text)?))
}

fn name(text: &str) -> Result<ObjectName> {
    ObjectName::typed(text).with_context(|| format!("{text:?} is not a name"))
}

fn unknown_type(text: &str) -> String {
    let known = SPELLINGS.map(|(kind, ..)| kind.resource()).join(", ");
    format!("{text:?} is none of the types {known}. Give a namespace with -n")
}

#[cfg(test)]
mod tests {
    use super::{Type::*, *};

    fn target(line: &str) -> Result<Target> {
        let (flags, objects): (Vec<_>, _) = line
            .split_whitespace()
            .map(str::to_owned)
            .partition(|word| word.starts_with('-'));
        let has = |flag: &str| flags.iter().any(|it| it == flag);
        TargetFlags {
            objects,
            selector: has("-l").then(|| "app=web".to_owned()),
            all_namespaces: has("-A"),
            watch: false,
        }
        .target()
    }

    #[test]
    fn objects_are_named_as_kubectl_names_them() {
        let cases: [(&str, &[(Type, &str)]); 12] = [
            ("web", &[(Pod, "web")]),
            ("a b", &[(Pod, "a"), (Pod, "b")]),
            ("Pods/WEB", &[(Pod, "web")]),
            ("job.example", &[(Pod, "job.example")]),
            ("pod job", &[(Pod, "job")]),
            ("sts a b", &[(StatefulSet, "a"), (StatefulSet, "b")]),
            (
                "deployment.apps/a cj/b",
                &[(Deployment, "a"), (CronJob, "b")],
            ),
            ("deployments.v1.apps a", &[(Deployment, "a")]),
            ("ds,rs a", &[(DaemonSet, "a"), (ReplicaSet, "a")]),
            ("class/tls -A -l", &[(SecretClass, "tls")]),
            (
                "secretclasses.secrets.stackable.tech/a",
                &[(SecretClass, "a")],
            ),
            ("ns/shop", &[(Namespace, "shop")]),
        ];
        for (line, objects) in cases {
            let objects = objects
                .iter()
                .map(|(kind, it)| (*kind, it.parse().unwrap()));
            assert_eq!(
                target(line).unwrap(),
                Target::Named(objects.collect()),
                "{line}"
            );
        }
    }

    #[test]
    fn without_a_name_it_is_a_search() {
        for (line, expected) in [
            ("", Target::Everything),
            ("-A -l", Target::Everything),
            ("deploy,sts", Target::Types(vec![Deployment, StatefulSet])),
            ("job -A", Target::Types(vec![Job])),
            ("job", Target::PodOrType("job".parse().unwrap(), Job)),
        ] {
            assert_eq!(target(line).unwrap(), expected, "{line}");
        }
    }

    #[test]
    fn a_mistake_is_refused_with_its_fix() {
        for (line, fix) in [
            ("shop/web", "Give a namespace with -n"),
            ("deployment.batch/web", "none of the types"),
            ("deploy,svc", "none of the types"),
            ("deploy/", "is not a name"),
            ("pod/../secrets", "is not a name"),
            ("deploy/web -A", "use -n"),
            ("web -l", "not both"),
        ] {
            let error = format!("{:#}", target(line).unwrap_err());
            assert!(error.contains(fix), "{line}: {error}");
        }
    }
}
