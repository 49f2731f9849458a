//! Tells by paths whether a process is in a container of a Pod. These are pure rules.
//!
//! The container's ID comes from the Pod's status, which may be forged. So the Pod's UID must be seen
//! too, in something that the kubelet made.

/// Shorter than any runtime's IDs. It keeps a forged one from matching a cgroup such as `system`.
const SHORTEST_ID: usize = 32;

/// One run of one container.
pub struct Wanted<'a> {
    pub pod_uid: &'a str,
    pub name: &'a str,
    pub id: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Membership {
    Outside,
    /// In a container of that ID, under no Pod's cgroup, as with `cgroupsPerQOS: false`.
    Unproven,
    Inside,
}

impl Wanted<'_> {
    /// Judges one path of `/proc/<pid>/cgroup`, which has the same form in versions 1 and 2.
    pub fn membership(&self, cgroup: &str) -> Membership {
        // With the systemd driver, runc may write `<slice>:<prefix>:<ID>`.
        let mut parts = cgroup.split(['/', ':']);
        let Some(position) = parts.clone().position(|part| self.is_container(part)) else {
            return Membership::Outside;
        };
        // The first, since a container can name the cgroups below its own.
        match parts.by_ref().take(position).find_map(pod_uid) {
            None => Membership::Unproven,
            Some(uid) if uid == self.pod_uid => Membership::Inside,
            Some(_) => Membership::Outside,
        }
    }

    /// Whether a mount of this source is the termination log, which the kubelet makes for the
    /// container in its Pod's directory.
    pub fn is_own_mount(&self, source: &str) -> bool {
        let parts: Vec<_> = source.rsplit('/').skip(1).take(3).collect();
        parts == [self.name, "containers", self.pod_uid]
    }

    fn is_container(&self, part: &str) -> bool {
        let prefix = part.trim_end_matches(".scope").strip_suffix(self.id);
        // CRI-O's monitor has a cgroup with the container's ID, and is no part of the container.
        self.id.len() >= SHORTEST_ID
            && prefix
                .is_some_and(|it| it.is_empty() || (it.ends_with('-') && !it.contains("conmon")))
    }
}

/// From `pod<UID>`, or from systemd's `kubepods-burstable-pod<UID with _>.slice`.
fn pod_uid(part: &str) -> Option<String> {
    let uid = match part.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1,
        None => part.strip_prefix("pod")?,
    };
    let is_uid = uid.len() >= SHORTEST_ID
        && uid
            .chars()
            .all(|c| c.is_ascii_hexdigit() || "-_".contains(c));
    is_uid.then(|| uid.replace('_', "-"))
}

#[cfg(test)]
mod tests {
    use super::{Membership::*, *};

    const UID: &str = "0b5c7e52-1111-4222-8333-444455556666";
    const OTHER_UID: &str = "ffffffff-1111-4222-8333-444455556666";

    fn membership(id: &str, cgroup: &str) -> Membership {
        let cgroup = cgroup
            .replace("$ID", &"c".repeat(64))
            .replace("$OTHER_ID", &"d".repeat(64))
            .replace("$UID", UID)
            .replace("$OTHER_UID", OTHER_UID)
            .replace("$U_I_D", &UID.replace('-', "_"));
        Wanted {
            pod_uid: UID,
            name: "app",
            id,
        }
        .membership(&cgroup)
    }

    #[test]
    fn a_process_is_inside_only_with_the_containers_id_under_the_pods_uid() {
        let slice = "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod$U_I_D.slice";
        for (cgroup, expected) in [
            ("/kubepods/burstable/pod$UID/$ID", Inside),
            ("/kubepods/pod$UID/crio-$ID", Inside),
            ("/../../pod$UID/$ID", Inside),
            ("/docker/$OTHER_ID/kubepods/pod$UID/$ID", Inside),
            (
                "/system.slice/containerd.service/kubepods-pod$U_I_D.slice:cri-containerd:$ID",
                Inside,
            ),
            (&format!("{slice}/cri-containerd-$ID.scope"), Inside),
            (&format!("{slice}/docker-$ID.scope/init.scope"), Inside),
            (&format!("{slice}/crio-$ID.scope/container"), Inside),
            ("/k8s.io/$ID", Unproven),
            (&format!("{slice}/crio-conmon-$ID.scope"), Outside),
            ("/kubepods/pod$UID/$OTHER_ID", Outside),
            ("/kubepods/pod$UID/f$ID", Outside),
            ("/kubepods/pod$OTHER_UID/$ID", Outside),
            ("/kubepods/pod$OTHER_UID/$OTHER_ID/pod$UID/$ID", Outside),
            ("/", Outside),
        ] {
            assert_eq!(membership(&"c".repeat(64), cgroup), expected, "{cgroup}");
        }
    }

    #[test]
    fn a_short_id_matches_nothing() {
        for id in ["", "system", "c"] {
            assert_eq!(membership(id, "/kubepods/pod$UID/system/c/"), Outside);
        }
    }

    #[test]
    fn only_the_containers_own_termination_log_proves_its_pod() {
        let wanted = Wanted {
            pod_uid: UID,
            name: "app",
            id: "",
        };
        for (source, is_own) in [
            (
                format!("/var/lib/kubelet/pods/{UID}/containers/app/9a1b"),
                true,
            ),
            (format!("/{UID}/containers/app/9a1b"), true),
            (format!("/pods/{UID}/containers/sidecar/9a1b"), false),
            (format!("/pods/{OTHER_UID}/containers/app/9a1b"), false),
            (format!("/pods/{UID}"), false),
        ] {
            assert_eq!(wanted.is_own_mount(&source), is_own, "{source}");
        }
    }
}
