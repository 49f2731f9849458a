//! A node whose disk is full or read-only. It needs root, to give csi-node's records a disk of
//! their own.

use std::{fs, io::Write};

use keyrail_e2e::{FakeNode, PodSpec, Sandbox};
use rustix::mount::{MountFlags, mount, mount_remount};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn renewals_and_deletions_go_on_with_a_warning_that_names_the_disk() {
    for (is_full, fix) in [
        (true, "Free some space on the disk"),
        (false, "Repair the disk"),
    ] {
        let sandbox = Sandbox::new().await;
        let mut node = FakeNode::without_driver(&sandbox.cluster).await;
        let disk = node.socket().with_file_name("volumes");
        fs::create_dir_all(&disk).unwrap();
        mount("disk", &disk, "tmpfs", MountFlags::empty(), c"size=64k").unwrap();
        node.start_driver().await;
        let pod = PodSpec::new("web")
            .on(&node.name)
            .inline("tls", &[("backend.autotls.cert.lifetime", "4s")]);
        let pod = sandbox.create(pod.inline("late", &[])).await;
        let mount = node.mount(&pod, "tls");
        let volume = mount.publish().await;
        if is_full {
            // A record that is being replaced takes a page for a moment, and gives one back.
            keyrail_e2e::until("the disk to be full", async || {
                let filler = fs::File::options()
                    .create(true)
                    .append(true)
                    .open(disk.join("filler"));
                let _ = filler.unwrap().write_all(&[0; 1 << 16]);
                node.driver().log().contains("NodeDiskUnwritable")
            })
            .await;
        } else {
            keyrail_e2e::eventually("a remount", async || {
                Ok(mount_remount(&disk, MountFlags::RDONLY, "")?)
            })
            .await;
        }
        sandbox
            .event(&pod, "NodeDiskUnwritable", &[disk.to_str().unwrap(), fix])
            .await;
        volume.until_renewed().await;
        let refusal = node.mount(&pod, "late").try_publish().await.unwrap_err();
        assert!(refusal.message().contains(fix), "{refusal}");
        mount.unpublish().await;
        assert!(volume.mounts().is_empty());
    }
}
