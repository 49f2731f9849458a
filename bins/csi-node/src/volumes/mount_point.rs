use std::{fs, os::unix::fs::MetadataExt, path::Path};

pub fn is_mount_point(path: &Path) -> bool {
    let device = |path: &Path| {
        fs::symlink_metadata(path)
            .ok()
            .map(|metadata| metadata.dev())
    };
    device(path)
        .zip(path.parent().and_then(device))
        .is_some_and(|(own, parents)| own != parents)
}
