//! One call's handle on one volume. Each step takes the volume's lock, and waits for nothing else
//! while it has it.

mod provided;

use std::{path::PathBuf, sync::Arc};

use keyrail_messages::follow::Trust;
use keyrail_node::kubelet::Target;
use keyrail_runtime::{CancellationToken, clock};
use keyrail_volume::{File, file_name::FileName, options::Output};

use super::{
    backing,
    error::{Action, VolumeError},
    files::{
        inspect,
        issued::{self, Filling},
    },
    lock::VolumeLock,
    record::{Record, Stage},
    registry::Volumes,
    space,
    swap::Swap,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeState {
    Absent,
    /// Something is there that we did not make, such as a volume of secret-operator.
    Unrecorded,
    /// Its first publish did not end.
    Unfinished,
    /// It was published, and some of its files have gone since.
    Damaged,
    Complete,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Filled {
    /// `overwritten` lists the files that the Pod had changed, and whose changes are lost.
    Done {
        overwritten: Vec<FileName>,
    },
    Unpublished,
}

#[derive(Clone)]
pub struct VolumeHandle {
    volumes: Arc<Volumes>,
    target: Target,
    path: PathBuf,
    lock: Arc<VolumeLock>,
    unpublished: CancellationToken,
}

impl Volumes {
    pub fn handle(self: &Arc<Self>, target: &Target) -> VolumeHandle {
        let lock = self.lock_of(target);
        let unpublished = lock.unpublished.lock().clone();
        VolumeHandle {
            path: self.kubelet.path_of(target),
            volumes: self.clone(),
            target: target.clone(),
            lock,
            unpublished,
        }
    }
}

impl VolumeHandle {
    pub fn unpublished(&self) -> &CancellationToken {
        &self.unpublished
    }

    pub async fn state(&self) -> Result<VolumeState, VolumeError> {
        self.locked(|this| Ok(this.current_state())).await
    }

    /// Whether a container may have been given anything from it.
    pub async fn has_content(&self) -> Result<bool, VolumeError> {
        self.locked(|this| {
            Ok(this.current_state() != VolumeState::Unfinished && inspect::has_any(&this.path))
        })
        .await
    }

    /// Takes an unrecorded volume as it is, if it has all of `names`. `output` says which file has
    /// which role.
    pub async fn adopt(
        &self,
        record: Record,
        names: Vec<FileName>,
        output: Output,
    ) -> Result<bool, VolumeError> {
        self.locked(move |this| {
            if inspect::are_filled(&this.path, &names) {
                this.take_over(record, &names, &output)
            } else {
                Ok(false)
            }
        })
        .await
    }

    /// Like [`Self::adopt`], with whatever files the volume has.
    pub async fn adopt_as_it_is(
        &self,
        record: Record,
        output: Output,
    ) -> Result<bool, VolumeError> {
        let usual = output.file_names(output.expected_format());
        self.locked(move |this| this.take_over(record, &inspect::list(&this.path, &usual), &output))
            .await
    }

    fn take_over(
        &self,
        mut record: Record,
        names: &[FileName],
        output: &Output,
    ) -> Result<bool, VolumeError> {
        if names.is_empty() || self.current_state() != VolumeState::Unrecorded {
            return Ok(false);
        }
        inspect::describe(&self.path, names, output, &mut record)
            .map_err(VolumeError::of(Action::Read, &self.path))?;
        self.volumes.space.note(&record);
        self.volumes
            .records
            .save(Record {
                stage: Stage::Complete,
                ..record
            })
            .map(|()| true)
    }

    /// Makes the volume complete, unless another call has.
    pub async fn publish(&self, record: Record, filling: Filling) -> Result<Filled, VolumeError> {
        self.locked(move |this| match this.current_state() {
            _ if this.unpublished.is_cancelled() => Ok(Filled::Unpublished),
            VolumeState::Complete => Ok(Filled::Done {
                overwritten: Vec::new(),
            }),
            VolumeState::Absent | VolumeState::Unfinished => this.create(record, &filling),
            // A container may be using it, so it stays mounted whatever happens.
            VolumeState::Damaged => this.refill(record, &filling),
            VolumeState::Unrecorded => backing::open_to(&this.path, record.group)
                .and_then(|()| this.refill(record, &filling)),
        })
        .await
    }

    /// Replaces the files of a volume that is in use.
    pub async fn renew(&self, mut record: Record, filling: Filling) -> Result<Filled, VolumeError> {
        self.locked(move |this| {
            let Some(before) = this
                .volumes
                .records
                .get(&this.target)
                .filter(|_| this.is_in_use())
            else {
                return Ok(Filled::Unpublished);
            };
            // A Pod that was due for a restart still is, and its time may have been brought forward.
            record.times.restart_at = before.times.restart_at;
            this.refill(record, &filling)
        })
        .await
    }

    /// Replaces the file that has the volume's trust, and keeps the others. `None` if the Pod has
    /// changed any of those.
    pub async fn replace_trust(
        &self,
        file: File,
        trust: Trust,
    ) -> Result<Option<Filled>, VolumeError> {
        self.locked(move |this| {
            let record = this.volumes.records.get(&this.target);
            let Some(mut record) = record
                .filter(|_| this.is_in_use())
                .map(Arc::unwrap_or_clone)
            else {
                return Ok(Some(Filled::Unpublished));
            };
            let Some(filling) = issued::with_other_files(&this.path, &record, file) else {
                return Ok(None);
            };
            record.revision.set_trust(&trust);
            // Only a `restart` volume needs this.
            record.trust = None;
            this.refill(record, &filling).map(Some)
        })
        .await
    }

    /// Changes the record alone, after it has been told of the files that were opened.
    pub async fn amend(
        &self,
        change: impl FnOnce(&mut Record) + Send + 'static,
    ) -> Result<(), VolumeError> {
        self.locked(move |this| {
            let Some(mut record) = this
                .volumes
                .records
                .get(&this.target)
                .map(Arc::unwrap_or_clone)
            else {
                return Ok(());
            };
            for part in this.volumes.opens.take(&this.target) {
                record.holding.part_mut(part).note_open();
            }
            change(&mut record);
            this.volumes.records.save(record)
        })
        .await
    }

    /// Drops the record of a volume that someone else has removed, and says whether it is gone.
    pub async fn forget_if_gone(&self) -> Result<bool, VolumeError> {
        self.locked(|this| {
            if this.is_in_use() {
                Ok(false)
            } else {
                this.volumes.forget(&this.target).map(|()| true)
            }
        })
        .await
    }

    pub async fn unpublish(&self) -> Result<(), VolumeError> {
        std::mem::take(&mut *self.lock.unpublished.lock()).cancel();
        self.locked(|this| this.volumes.remove(&this.target)).await
    }

    fn is_in_use(&self) -> bool {
        self.volumes.records.get(&self.target).is_some()
            && self.volumes.backing.is_present(&self.path)
    }

    fn current_state(&self) -> VolumeState {
        if !self.volumes.backing.is_present(&self.path) {
            return VolumeState::Absent;
        }
        let Some(record) = self.volumes.records.get(&self.target) else {
            return VolumeState::Unrecorded;
        };
        match (
            record.stage,
            inspect::count_present(&self.path, &record.files),
        ) {
            (Stage::Creating, _) => VolumeState::Unfinished,
            (Stage::Complete, present) if present == record.files.len() => VolumeState::Complete,
            (_, 0) => VolumeState::Unrecorded,
            _ => VolumeState::Damaged,
        }
    }

    /// The kubelet sends no unpublish after a failed first publish, so a failure leaves nothing.
    fn create(&self, mut record: Record, filling: &Filling) -> Result<Filled, VolumeError> {
        record.stage = Stage::Creating;
        let created = self.make_room(&record, filling);
        let created = created.and_then(|()| self.volumes.records.save(record.clone()));
        let created = created.and_then(|()| self.volumes.backing.create(&self.path, record.group));
        created
            .and_then(|()| self.fill(None, record, filling))
            .inspect_err(|_| {
                if let Err(error) = self.volumes.remove(&self.target) {
                    tracing::warn!(%error, "a half-made volume stays until csi-node next starts");
                }
            })
    }

    fn refill(&self, mut record: Record, filling: &Filling) -> Result<Filled, VolumeError> {
        record.stage = Stage::Refilling;
        issued::check_places(&self.path, filling)
            .map_err(VolumeError::of(Action::WriteTo, &self.path))?;
        self.make_room(&record, filling)?;
        let before = self.volumes.records.get(&self.target);
        self.volumes.records.save(Record {
            stage: Stage::Refilling,
            ..before.as_deref().unwrap_or(&record).clone()
        })?;
        self.fill(before.as_deref(), record, filling)
    }

    fn make_room(&self, record: &Record, filling: &Filling) -> Result<(), VolumeError> {
        let new = filling
            .files
            .iter()
            .map(|it| (&it.name, it.bytes.len() as u64));
        let kept = filling.kept.iter().map(|it| (&it.name, it.length()));
        let size = space::size_of_set(new.chain(kept));
        self.volumes
            .space
            .reserve(record, &self.path, size)
            .map_err(VolumeError::of(Action::Fill, &self.path))
    }

    fn fill(
        &self,
        before: Option<&Record>,
        mut record: Record,
        filling: &Filling,
    ) -> Result<Filled, VolumeError> {
        let overwritten = issued::write(
            &self.path,
            filling,
            before,
            &mut record,
            &self.volumes.opens,
        )
        .map_err(VolumeError::of(Action::WriteTo, &self.path))?;
        self.volumes
            .records
            .save(Record {
                stage: Stage::Complete,
                swap: before.map(|it| Swap::after(it.swap.as_ref())),
                ..record
            })
            .map(|()| Filled::Done { overwritten })
    }

    /// Runs `step` under the volume's lock on a blocking thread, where it finishes even if its call
    /// is cancelled.
    async fn locked<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Self) -> Result<T, VolumeError> + Send + 'static,
    ) -> Result<T, VolumeError> {
        let this = self.clone();
        let done = clock::blocking(move || {
            let _locked = this.lock.working.lock();
            step(&this)
        });
        done.await
            .map_err(|stopping| VolumeError::of(Action::WorkOn, &self.path)(stopping.into()))?
    }
}
