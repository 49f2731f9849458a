//! A volume from an outside store. It is mounted before its content is known, since a provider may write that itself.

use std::{
    fs, io,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};

use super::{Condition, Slot};
use crate::store::{Fetch, Provided, Record, Stage, StoreError, files::provided};

impl Slot {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// One fetch at a time. Only calls for this same volume wait for it.
    pub async fn turn_to_fetch(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.turn.fetching.lock().await
    }

    /// Takes over what another driver has mounted, if that has files.
    pub async fn adopt_provided(&self, record: Record) -> Result<bool, StoreError> {
        self.in_turn(move |slot| {
            if slot.inspect() != Condition::Unrecorded
                || slot.store.records.get(&slot.target).is_some()
            {
                return Ok(false);
            }
            let files = provided::read(&slot.path).map_err(StoreError::of("read", &slot.path))?;
            if files.is_empty() {
                Ok(false)
            } else {
                slot.complete(record, &files).map(|()| true)
            }
        })
        .await
    }

    /// Mounts the volume if need be, and returns the folder for the provider.
    pub async fn open_inbox(&self, record: Record) -> Result<PathBuf, StoreError> {
        self.in_turn(move |slot| {
            slot.ensure_wanted()?;
            if slot.inspect() == Condition::Absent {
                slot.store.records.save(Record {
                    stage: Stage::Creating,
                    ..record.clone()
                })?;
                slot.store.backing.create(&slot.path, record.group)?;
            }
            // The files' own modes decide who reads them.
            let opened = chown(&slot.path, None, record.group)
                .and_then(|()| fs::set_permissions(&slot.path, PermissionsExt::from_mode(0o755)));
            opened
                .and_then(|()| provided::new_inbox(&slot.path))
                .map_err(StoreError::of("write to", &slot.path))
        })
        .await
    }

    /// The files in the volume, or in its `inbox`.
    pub async fn read_provided(&self, inbox: Option<PathBuf>) -> Result<Provided, StoreError> {
        self.in_turn(move |slot| {
            let path = inbox.as_ref().unwrap_or(&slot.path);
            provided::read(path).map_err(StoreError::of("read", path))
        })
        .await
    }

    /// Makes `files` the volume's content, and says whether that changed it.
    pub async fn provide(
        &self,
        mut record: Record,
        files: Provided,
        wants_links: bool,
    ) -> Result<bool, StoreError> {
        self.in_turn(move |slot| {
            slot.ensure_wanted()?;
            let old = provided::read(&slot.path).map_err(StoreError::of("read", &slot.path))?;
            let is_change = old != files;
            let written = match slot.store.record(&slot.target) {
                _ if !is_change => provided::clear_inboxes(&slot.path),
                None => provided::write(
                    &slot.path,
                    record.group,
                    (&old, &files),
                    wants_links,
                    || Ok(()),
                ),
                Some(in_use) => {
                    record.fetch.get_or_insert_default().is_unsynced = true;
                    let fetch = Some(Fetch {
                        is_unsynced: true,
                        ..in_use.fetch.clone().unwrap_or_default()
                    });
                    let refilling = Record {
                        stage: Stage::Refilling,
                        fetch,
                        ..Record::clone(&in_use)
                    };
                    let note = || slot.store.records.save(refilling).map_err(io::Error::other);
                    provided::write(&slot.path, record.group, (&old, &files), wants_links, note)
                }
            };
            written.map_err(StoreError::of("write to", &slot.path))?;
            slot.complete(record, &files).map(|()| is_change)
        })
        .await
    }

    /// After a fetch that failed. No unpublish follows a failed first publish, so that leaves nothing.
    pub async fn give_up(&self) {
        let cleared = self.in_turn(|slot| match slot.store.records.get(&slot.target) {
            _ if slot.unpublished.is_cancelled() => Ok(()),
            Some(record) if record.stage == Stage::Creating => slot.store.remove(&slot.target),
            _ if !slot.path.exists() => Ok(()),
            _ => provided::clear_inboxes(&slot.path).map_err(StoreError::of("clear", &slot.path)),
        });
        if let Err(error) = cleared.await {
            tracing::warn!(%error, "what a failed fetch made stays for now");
        }
    }

    fn complete(&self, record: Record, files: &Provided) -> Result<(), StoreError> {
        let files =
            provided::describe(&self.path, files).map_err(StoreError::of("read", &self.path))?;
        self.store.records.save(Record {
            stage: Stage::Complete,
            files,
            ..record
        })
    }

    fn ensure_wanted(&self) -> Result<(), StoreError> {
        let unpublished =
            || StoreError::of("fill", &self.path)(io::Error::other("it was unpublished meanwhile"));
        if self.unpublished.is_cancelled() {
            Err(unpublished())
        } else {
            Ok(())
        }
    }
}
