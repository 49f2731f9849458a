//! A volume from an outside store. It is mounted before its content is known, since a provider may
//! write that itself.

use std::{
    fs, io,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};

use keyrail_provider::Provided;

use super::{VolumeHandle, VolumeState};
use crate::volumes::{
    error::{Action, VolumeError},
    files::provided,
    record::{Fetch, Record, Stage},
    space,
    swap::Swap,
};

impl VolumeHandle {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// One fetch at a time. Only calls for this same volume wait for it.
    pub async fn lock_for_fetch(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.lock.fetching.lock().await
    }

    /// Takes over what another driver has mounted, if that has files.
    pub async fn adopt_provided(&self, record: Record) -> Result<bool, VolumeError> {
        self.locked(move |this| {
            if this.current_state() != VolumeState::Unrecorded
                || this.volumes.records.get(&this.target).is_some()
            {
                return Ok(false);
            }
            let files =
                provided::read(&this.path).map_err(VolumeError::of(Action::Read, &this.path))?;
            if files.is_empty() {
                Ok(false)
            } else {
                this.complete(record, &files).map(|()| true)
            }
        })
        .await
    }

    /// Mounts the volume if need be, and returns the folder for the provider.
    pub async fn open_inbox(&self, record: Record) -> Result<PathBuf, VolumeError> {
        self.locked(move |this| {
            this.ensure_wanted()?;
            if this.current_state() == VolumeState::Absent {
                this.volumes.records.save(Record {
                    stage: Stage::Creating,
                    ..record.clone()
                })?;
                this.volumes.backing.create(&this.path, record.group)?;
            }
            // The files' own modes decide who reads them.
            let opened = chown(&this.path, None, record.group)
                .and_then(|()| fs::set_permissions(&this.path, PermissionsExt::from_mode(0o755)));
            opened
                .and_then(|()| provided::new_inbox(&this.path))
                .map_err(VolumeError::of(Action::WriteTo, &this.path))
        })
        .await
    }

    /// Counts `files` against their namespace's budget.
    pub async fn reserve(&self, record: &Record, files: &Provided) -> Result<(), VolumeError> {
        let size = space::size_of_set(
            files
                .iter()
                .map(|(name, file)| (name, file.bytes.len() as u64)),
        );
        let record = record.clone();
        self.locked(move |this| {
            this.ensure_wanted()?;
            this.volumes
                .space
                .reserve(&record, &this.path, size)
                .map_err(VolumeError::of(Action::Fill, &this.path))
        })
        .await
    }

    pub async fn read_provided(&self) -> Result<Provided, VolumeError> {
        self.locked(|this| {
            provided::read(&this.path).map_err(VolumeError::of(Action::Read, &this.path))
        })
        .await
    }

    /// Makes `files` the volume's content, and says whether that changed it.
    pub async fn provide(
        &self,
        mut record: Record,
        files: Provided,
        wants_links: bool,
    ) -> Result<bool, VolumeError> {
        self.locked(move |this| {
            this.ensure_wanted()?;
            let old =
                provided::read(&this.path).map_err(VolumeError::of(Action::Read, &this.path))?;
            let is_change = old != files;
            let before = this.volumes.record(&this.target);
            let written = match &before {
                _ if !is_change => provided::clear_inboxes(&this.path),
                None => provided::write(
                    &this.path,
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
                        ..Record::clone(in_use)
                    };
                    let note = || {
                        this.volumes
                            .records
                            .save(refilling)
                            .map_err(io::Error::other)
                    };
                    provided::write(&this.path, record.group, (&old, &files), wants_links, note)
                }
            };
            written.map_err(VolumeError::of(Action::WriteTo, &this.path))?;
            if let Some(before) = before {
                // A write that was cut off may have swapped the files already.
                let is_swap = is_change || !before.is_whole();
                record.swap = match is_swap {
                    true => Some(Swap::after(before.swap.as_ref())),
                    false => before.swap.clone(),
                };
                record.fetch.get_or_insert_default().is_settled |= !is_swap;
            }
            this.complete(record, &files).map(|()| is_change)
        })
        .await
    }

    /// Cleans up after a failed fetch. No unpublish follows a failed first publish, so in that case
    /// the whole volume is removed.
    pub async fn clean_up_failed_fetch(&self) {
        let cleared = self.locked(|this| match this.volumes.records.get(&this.target) {
            _ if this.unpublished.is_cancelled() => Ok(()),
            Some(record) if record.stage == Stage::Creating => this.volumes.remove(&this.target),
            _ if !this.path.exists() => Ok(()),
            _ => provided::clear_inboxes(&this.path)
                .map_err(VolumeError::of(Action::Clear, &this.path)),
        });
        if let Err(error) = cleared.await {
            tracing::warn!(%error, "what a failed fetch made stays for now");
        }
    }

    fn complete(&self, record: Record, files: &Provided) -> Result<(), VolumeError> {
        let files = provided::describe(&self.path, files)
            .map_err(VolumeError::of(Action::Read, &self.path))?;
        let record = Record {
            stage: Stage::Complete,
            files,
            ..record
        };
        self.volumes.space.note(&record);
        self.volumes.records.save(record)
    }

    fn ensure_wanted(&self) -> Result<(), VolumeError> {
        let unpublished = || {
            VolumeError::of(Action::Fill, &self.path)(io::Error::other(
                "it was unpublished meanwhile",
            ))
        };
        if self.unpublished.is_cancelled() {
            Err(unpublished())
        } else {
            Ok(())
        }
    }
}
