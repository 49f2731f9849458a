//! The records of one driver: in memory, and as one file each.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    io::{self, ErrorKind},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use keyrail_node::kubelet::Target;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::{
    error::{Action, VolumeError},
    record::{Record, Stage},
};

pub(super) struct Records {
    directory: PathBuf,
    known: RwLock<HashMap<Target, Arc<Record>>>,
    /// The records that a full or read-only disk kept us from writing or removing, with the cause.
    faults: Mutex<HashMap<Target, (Arc<Record>, String)>>,
    changes: watch::Sender<()>,
}

impl Records {
    pub fn load(directory: PathBuf) -> Result<Self, VolumeError> {
        let listed = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)
            .and_then(|()| fs::read_dir(&directory));
        let mut known = HashMap::new();
        for path in listed
            .map_err(VolumeError::of(Action::Open, &directory))?
            .flatten()
            .map(|entry| entry.path())
        {
            match read(&path) {
                Ok(record) => drop(known.insert(record.target.clone(), Arc::new(record))),
                // As after a power cut or a rollback. The volume is then adopted from its
                // files.
                Err(error) => {
                    tracing::warn!(path = %path.display(), %error, "dropping a record that cannot be read");
                    let _ = fs::remove_file(path);
                }
            }
        }
        Ok(Self {
            directory,
            known: RwLock::new(known),
            faults: Mutex::default(),
            changes: watch::Sender::new(()),
        })
    }

    pub fn get(&self, target: &Target) -> Option<Arc<Record>> {
        self.known.read().get(target).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Record>> {
        self.known.read().values().cloned().collect()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn take_faults(&self) -> Vec<(Arc<Record>, String)> {
        self.faults.lock().drain().map(|(_, fault)| fault).collect()
    }

    /// There is no fsync, since no volume is kept across a boot.
    pub fn save(&self, record: Record) -> Result<(), VolumeError> {
        let (path, record) = (self.path_of(&record.target), Arc::new(record));
        let partial = path.with_extension("partial");
        let write = || {
            fs::write(&partial, serde_json::to_vec(&*record)?)
                .and_then(|()| fs::rename(&partial, &path))
        };
        if let Err(error) = write().map_err(VolumeError::of(Action::Write, &path)) {
            let _ = fs::remove_file(&partial);
            // A volume in use can do with the record in memory. A new one cannot: the next
            // start would remove it as unfinished.
            let is_new = [Some(record.clone()), self.get(&record.target)]
                .iter()
                .flatten()
                .any(|it| it.stage == Stage::Creating);
            if is_new {
                Err(error)
            } else {
                self.tolerate(Some(record.clone()), error)
            }?;
        }
        let is_complete = record.stage == Stage::Complete;
        self.known.write().insert(record.target.clone(), record);
        self.changes.send_if_modified(|()| is_complete);
        Ok(())
    }

    pub fn forget(&self, target: &Target) -> Result<(), VolumeError> {
        let record = self.known.write().remove(target);
        self.changes.send_replace(());
        let path = self.path_of(target);
        match fs::remove_file(&path) {
            // The next start drops the record of a volume that is gone.
            Err(error) if error.kind() != ErrorKind::NotFound => {
                self.tolerate(record, VolumeError::of(Action::Remove, &path)(error))
            }
            _ => Ok(()),
        }
    }

    /// Turns a fault of the disk into a warning.
    fn tolerate(&self, record: Option<Arc<Record>>, error: VolumeError) -> Result<(), VolumeError> {
        if !error.is_disk_fault() {
            return Err(error);
        }
        self.faults
            .lock()
            .extend(record.map(|record| (record.target.clone(), (record, error.to_string()))));
        Ok(())
    }

    /// Named by a digest, because a PersistentVolume's name alone can be as long as a file name may
    /// be.
    fn path_of(&self, target: &Target) -> PathBuf {
        let digest = aws_lc_rs::digest::digest(
            &aws_lc_rs::digest::SHA256,
            target.directory.as_str().as_bytes(),
        );
        self.directory.join(format!(
            "{}_{}.json",
            target.pod,
            hex::encode(&digest.as_ref()[..16])
        ))
    }
}

fn read(path: &Path) -> io::Result<Record> {
    if path.extension().is_none_or(|extension| extension != "json") {
        return Err(io::Error::other("it was never finished"));
    }
    Record::parse(&fs::read(path)?).map_err(io::Error::other)
}
