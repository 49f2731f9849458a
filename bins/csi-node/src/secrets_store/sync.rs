//! Has store-sync write a volume's Secrets and its status, since a node may write neither.

use std::collections::BTreeSet;

use std::time::Duration;

use keyrail_api::secrets_store::Class;
use keyrail_bus::Retries;
use keyrail_messages::secrets_store::{NotSynced, Part, SyncVolume};
use keyrail_provider::{Provided, inputs};
use keyrail_volume::{File, Notice, ObjectName, Reason};

use super::state::SecretsStore;
use crate::volumes::Record;

const TIMEOUT: Duration = Duration::from_secs(8);
const LARGEST_SECRET: usize = 1 << 20;

impl SecretsStore {
    /// Syncs the class's Secrets from `files`. An error means "try again". A refusal only makes an
    /// Event, and the result names the refused Secrets for which `is_owed` holds.
    pub(super) async fn sync_secrets(
        &self,
        record: &Record,
        class: &Class,
        files: &Provided,
        is_owed: impl Fn(&ObjectName) -> bool,
        retries: &mut Retries,
    ) -> Result<Vec<ObjectName>, Notice> {
        let (mut outcome, mut still_owed) = (Ok(()), Vec::new());
        for secret in &class.secrets {
            // store-sync works the keys out again, and says what is wrong with them.
            let keys = secret
                .keys_for(&class.shape, &inputs(files))
                .unwrap_or_default();
            let sources = class.shape.sources().filter(|_| secret.keys.is_empty());
            let names = BTreeSet::from_iter(keys.values().chain(sources));
            let wanted = files.iter().filter(|(name, _)| names.contains(name));
            let files: Vec<_> = wanted
                .map(|(name, file)| File::new(name, file.bytes.as_slice()))
                .collect();
            if files.iter().map(|file| file.bytes.len()).sum::<usize>() > LARGEST_SECRET {
                let cause = format!(
                    "Secret {} would hold over 1 MiB: sync fewer or smaller files",
                    secret.name
                );
                self.context.events.warn(
                    &record.pod,
                    &record.volume,
                    &Notice::new(Reason::SecretNotSynced, cause),
                );
                continue;
            }
            let part = Part::Secret {
                name: secret.name.clone(),
                files,
                is_fresh: is_owed(&secret.name),
            };
            let accepted = self.sync(record, class, part, retries).await;
            still_owed.extend(
                (accepted == Ok(false) && is_owed(&secret.name)).then(|| secret.name.clone()),
            );
            outcome = outcome.and(accepted.map(drop));
        }
        outcome.map(|()| still_owed)
    }

    /// Asks store-sync to write one Secret, or the status. False if it refused.
    pub(super) async fn sync(
        &self,
        record: &Record,
        class: &Class,
        part: Part,
        retries: &mut Retries,
    ) -> Result<bool, Notice> {
        let _permit = self.context.limits.sync_permit(&record.pod.namespace).await;
        let question = SyncVolume {
            token: self.context.token.read()?,
            pod: record.pod.clone(),
            volume: record.volume.clone(),
            class_version: class.version.clone(),
            part,
        };
        let answer = self.context.bus.ask_sealed(&question, TIMEOUT).await;
        retries.note(&answer);
        match answer? {
            Ok(()) => Ok(true),
            Err(NotSynced::Waiting(cause)) => Err(cause),
            Err(NotSynced::Refused(cause)) => {
                self.context
                    .events
                    .warn(&record.pod, &record.volume, &cause);
                Ok(false)
            }
        }
    }
}
