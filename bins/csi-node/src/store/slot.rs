//! One target, as one call sees it. The steps of different calls take turns, and no step waits for anything else.

mod provided;

use std::{path::PathBuf, sync::Arc};

use keyrail_runtime::CancellationToken;
use keyrail_volume::file_name::FileName;
use parking_lot::Mutex;

use super::{Filling, Record, Stage, Store, StoreError, backing, files};
use crate::target::Target;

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

#[derive(Debug, PartialEq, Eq)]
pub enum Filled {
    /// With the files whose changes by the Pod are lost.
    Done {
        overwritten: Vec<FileName>,
    },
    Unpublished,
}

/// What the calls for one target share.
#[derive(Default)]
pub(super) struct Turn {
    working: Mutex<()>,
    /// Held while a provider is asked, since it may write into the volume.
    fetching: tokio::sync::Mutex<()>,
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
        Self {
            path: store.kubelet.path_of(&target),
            store,
            target,
            turn,
            unpublished,
        }
    }

    pub fn unpublished(&self) -> &CancellationToken {
        &self.unpublished
    }

    pub async fn condition(&self) -> Result<Condition, StoreError> {
        self.in_turn(|slot| Ok(slot.inspect())).await
    }

    /// Whether a container may have been given anything from it.
    pub async fn has_content(&self) -> Result<bool, StoreError> {
        self.in_turn(|slot| {
            Ok(slot.inspect() != Condition::Unfinished && files::has_any(&slot.path))
        })
        .await
    }

    /// Takes an unrecorded volume as it is, if it has all of `names`.
    pub async fn adopt(
        &self,
        mut record: Record,
        names: Vec<FileName>,
    ) -> Result<bool, StoreError> {
        self.in_turn(move |slot| {
            if slot.inspect() != Condition::Unrecorded || !files::are_filled(&slot.path, &names) {
                return Ok(false);
            }
            files::survey(&slot.path, &names, &mut record)
                .map_err(StoreError::of("read", &slot.path))?;
            slot.store
                .records
                .save(Record {
                    stage: Stage::Complete,
                    ..record
                })
                .map(|()| true)
        })
        .await
    }

    /// Makes the volume complete, unless another call has.
    pub async fn publish(&self, record: Record, filling: Filling) -> Result<Filled, StoreError> {
        self.in_turn(move |slot| match slot.inspect() {
            _ if slot.unpublished.is_cancelled() => Ok(Filled::Unpublished),
            Condition::Complete => Ok(Filled::Done {
                overwritten: Vec::new(),
            }),
            Condition::Absent | Condition::Unfinished => slot.create(record, &filling),
            // A container may be using it, so it stays mounted whatever happens.
            Condition::Damaged => slot.refill(record, &filling),
            Condition::Unrecorded => backing::open_to(&slot.path, record.group)
                .and_then(|()| slot.refill(record, &filling)),
        })
        .await
    }

    /// Replaces the files of a volume that is in use.
    pub async fn renew(&self, record: Record, filling: Filling) -> Result<Filled, StoreError> {
        self.in_turn(move |slot| {
            if slot.is_in_use() {
                slot.refill(record, &filling)
            } else {
                Ok(Filled::Unpublished)
            }
        })
        .await
    }

    /// Changes the record alone.
    pub async fn amend(
        &self,
        change: impl FnOnce(&mut Record) + Send + 'static,
    ) -> Result<(), StoreError> {
        self.in_turn(move |slot| {
            let Some(mut record) = slot
                .store
                .records
                .get(&slot.target)
                .map(Arc::unwrap_or_clone)
            else {
                return Ok(());
            };
            change(&mut record);
            slot.store.records.save(record)
        })
        .await
    }

    /// Drops the record of a volume that someone else has removed, and says whether it is gone.
    pub async fn forget_if_gone(&self) -> Result<bool, StoreError> {
        self.in_turn(|slot| {
            if slot.is_in_use() {
                Ok(false)
            } else {
                slot.store.records.forget(&slot.target).map(|()| true)
            }
        })
        .await
    }

    pub async fn unpublish(&self) -> Result<(), StoreError> {
        std::mem::take(&mut *self.turn.unpublished.lock()).cancel();
        self.in_turn(|slot| slot.store.remove(&slot.target)).await
    }

    fn is_in_use(&self) -> bool {
        self.store.records.get(&self.target).is_some() && self.store.backing.is_present(&self.path)
    }

    fn inspect(&self) -> Condition {
        if !self.store.backing.is_present(&self.path) {
            return Condition::Absent;
        }
        let Some(record) = self.store.records.get(&self.target) else {
            return Condition::Unrecorded;
        };
        match (
            record.stage,
            files::count_present(&self.path, &record.files),
        ) {
            (Stage::Creating, _) => Condition::Unfinished,
            (Stage::Complete, present) if present == record.files.len() => Condition::Complete,
            (_, 0) => Condition::Unrecorded,
            _ => Condition::Damaged,
        }
    }

    /// The kubelet sends no unpublish after a failed first publish, so a failure leaves nothing.
    fn create(&self, record: Record, filling: &Filling) -> Result<Filled, StoreError> {
        let created = self.store.records.save(Record {
            stage: Stage::Creating,
            ..record.clone()
        });
        let created = created.and_then(|()| self.store.backing.create(&self.path, record.group));
        created
            .and_then(|()| self.fill(None, record, filling))
            .inspect_err(|_| {
                if let Err(error) = self.store.remove(&self.target) {
                    tracing::warn!(%error, "a half-made volume stays until csi-node next starts");
                }
            })
    }

    fn refill(&self, record: Record, filling: &Filling) -> Result<Filled, StoreError> {
        let before = self.store.records.get(&self.target);
        self.store.records.save(Record {
            stage: Stage::Refilling,
            ..before.as_deref().unwrap_or(&record).clone()
        })?;
        self.fill(before.as_deref(), record, filling)
    }

    fn fill(
        &self,
        before: Option<&Record>,
        mut record: Record,
        filling: &Filling,
    ) -> Result<Filled, StoreError> {
        let overwritten = files::write(&self.path, filling, before, &mut record)
            .map_err(StoreError::of("write to", &self.path))?;
        self.store
            .records
            .save(Record {
                stage: Stage::Complete,
                ..record
            })
            .map(|()| Filled::Done { overwritten })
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
        done.await
            .map_err(|stopping| StoreError::of("work on", &self.path)(stopping.into()))?
    }
}
