//! Has store-sync write a volume's Secrets and its status, since a node may write neither.

use std::time::Duration;

use keyrail_api::store::Class;
use keyrail_bus::store::{NotSynced, Part, SyncVolume};
use keyrail_volume::{File, Notice, ObjectName};

use super::Outside;
use crate::store::{Provided, Record};

const PATIENCE: Duration = Duration::from_secs(8);
const LARGEST_SECRET: usize = 1 << 20;

impl Outside {
    /// An error is a cause to try again. A Secret that is refused only makes an Event, and is returned if it was owed `files`.
    pub(super) async fn sync_secrets(
        &self,
        record: &Record,
        class: &Class,
        files: &Provided,
        is_owed: impl Fn(&ObjectName) -> bool,
    ) -> Result<Vec<ObjectName>, Notice> {
        let (mut outcome, mut still_owed) = (Ok(()), Vec::new());
        for secret in &class.secrets {
            let wanted = files
                .iter()
                .filter(|(name, _)| secret.keys.values().any(|wanted| wanted == *name));
            let files: Vec<_> = wanted
                .map(|(name, file)| File::new(name, file.bytes.as_slice()))
                .collect();
            if files.iter().map(|file| file.bytes.len()).sum::<usize>() > LARGEST_SECRET {
                let cause = format!(
                    "Secret {} would hold over 1 MiB: sync fewer or smaller files",
                    secret.name
                );
                self.node.events.tell(
                    &record.pod,
                    &record.volume,
                    &Notice::new("SecretNotSynced", cause),
                );
                continue;
            }
            let part = Part::Secret {
                name: secret.name.clone(),
                files,
                is_fresh: is_owed(&secret.name),
            };
            let accepted = self.sync(record, class, part).await;
            still_owed.extend(
                (accepted == Ok(false) && is_owed(&secret.name)).then(|| secret.name.clone()),
            );
            outcome = outcome.and(accepted.map(drop));
        }
        outcome.map(|()| still_owed)
    }

    /// False if it was refused.
    pub(super) async fn sync(
        &self,
        record: &Record,
        class: &Class,
        part: Part,
    ) -> Result<bool, Notice> {
        let question = SyncVolume {
            token: self.node.source.token()?,
            pod: record.pod.clone(),
            volume: record.volume.clone(),
            class_version: class.version.clone(),
            part,
        };
        match self.node.source.bus.ask_sealed(&question, PATIENCE).await? {
            Ok(()) => Ok(true),
            Err(NotSynced::Waiting(cause)) => Err(cause),
            Err(NotSynced::Refused(cause)) => {
                self.node.events.tell(&record.pod, &record.volume, &cause);
                Ok(false)
            }
        }
    }
}
