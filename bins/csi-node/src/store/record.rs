//! What csi-node remembers of each volume: a small JSON file on the host, out of the Pod's reach.
//!
//! A record holds no secret. Later releases may only add optional fields to it.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    io::{self, ErrorKind},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use jiff::Timestamp;
use keyrail_bus::issue::{Revision, Times};
use keyrail_volume::{ObjectName, PodId, options::Renewal};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{StoreError, files::Written};
use crate::{request::Request, target::Target};

const VERSION: u32 = 1;

pub(super) static BOOT: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .to_owned()
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Stage {
    /// The first publish is under way.
    Creating,
    /// Files of a volume in use are being replaced, and may not match each other.
    Refilling,
    Complete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub(super) version: u32,
    pub(super) stage: Stage,
    /// The boot of the machine in which it was written.
    pub(super) boot: String,
    pub target: Target,
    pub volume_id: String,
    pub pod: PodId,
    pub volume: ObjectName,
    pub group: Option<u32>,
    pub renewal: Renewal,
    #[serde(flatten)]
    pub times: Times,
    pub revision: Revision,
    pub certificate: Option<keyrail_api::summary::CertificateSummary>,
    /// Stands for what the first file trusts.
    pub trust: Option<String>,
    /// When its mount ended, if that had to wait.
    pub waited_until: Option<Timestamp>,
    pub(super) files: Vec<Written>,
    /// For a volume from an outside store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fetch: Option<Fetch>,
}

/// The last time that a provider gave a volume's content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Fetch {
    pub at: Timestamp,
    /// The refresh annotations of the Pod and of the class, as they were then.
    pub asked: [Option<String>; 2],
    /// The version of each object, by its id.
    pub objects: std::collections::BTreeMap<String, String>,
    /// The files have changed, and their Secrets have not followed yet.
    pub is_unsynced: bool,
    /// The Secrets that were refused when they should have followed, and are still owed these files.
    pub owed: Vec<ObjectName>,
}

impl Record {
    /// False when a write was cut off, and the files may not match each other.
    pub fn is_whole(&self) -> bool {
        self.stage == Stage::Complete
    }

    pub fn new(request: &Request, volume: &ObjectName) -> Self {
        Self {
            version: VERSION,
            stage: Stage::Creating,
            boot: BOOT.clone(),
            target: request.target.clone(),
            volume_id: request.volume_id.clone(),
            pod: request.pod.clone(),
            volume: volume.clone(),
            group: request.group,
            renewal: Renewal::Restart,
            times: Times::default(),
            revision: Revision::default(),
            certificate: None,
            trust: None,
            waited_until: None,
            files: Vec::new(),
            fetch: None,
        }
    }
}

pub(super) struct Records {
    directory: PathBuf,
    known: RwLock<HashMap<Target, Arc<Record>>>,
    changes: watch::Sender<()>,
}

impl Records {
    pub fn load(directory: PathBuf) -> Result<Self, StoreError> {
        let listed = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)
            .and_then(|()| fs::read_dir(&directory));
        let mut known = HashMap::new();
        for path in listed
            .map_err(StoreError::of("open", &directory))?
            .flatten()
            .map(|entry| entry.path())
        {
            match read(&path) {
                Ok(record) => drop(known.insert(record.target.clone(), Arc::new(record))),
                // As after a power cut. The volume is then judged by its files.
                Err(error) => {
                    tracing::warn!(path = %path.display(), %error, "dropping a record that cannot be read");
                    let _ = fs::remove_file(path);
                }
            }
        }
        Ok(Self {
            directory,
            known: RwLock::new(known),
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

    /// Not synced: no volume is kept across a boot.
    pub fn save(&self, record: Record) -> Result<(), StoreError> {
        let path = self.path_of(&record.target);
        let partial = path.with_extension("partial");
        let write = || {
            fs::write(&partial, serde_json::to_vec(&record)?)
                .and_then(|()| fs::rename(&partial, &path))
        };
        write().map_err(StoreError::of("write", &path))?;
        let is_news = record.stage == Stage::Complete;
        self.known
            .write()
            .insert(record.target.clone(), Arc::new(record));
        self.changes.send_if_modified(|()| is_news);
        Ok(())
    }

    pub fn forget(&self, target: &Target) -> Result<(), StoreError> {
        self.known.write().remove(target);
        self.changes.send_replace(());
        let path = self.path_of(target);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(StoreError::of("remove", &path)(error))
            }
            _ => Ok(()),
        }
    }

    /// Named by a digest, because a PersistentVolume's name alone can be as long as a file name may be.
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
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
