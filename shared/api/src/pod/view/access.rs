//! Which containers cannot read their volumes' files, as far as the Pod's spec tells.

use std::collections::HashMap;

use keyrail_volume::{
    keys,
    options::{KeyAccess, Options},
};

use super::{Container, PodView};
use crate::pod::PodVolume;

impl PodView {
    pub(super) fn lockouts(&self) -> Lockouts<'_> {
        // Reversed, so that the first container overwrites later ones in the map.
        let containers = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers)
            .rev();
        let locked_out = containers.filter(|container| self.is_locked_out(container));
        locked_out
            .flat_map(|it| {
                it.volume_mounts
                    .iter()
                    .map(|mount| (&*mount.name, it.name.clone()))
            })
            .collect()
    }

    /// One that is known not to be root. A sidecar may need only the trust, so any reader will do.
    pub(super) fn keyless_container(&self, volume: &PodVolume) -> Option<String> {
        let is_set = volume.options.has(keys::KEY_MODE) || volume.options.has(keys::KEY_OWNER);
        let output = is_set
            .then(|| Options::parse(&volume.options).ok())??
            .output;
        let all = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers);
        let mut mounting = all.filter(|it| {
            it.volume_mounts
                .iter()
                .any(|it| it.name == volume.name.as_str())
        });
        let first = mounting.clone().next().filter(|_| output.private_parts)?;
        (!mounting.any(|it| self.may_read(it, output.key_access))).then(|| first.name.clone())
    }

    /// What the spec leaves to the image is taken to fit.
    fn may_read(&self, container: &Container, key: KeyAccess) -> bool {
        let (own, pod) = (&container.security_context, &self.spec.security_context);
        let (mode, owner) = (key.mode.unwrap_or(0o640), key.user.map_or(0, i64::from));
        let is_owner = match own.run_as_user.or(pod.run_as_user) {
            Some(0) => return true,
            Some(user) => user == owner,
            None if own.run_as_non_root.or(pod.run_as_non_root) == Some(true) => owner != 0,
            None => return true,
        };
        let group = key.group.map(i64::from).or(pod.fs_group).unwrap_or(0);
        let is_in_group = own
            .run_as_group
            .or(pod.run_as_group)
            .is_none_or(|it| it == group)
            || pod.fs_group == Some(group)
            || pod.supplemental_groups.contains(&group);
        let bits = [(is_owner, 0o400), (is_in_group, 0o040), (true, 0o004)];
        bits.iter()
            .any(|(applies, bit)| *applies && mode & bit != 0)
    }

    fn is_locked_out(&self, container: &Container) -> bool {
        let (own, pod) = (&container.security_context, &self.spec.security_context);
        let is_non_root = match own.run_as_user.or(pod.run_as_user) {
            Some(user) => user != 0,
            None => own.run_as_non_root.or(pod.run_as_non_root) == Some(true),
        };
        let in_root_group = own.run_as_group.or(pod.run_as_group) == Some(0)
            || pod.supplemental_groups.contains(&0);
        is_non_root && !in_root_group && pod.fs_group.is_none()
    }
}

/// For each volume, a container that mounts it and cannot read it.
pub type Lockouts<'a> = HashMap<&'a str, String>;
