//! One target, as one call sees it. The steps of different calls take turns, and no step waits for anything else.

use std::{path::PathBuf, sync::Arc};

use keyrail_runtime::CancellationToken;
use keyrail_volume::file_name::FileName;
use parking_lot::Mutex;

use super::{Record, Stage, Store, StoreError, backing, files};
use crate::{content::File, target::Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Absent,
    /// Something is there that we did not make, such as a volume of secret-operator.
    Unrecorded,
    /// Its first publish did not end.
    Unfinished,
    /// It was published, and some of its files have gone since.
    Damaged,
    Complete,
}

/// What the calls for one target share.
#[derive(Default)]
pub(super) struct Turn {
    working: Mutex<()>,
    /// Replaced by each unpublish, which ends the calls that came before it.
    unpublished: Mutex<CancellationToken>,
}

#[derive(Clone)]
pub struct Slot {
    store: Arc<Store>,
    target: Target,
    path: PathBuf,
    turn: Arc<Turn>,
    unpublished: CancellationToken,
}

impl Slot {
    pub(super) fn new(store: Arc<Store>, target: Target, turn: Arc<Turn>) -> Self {
        let unpublished = turn.unpublished.lock().clone();
        Self { path: store.kubelet.path_of(&target), store, target, turn, unpublished }
    }

    pub fn unpublished(&self) -> &CancellationToken {
        &self.unpublished
    }

    pub async fn condition(&self) -> Result<Condition, StoreError> {
        self.in_turn(|slot| Ok(slot.inspect())).await
    }

    /// Whether a container may have been given anything from it.
    pub async fn has_content(&self) -> Result<bool, StoreError> {
        self.in_turn(|slot| Ok(slot.inspect() != Condition::Unfinished && files::has_any(&slot.path))).await
    }

    /// Takes an unrecorded volume as it is, if it has all of `names`.
    pub async fn adopt(&self, mut record: Record, names: Vec<FileName>) -> Result<bool, StoreError> {
        self.in_turn(move |slot| {
            if slot.inspect() != Condition::Unrecorded || !files::are_filled(&slot.path, &names) {
                return Ok(false);
            }
            (record.stage, record.files) = (Stage::Complete, names);
            slot.store.records.save(record).map(|()| true)
        })
        .await
    }

    /// Makes the volume complete, unless another call has. False if it was unpublished meanwhile.
    pub async fn publish(&self, record: Record, files: Vec<File>) -> Result<bool, StoreError> {
        self.in_turn(move |slot| {
            if slot.unpublished.is_cancelled() {
                return Ok(false);
            }
            match slot.inspect() {
                Condition::Complete => Ok(()),
                Condition::Absent | Condition::Unfinished => slot.create(record, &files),
                // A container may be using it, so it stays mounted whatever happens.
                Condition::Damaged => slot.fill(record, Stage::Refilling, &files),
                Condition::Unrecorded => backing::open_to(&slot.path, record.group)
                    .and_then(|()| slot.fill(record, Stage::Refilling, &files)),
            }
            .map(|()| true)
        })
        .await
    }

    pub async fn unpublish(&self) -> Result<(), StoreError> {
        std::mem::take(&mut *self.turn.unpublished.lock()).cancel();
        self.in_turn(|slot| slot.store.remove(&slot.target)).await
    }

    fn inspect(&self) -> Condition {
        if !self.store.backing.is_present(&self.path) {
            return Condition::Absent;
        }
        let Some(record) = self.store.records.get(&self.target) else { return Condition::Unrecorded };
        match (record.stage, files::count_present(&self.path, &record.files)) {
            (Stage::Creating, _) => Condition::Unfinished,
            (Stage::Complete, present) if present == record.files.len() => Condition::Complete,
            (_, 0) => Condition::Unrecorded,
            _ => Condition::Damaged,
        }
    }

    /// The kubelet sends no unpublish after a failed first publish, so a failure leaves nothing.
    fn create(&self, record: Record, files: &[File]) -> Result<(), StoreError> {
        self.fill(record, Stage::Creating, files).inspect_err(|_| {
            if let Err(error) = self.store.remove(&self.target) {
                tracing::warn!(%error, "a half-made volume stays until csi-node next starts");
            }
        })
    }

    fn fill(&self, mut record: Record, stage: Stage, files: &[File]) -> Result<(), StoreError> {
        record.files = files.iter().map(|file| file.name.clone()).collect();
        self.store.records.save(Record { stage, ..record.clone() })?;
        if stage == Stage::Creating {
            self.store.backing.create(&self.path, record.group)?;
        }
        files::write(&self.path, record.renewal, record.group, files)
            .map_err(StoreError::of("write to", &self.path))?;
        self.store.records.save(Record { stage: Stage::Complete, ..record })
    }

    /// Off the async threads, where a step also runs to its end if its call is cancelled.
    async fn in_turn<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let slot = self.clone();
        let done = tokio::task::spawn_blocking(move || {
            let _turn = slot.turn.working.lock();
            step(&slot)
        });
        done.await.map_err(|stopping| StoreError::of("work on", &self.path)(stopping.into()))?
    }
}
