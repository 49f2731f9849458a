//! Has store-sync write a volume's Secrets and its status, since a node may write neither.

use std::time::Duration;

use keyrail_api::store::Class;
use keyrail_bus::store::{NotSynced, Part, SyncVolume};
use keyrail_volume::{File, Notice};

use super::Outside;
use crate::store::{Provided, Record};

const PATIENCE: Duration = Duration::from_secs(8);
const LARGEST_SECRET: usize = 1 << 20;

impl Outside {
    /// An error is a cause to try again. A Secret that is refused only makes an Event.
    pub(super) async fn sync_secrets(
        &self,
        record: &Record,
        class: &Class,
        files: &Provided,
        is_fresh: bool,
    ) -> Result<(), Notice> {
        let mut outcome = Ok(());
        for secret in &class.secrets {
            let wanted = files.iter().filter(|(name, _)| secret.keys.values().any(|wanted| wanted == *name));
            let files: Vec<_> = wanted.map(|(name, file)| File::new(name, file.bytes.as_slice())).collect();
            if files.iter().map(|file| file.bytes.len()).sum::<usize>() > LARGEST_SECRET {
                let cause = format!("Secret {} would hold over 1 MiB: sync fewer or smaller files", secret.name);
                self.node.events.tell(&record.pod, &record.volume, &Notice::new("SecretNotSynced", cause));
                continue;
            }
            let part = Part::Secret { name: secret.name.clone(), files, is_fresh };
            outcome = outcome.and(self.sync(record, class, part).await);
        }
        outcome
    }

    pub(super) async fn sync(&self, record: &Record, class: &Class, part: Part) -> Result<(), Notice> {
        let question = SyncVolume {
            token: self.node.source.token()?,
            pod: record.pod.clone(),
            volume: record.volume.clone(),
            class_version: class.version.clone(),
            part,
        };
        match self.node.source.bus.ask_sealed(&question, PATIENCE).await? {
            Ok(()) => {}
            Err(NotSynced::Waiting(cause)) => return Err(cause),
            Err(NotSynced::Refused(cause)) => self.node.events.tell(&record.pod, &record.volume, &cause),
        }
        Ok(())
    }
}
