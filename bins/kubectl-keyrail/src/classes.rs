//! The classes that a namespace may use.

use anyhow::{Context, Result};
use keyrail_api::{
    class_catalog::{ClassCatalog, ClassSummary, GRANTED, OPEN},
    secret_class::SecretClass,
};
use keyrail_kube::CallError;
use keyrail_volume::ObjectName;
use kube::api::ListParams;
use serde::Serialize;

use crate::{
    cluster::{Cluster, is_forbidden},
    output::{self, Report},
    policy::ClassPolicy,
};

#[derive(Serialize)]
pub struct Listing {
    namespace: String,
    classes: Vec<ClassSummary>,
}

impl Report for Listing {
    fn text(&self) -> String {
        if self.classes.is_empty() {
            return format!("Namespace {} may use no SecretClass.\n", self.namespace);
        }
        let row = |class: &ClassSummary| {
            vec![
                class.name.clone(),
                class.backend.clone(),
                if class.ready { "True" } else { "False" }.to_owned(),
                class.reason.clone().unwrap_or_default(),
            ]
        };
        let rows = self.classes.iter().map(row).collect();
        output::table(&["NAME", "BACKEND", "READY", "REASON"], rows)
    }

    fn is_well(&self) -> bool {
        true
    }
}

pub async fn list(cluster: &Cluster) -> Result<Listing> {
    Ok(Listing {
        namespace: cluster.namespace.clone(),
        classes: usable(cluster, Some(&cluster.namespace)).await?,
    })
}

/// The classes that `namespace` may use, or all. They come from the classes themselves if the user
/// may read those, which needs no issuer.
pub async fn usable(cluster: &Cluster, namespace: Option<&str>) -> Result<Vec<ClassSummary>> {
    let listed = cluster.list(cluster.all::<SecretClass>(), ListParams::default());
    let classes = match (listed.await, namespace) {
        (Err(error), Some(namespace)) if is_forbidden(&error) => {
            return from_catalogs(cluster, namespace).await.with_context(|| {
                format!("cannot read the classes of namespace {namespace}, which takes the role `view` there")
            });
        }
        (listed, _) => listed?,
    };
    let namespace = namespace.map(ObjectName::typed).transpose()?;
    let mut usable = Vec::new();
    for class in &classes {
        let is_usable = match (&namespace, ClassPolicy::of(class)) {
            (None, _) => true,
            (Some(namespace), Ok(policy)) => policy.refusal(cluster, namespace).await?.is_none(),
            (Some(_), Err(_)) => false,
        };
        usable.extend(is_usable.then(|| class.into()));
    }
    Ok(usable)
}

pub async fn from_catalogs(
    cluster: &Cluster,
    namespace: &str,
) -> Result<Vec<ClassSummary>, CallError> {
    let (open, granted) = tokio::try_join!(
        cluster.get(cluster.within::<ClassCatalog>(&cluster.system), OPEN),
        cluster.get(cluster.within::<ClassCatalog>(namespace), GRANTED),
    )?;
    // The issuer writes this one even when it is empty. Without it, nothing is known.
    let open = open.ok_or_else(|| CallError::Status {
        code: 404,
        message: "the issuer has not written the ClassCatalog `open`".to_owned(),
    })?;
    let mut classes = open.spec.classes;
    classes.extend(granted.into_iter().flat_map(|it| it.spec.classes));
    classes.sort_by(|one, other| one.name.cmp(&other.name));
    classes.dedup_by(|one, other| one.name == other.name);
    Ok(classes)
}
