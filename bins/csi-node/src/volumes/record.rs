//! What csi-node remembers of each volume: a small JSON file on the host, out of the Pod's reach.
//!
//! A record holds no secret. Later releases may only add optional fields to it.

use std::{fs, sync::LazyLock};

use jiff::Timestamp;
use keyrail_messages::issue::{Revision, Times};
use keyrail_node::kubelet::Target;
use keyrail_volume::{
    ObjectName, PodId,
    file_name::FileName,
    options::{Renewal, RenewalMode},
};
use serde::{Deserialize, Serialize};

use super::{holding::Holding, swap::Swap, written::Written};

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
    /// The kernel's boot ID when the record was written.
    pub(super) boot: String,
    pub target: Target,
    pub volume_id: String,
    pub pod: PodId,
    pub volume: ObjectName,
    pub group: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<ObjectName>,
    pub renewal: Renewal,
    /// `None` for a claim's default, and until an issuer has said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<RenewalMode>,
    #[serde(flatten)]
    pub times: Times,
    pub revision: Revision,
    pub certificate: Option<keyrail_api::summary::CertificateSummary>,
    /// The fingerprints of the CAs in its trust file, so that a renewal can tell whether that file
    /// would change.
    pub trust: Option<String>,
    /// When its mount ended, if that had to wait.
    pub waited_until: Option<Timestamp>,
    pub(super) files: Vec<Written>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swap: Option<Swap>,
    #[serde(default, skip_serializing_if = "Holding::is_default")]
    pub holding: Holding,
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
    /// The files have changed, and their Secrets have not been updated yet.
    pub is_unsynced: bool,
    /// The Secrets whose update to these files was refused, and which still need it.
    pub owed: Vec<ObjectName>,
    /// A change can be taken for real: the store has given the same files twice in a row, or someone
    /// has asked for a refresh.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_settled: bool,
}

/// A volume as the kubelet knows it.
pub struct Mount {
    pub target: Target,
    pub volume_id: String,
    pub group: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum BadRecord {
    #[error("it has version {0}, and this release reads version {VERSION}")]
    Version(u32),
    #[error(transparent)]
    Malformed(#[from] serde_json::Error),
}

impl Record {
    /// False when a write was cut off, and the files may not match each other.
    pub fn is_whole(&self) -> bool {
        self.stage == Stage::Complete
    }

    /// When the certificate in its files expires. Trust alone has a schedule, and no expiry.
    pub fn expiry(&self) -> Option<Timestamp> {
        let is_public = self.revision.signed.is_some() && self.revision.signer().is_none();
        self.times.expires_at.filter(|_| !is_public)
    }

    /// When the certificate that its program holds expires.
    pub fn held_expiry(&self) -> Option<Timestamp> {
        let older = self.holding.key.older.as_ref();
        older.map_or(self.expiry(), |it| it.expires_at)
    }

    /// When its Pod is to be replaced.
    pub fn restart_at(&self) -> Option<Timestamp> {
        let deadline = self.holding.deadline.filter(|it| it.restarts);
        let times = [self.times.restart_at, deadline.map(|it| it.act_at)];
        times.into_iter().flatten().min()
    }

    pub fn file_names(&self) -> impl Iterator<Item = &FileName> {
        self.files.iter().map(|file| &file.name)
    }

    /// Reads a stored record. One of another version is never guessed at, since its fields may mean
    /// other things.
    pub(super) fn parse(json: &[u8]) -> Result<Self, BadRecord> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_slice::<Versioned>(json)?.version {
            VERSION => Ok(serde_json::from_slice(json)?),
            other => Err(BadRecord::Version(other)),
        }
    }

    pub fn new(mount: &Mount, pod: &PodId, volume: &ObjectName) -> Self {
        Self {
            version: VERSION,
            stage: Stage::Creating,
            boot: BOOT.clone(),
            target: mount.target.clone(),
            volume_id: mount.volume_id.clone(),
            pod: pod.clone(),
            volume: volume.clone(),
            group: mount.group,
            class: None,
            renewal: Renewal::Restart,
            mode: None,
            times: Times::default(),
            revision: Revision::default(),
            certificate: None,
            trust: None,
            waited_until: None,
            files: Vec::new(),
            swap: None,
            holding: Holding::default(),
            fetch: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// As the first release wrote it. Never change it: the types that it embeds also travel on the
    /// bus.
    fn version_1() -> Value {
        json!({
            "version": 1, "stage": "complete", "boot": "b",
            "target": {"pod": "u1", "directory": "pvc-1"}, "volumeId": "id",
            "pod": {"namespace": "ns", "name": "web", "uid": "u1"}, "volume": "tls",
            "group": 1000, "renewal": "in-place",
            "restartAt": null, "renewAt": "2026-01-01T16:00:00Z", "expiresAt": "2026-01-02T00:00:00Z",
            "revision": {"digest": "d", "authorities": ["a"]},
            "certificate": {"names": ["web"], "issuer": "CN=ca", "expiresAt": "2026-01-02T00:00:00Z"},
            "trust": "t", "waitedUntil": "2026-01-01T00:00:00Z",
            "files": [{"name": "ca.crt", "stamp": [1100, 1767225600, 5]}],
            "fetch": {
                "at": "2026-01-01T00:00:00Z", "asked": ["1", null], "objects": {"password": "5"},
                "isUnsynced": true, "owed": ["db"],
            },
        })
    }

    #[test]
    fn a_record_of_version_1_is_read_and_written_whole() {
        assert_eq!(
            json!(Record::parse(version_1().to_string().as_bytes()).unwrap()),
            version_1()
        );
    }

    #[test]
    fn a_new_field_is_ignored_and_a_new_version_is_named() {
        let mut record = version_1();
        record["addedLater"] = true.into();
        Record::parse(record.to_string().as_bytes()).unwrap();
        record["version"] = 2.into();
        assert!(matches!(
            Record::parse(record.to_string().as_bytes()),
            Err(BadRecord::Version(2))
        ));
    }
}
