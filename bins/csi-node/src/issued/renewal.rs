//! Keeps published volumes current, with a renewal loop for each.

mod attempt;
mod plan;
mod task;

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

pub use self::attempt::{RenewalMetrics, Renewer};

/// Starts and stops the tasks as volumes come and go.
pub async fn run(renewer: Arc<Renewer>) {
    let mut changes = renewer.volumes.changes();
    let mut tasks = HashMap::new();
    loop {
        let records = renewer.volumes.records();
        let mut before = std::mem::take(&mut tasks);
        for record in &records {
            let start =
                || AbortOnDropHandle::new(tokio::spawn(task::run(renewer.clone(), record.clone())));
            let running = before
                .remove(&record.target)
                .filter(|task: &AbortOnDropHandle<()>| !task.is_finished());
            tasks.insert(record.target.clone(), running.unwrap_or_else(start));
        }
        drop(before);
        renewer
            .metrics
            .volumes
            .set(records.len().try_into().unwrap_or(i64::MAX));
        // So that a burst of mounts causes one round, and not one each.
        tokio::time::sleep(Duration::from_millis(200)).await;
        let _ = tokio::time::timeout(Duration::from_secs(10), changes.changed()).await;
    }
}
