//! The SecretSyncs whose Secret is not current.

use keyrail_api::secrets_store::SecretSync;
use keyrail_kube::CallError;
use kube::{ResourceExt, api::ListParams};

use crate::{
    cluster::Cluster,
    explain::sync::step,
    output::{self, Finding, counted},
};

const LONGEST_MESSAGE: usize = 800;

/// One line for each namespace, since one store's outage fails many.
pub async fn troubles(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let failing = |it: SecretSync| it.fault().is_some().then_some(it);
    let syncs = match cluster
        .scan(cluster.all(), &ListParams::default(), failing)
        .await
    {
        // The component is optional.
        Err(error) if error.is_not_found() => return Ok(Vec::new()),
        syncs => syncs?,
    };
    let finding = |all: &[SecretSync]| {
        let (first, more) = all.split_first()?;
        let (namespace, mut detail) = (
            first.namespace()?,
            output::cut(&step(first).detail, LONGEST_MESSAGE),
        );
        if !more.is_empty() {
            detail += &format!(
                ". The namespace has {} more in trouble",
                counted(more.len(), "SecretSync")
            );
        }
        let subject = format!("secretsync/{namespace}/{}", first.name_any());
        Some(Finding::stuck(
            subject,
            detail,
            format_args!("kubectl keyrail explain -n {namespace} secretsyncs"),
        ))
    };
    Ok(syncs
        .chunk_by(|a, b| a.metadata.namespace == b.metadata.namespace)
        .filter_map(finding)
        .collect())
}
