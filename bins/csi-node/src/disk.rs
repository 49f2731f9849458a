//! Warns when the node's disk is full or read-only, and writes the records once it is not.
//! Renewals and deletions go on meanwhile.

use std::{sync::Arc, time::Duration};

use keyrail_node::events::Events;
use keyrail_volume::{Notice, Reason};

use crate::volumes::Volumes;

const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub async fn retry_records(volumes: &Arc<Volumes>, events: &Events) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        for (record, cause) in volumes.take_disk_faults() {
            let message = format_args!(
                "its files are looked after, but the node's disk is not in order: {cause}"
            );
            events.warn(
                &record.pod,
                &record.volume,
                &Notice::new(Reason::NodeDiskUnwritable, message),
            );
            // If this write fails too, the next round sees it as a fault again.
            let _ = volumes.handle(&record.target).amend(|_| ()).await;
        }
    }
}
