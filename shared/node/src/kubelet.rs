//! The paths in the kubelet's root directory.

use std::{
    fmt, io,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use keyrail_volume::{ObjectName, Uid};
use serde::{Deserialize, Serialize};

/// The kubelet's root directory: an absolute path without `..`.
#[derive(Clone, Debug)]
pub struct KubeletDir(PathBuf);

impl FromStr for KubeletDir {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path: PathBuf = Path::new(text.trim()).components().collect();
        let is_plain =
            path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
        is_plain
            .then_some(Self(path))
            .ok_or("write an absolute path without `..`, such as `/var/lib/kubelet`")
    }
}

/// One volume of one Pod. Only such a place is ever written to or removed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    /// The Pod's UID, which is the name of its directory.
    pub pod: Uid,
    /// The name of an inline volume, or of a claim's PersistentVolume.
    pub directory: ObjectName,
}

/// A target path that is not a CSI volume's place in the kubelet's directory.
#[derive(Debug, thiserror::Error)]
#[error(
    "the target {given:?} is not a volume's directory under {}/pods: set the driver's --kubelet-dir, \
     and its host paths, to the kubelet's root directory",
    kubelet.display()
)]
pub struct ForeignTarget {
    given: String,
    kubelet: PathBuf,
}

impl KubeletDir {
    /// Parses the target path of a CSI call.
    pub fn target(&self, given: &str) -> Result<Target, ForeignTarget> {
        let parse = || {
            let inside = Path::new(given).strip_prefix(&self.0).ok()?;
            match inside
                .iter()
                .map(|part| part.to_str())
                .collect::<Option<Vec<_>>>()?
                .as_slice()
            {
                [
                    "pods",
                    pod,
                    "volumes",
                    "kubernetes.io~csi",
                    directory,
                    "mount",
                ] => Some(Target {
                    pod: pod.parse().ok()?,
                    directory: directory.parse().ok()?,
                }),
                _ => None,
            }
        };
        parse().ok_or_else(|| ForeignTarget {
            given: given.to_owned(),
            kubelet: self.0.clone(),
        })
    }

    /// Where the volume is mounted. This is the inverse of [`Self::target`].
    pub fn path_of(&self, Target { pod, directory }: &Target) -> PathBuf {
        self.volumes_of(pod).join(directory.as_str()).join("mount")
    }

    /// The directory that holds a Pod's CSI volumes, of every driver.
    pub fn volumes_of(&self, pod: &Uid) -> PathBuf {
        self.0.join(format!("pods/{pod}/volumes/kubernetes.io~csi"))
    }

    /// The directory for a driver's socket and its own files.
    pub fn plugin_dir(&self, driver: &str) -> PathBuf {
        self.0.join("plugins").join(driver)
    }

    /// The socket through which the kubelet discovers a driver.
    pub fn registration_socket(&self, driver: &str) -> PathBuf {
        self.0.join(format!("plugins_registry/{driver}-reg.sock"))
    }
}

/// Whether the disk is full or read-only, which passes when someone repairs it.
pub fn is_disk_fault(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull
            | io::ErrorKind::QuotaExceeded
            | io::ErrorKind::ReadOnlyFilesystem
    )
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.pod, self.directory)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const TARGET: &str = "/var/lib/kubelet/pods/1-a/volumes/kubernetes.io~csi/tls/mount";

    #[test]
    fn a_target_keeps_its_path_however_the_directory_was_typed() {
        for typed in [
            "/var/lib/kubelet",
            " /var/lib/kubelet/\r\n",
            "/var//lib/./kubelet",
        ] {
            let kubelet: KubeletDir = typed.parse().unwrap();
            assert_eq!(
                kubelet.path_of(&kubelet.target(TARGET).unwrap()),
                Path::new(TARGET)
            );
        }
    }

    #[test]
    fn any_other_path_is_refused_with_the_setting_to_change() {
        let kubelet: KubeletDir = "/var/lib/kubelet".parse().unwrap();
        let swaps = [
            ("kubelet", "kubelet2"),
            ("1-a", ".."),
            ("tls", ".."),
            ("/mount", ""),
            ("mount", "mount/x"),
            ("/var", "var"),
        ];
        for (part, other) in swaps {
            let refusal = kubelet.target(&TARGET.replace(part, other)).unwrap_err();
            assert!(refusal.to_string().contains("--kubelet-dir"), "{refusal}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn no_target_leads_out_of_its_pods_directory(pod in "[a1./-]{0,4}", volume in "[a1./-]{0,4}") {
            let kubelet: KubeletDir = "/k".parse().unwrap();
            if let Ok(target) = kubelet.target(&format!("/k/pods/{pod}/volumes/kubernetes.io~csi/{volume}/mount")) {
                let path = kubelet.path_of(&target);
                prop_assert!(path.iter().count() == 8 && path.iter().all(|part| part != ".."));
            }
        }
    }
}
