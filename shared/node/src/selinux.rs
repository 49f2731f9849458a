//! The kubelet never has a read-only CSI volume relabelled. Such a folder keeps the label of the
//! kubelet's own tree, which containers may not use.

use std::path::Path;

use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

const ATTRIBUTE: &str = "security.selinux";
/// What the stock policies give the kubelet's tree. Any other type is someone's choice.
const CLOSED: [&str; 2] = ["container_var_lib_t", "var_lib_t"];

/// Lets containers use what is made in `folder` from now on. Without SELinux it does nothing.
pub fn open_to_containers(folder: &Path) {
    let mut label = [0; 256];
    let length = lgetxattr(folder, ATTRIBUTE, &mut label).unwrap_or_default();
    let Some(label) = opened(&String::from_utf8_lossy(&label[..length])) else {
        return;
    };
    if let Err(error) = lsetxattr(folder, ATTRIBUTE, label.as_bytes(), XattrFlags::REPLACE) {
        tracing::warn!(%error, folder = %folder.display(), "cannot set the SELinux label {label}");
    }
}

fn opened(label: &str) -> Option<String> {
    let mut parts = label.split(':');
    let (user, role, kind) = (parts.next()?, parts.next()?, parts.next()?);
    (CLOSED.contains(&kind)).then(|| format!("{user}:{role}:container_file_t:s0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kubelets_own_label_is_changed() {
        let open = Some("system_u:object_r:container_file_t:s0");
        for (label, expected) in [
            ("system_u:object_r:container_var_lib_t:s0\0", open),
            ("system_u:object_r:var_lib_t:s0", open),
            ("system_u:object_r:container_file_t:s0:c1,c2", None),
            ("", None),
        ] {
            assert_eq!(opened(label).as_deref(), expected, "{label}");
        }
    }
}
