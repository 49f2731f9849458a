//! Publish and unpublish, repeated, interrupted and overlapping.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{PodSpec, audit, has_kubelet, name, text, until};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::{Value, json};
use tonic::Code;

use crate::Scene;

fn restart_times(pod: &Value) -> Vec<Timestamp> {
    let annotations = pod["metadata"]["annotations"]
        .as_object()
        .into_iter()
        .flatten();
    let ours =
        annotations.filter(|(key, _)| key.starts_with("restarter.stackable.tech/expires-at."));
    ours.map(|(_, time)| text(time).parse().unwrap()).collect()
}

pub async fn restart_time(scene: &Scene, pod: &Value) -> Timestamp {
    restart_times(
        &scene
            .sandbox
            .pods()
            .until(name(pod), "to be annotated", |pod| {
                !restart_times(pod).is_empty()
            })
            .await,
    )[0]
}

/// Whether this kernel takes the option from this user, as Linux does from 6.4.
fn can_mount_noswap() -> bool {
    let folder = tempfile::tempdir().unwrap();
    let mounted = mount(
        "trial",
        folder.path(),
        "tmpfs",
        MountFlags::empty(),
        c"noswap",
    );
    mounted.is_ok_and(|()| unmount(folder.path(), UnmountFlags::DETACH).is_ok())
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_kind_of_volume_has_its_layout_and_modes() {
    let mut scene = Scene::new().await;
    scene
        .node
        .start_driver_with(&["--volume-size-limit", "3Mi"])
        .await;
    let (inline, claim) = (
        scene.inline(&[]).await.1.publish().await,
        scene.claim(&[]).await.1.publish().await,
    );
    let chosen = scene
        .claim(&[("keyrail.dev/renewal", "in-place")])
        .await
        .1
        .publish()
        .await;
    for (volume, is_swappable) in [(&inline, true), (&claim, false), (&chosen, true)] {
        volume.check().unwrap();
        assert_eq!(volume.listing(), ["ca.crt", "tls.crt", "tls.key"]);
        assert_eq!(volume.0.join("tls.key").is_symlink(), is_swappable);
        assert_eq!((volume.mode("."), volume.mode("tls.key")), (0o2770, 0o660));
        let is_limited_tmpfs = |line: &String| {
            line.contains(" tmpfs rw,nosuid,nodev,noexec")
                && line.contains("size=3072k")
                && line.contains(",noswap") == can_mount_noswap()
        };
        assert_eq!(
            volume
                .mounts()
                .iter()
                .filter(|line| is_limited_tmpfs(line))
                .count(),
            usize::from(has_kubelet())
        );
    }
    let as_root = PodSpec::new("root")
        .with("securityContext", json!({}))
        .claim("tls", &[]);
    let volume = scene.place(as_root).await.1.publish().await;
    assert_eq!((volume.mode("."), volume.mode("tls.key")), (0o750, 0o640));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_unprivileged_driver_mounts_nothing() {
    let mut scene = Scene::new().await;
    scene.node.start_driver_with(&["--unprivileged"]).await;
    let (_, mount) = scene.claim(&[]).await;
    let volume = mount.publish().await;
    volume.check().unwrap();
    assert!(volume.mounts().is_empty());
    mount.unpublish().await;
    assert!(!volume.0.exists());
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_repeat_keeps_one_mount_the_same_files_and_the_restart_time() {
    let mut scene = Scene::new().await;
    let (pod, mount) = scene.claim(&[]).await;
    let volume = join_all([(); 4].map(|()| mount.publish())).await.remove(0);
    volume.check().unwrap();
    let (key, restart) = (volume.read("tls.key"), restart_time(&scene, &pod).await);
    assert!(
        (volume.leaf().not_after().duration_since(restart) - SignedDuration::from_hours(6))
            .abs()
            .as_secs()
            < 1
    );

    scene.node.start_driver().await;
    mount.publish().await;
    assert!(volume.read("tls.key") == key, "the key changed");
    assert_eq!(volume.mounts().len(), usize::from(has_kubelet()));
    // Annotations are written in the background, so a later Pod's shows that the first had its
    // chance.
    let (later, later_mount) = scene.claim(&[]).await;
    later_mount.publish().await;
    restart_time(&scene, &later).await;
    assert_eq!(restart_time(&scene, &pod).await, restart);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_restart_time_outlives_a_crash_before_it_was_written() {
    let mut scene = Scene::new().await;
    let pod = PodSpec::new("web").inline("first", &[]).claim("tls", &[]);
    let (pod, mount) = scene.place(pod).await;
    scene.node.mount(&pod, "first").publish().await;
    let (seen, seen_mount) = scene.claim(&[]).await;
    seen_mount.publish().await;
    restart_time(&scene, &seen).await;
    let before = restart_times(&scene.sandbox.pods().get("web").await).len();

    scene.node.api.cut();
    mount.publish().await;
    scene.node.driver_mut().kill();
    assert_eq!(
        restart_times(&scene.sandbox.pods().get("web").await).len(),
        before
    );
    scene.node.api.mend();
    scene.node.start_driver().await;
    until("the annotation", async || {
        restart_times(&scene.sandbox.pods().get("web").await).len() > before
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn unpublish_succeeds_whatever_is_there() {
    let scene = Scene::new().await;
    let (_, target) = scene.claim(&[]).await;
    let path = &target.volume.0;
    target.unpublish().await;
    fs::create_dir(path).unwrap();
    target.unpublish().await;
    target.publish().await;
    if has_kubelet() {
        mount("stacked", path, "tmpfs", MountFlags::empty(), None).unwrap();
    }
    target.unpublish().await;
    assert!(!path.exists() && target.volume.mounts().is_empty() && scene.node.records().is_empty());
    fs::remove_dir(path.parent().unwrap()).unwrap();
    target.unpublish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_wiped_or_empty_volume_is_filled_with_a_matching_set() {
    let scene = Scene::new().await;
    for (_, target) in [scene.claim(&[]).await, scene.inline(&[]).await] {
        // What a driver leaves that is killed between mounting and writing, if it keeps no
        // record.
        fs::create_dir(&target.volume.0).unwrap();
        if has_kubelet() {
            mount(
                "empty",
                &target.volume.0,
                "tmpfs",
                MountFlags::empty(),
                None,
            )
            .unwrap();
        }
        let volume = target.publish().await;
        volume.check().unwrap();
        for lost in [
            &["tls.crt"][..],
            &["tls.key"],
            &["ca.crt", "tls.crt", "tls.key"],
        ] {
            lost.iter()
                .for_each(|file| fs::remove_file(volume.0.join(file)).unwrap());
            target.publish().await.check().unwrap();
        }
        assert_eq!(volume.mounts().len(), usize::from(has_kubelet()));
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_driver_killed_amid_publishes_leaves_no_empty_success() {
    let mut scene = Scene::new().await;
    let names: Vec<_> = (0..24).map(|number| format!("v{number}")).collect();
    // With no keys to make, the time goes into mounting and writing, which is where the kill should
    // land.
    let add = |pod: PodSpec, name: &String| pod.inline(name, &[("provision-parts", "public")]);
    let pod = scene
        .sandbox
        .create(
            names
                .iter()
                .fold(PodSpec::new("web").on(&scene.node.name), add),
        )
        .await;
    let mounts: Vec<_> = names
        .iter()
        .map(|name| scene.node.mount(&pod, name))
        .collect();
    for _ in 0..3 {
        let calls: Vec<_> = mounts.iter().map(|mount| mount.begin()).collect();
        while !mounts.iter().any(|mount| mount.volume.0.exists())
            && !calls.iter().all(|call| call.is_finished())
        {
            tokio::task::yield_now().await;
        }
        scene.node.start_driver().await;
        join_all(calls).await;
        for mount in &mounts {
            assert!(
                mount
                    .publish()
                    .await
                    .read("ca.crt")
                    .ends_with("-----END CERTIFICATE-----\n")
            );
            assert_eq!(mount.volume.mounts().len(), usize::from(has_kubelet()));
            mount.unpublish().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_first_publish_that_was_cut_off_leaves_nothing_for_a_deleted_pod() {
    let mut scene = Scene::new().await;
    let (_, waiting) = scene.listening("waiting", "tls").await;
    let (half_made_pod, half_made) = scene.claim(&[]).await;
    half_made.publish().await;
    let call = waiting.begin();
    scene.node.until_calls_wait(1).await;
    assert!(scene.node.driver_mut().stop().await);
    assert_eq!(
        call.await.unwrap().unwrap_err().code(),
        Code::FailedPrecondition
    );
    // The state after a kill between the mount and the record's second write.
    let record = scene.node.records().remove(0);
    fs::write(
        &record,
        fs::read_to_string(&record)
            .unwrap()
            .replace("\"complete\"", "\"creating\""),
    )
    .unwrap();
    for pod in ["waiting", name(&half_made_pod)] {
        scene.sandbox.pods().delete_now(pod).await;
    }

    scene.node.start_driver().await;
    assert!(!waiting.volume.0.exists() && !half_made.volume.0.exists());
    assert!(half_made.volume.mounts().is_empty() && scene.node.records().is_empty());
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_target_outside_the_kubelets_directory_is_refused() {
    let scene = Scene::new().await;
    let (_, mut mount) = scene.claim(&[]).await;
    let elsewhere = tempfile::tempdir().unwrap();
    let inside = mount.request.target_path.clone();
    for target in [
        elsewhere.path().join("mount").display().to_string(),
        format!("{inside}/../../../../../../x"),
    ] {
        mount.request.target_path = target;
        let refusal = mount.try_publish().await.unwrap_err();
        assert!(
            refusal.code() == Code::InvalidArgument && refusal.message().contains("--kubelet-dir"),
            "{refusal}"
        );
    }
    assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 0);
    assert_eq!(
        scene.node.socket().metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_successor_of_the_same_name_is_another_pod() {
    let scene = Scene::new().await;
    let (_, first_mount) = scene.listening("web-0", "tls").await;
    let call = first_mount.begin();
    scene.node.until_calls_wait(1).await;
    scene.sandbox.pods().delete_now("web-0").await;
    let (second, second_mount) = scene.listening("web-0", "tls").await;
    scene
        .sandbox
        .give_addresses(&second, &["second.example"])
        .await;

    assert!(
        second_mount
            .publish()
            .await
            .names()
            .contains(&"DNS:second.example".to_owned())
    );
    // The first was deleting for an instant, which the driver may or may not have seen.
    match call.await.unwrap() {
        Ok(()) => assert!(
            !first_mount
                .volume
                .names()
                .contains(&"DNS:second.example".to_owned())
        ),
        Err(status) => assert_eq!(status.code(), Code::NotFound),
    }
    first_mount.unpublish().await;
    assert_eq!(
        first_mount.try_publish().await.unwrap_err().code(),
        Code::NotFound
    );
    restart_time(&scene, &second).await;
    assert_eq!(
        restart_times(&scene.sandbox.pods().get("web-0").await).len(),
        1
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_call_that_must_end_gives_its_cause_and_leaves_nothing() {
    let scene = Scene::new().await;
    let (_, mut mount) = scene.listening("web", "tls").await;
    mount.timeout = Duration::from_secs(8);
    let status = mount.try_publish().await.unwrap_err();
    assert!(
        status.code() == Code::FailedPrecondition
            && status.message().contains("listener volume listener"),
        "{status}"
    );
    assert!(!mount.volume.0.exists() && scene.node.records().is_empty());

    mount.timeout = Duration::from_secs(120);
    let call = mount.begin();
    scene.node.until_calls_wait(1).await;
    mount.unpublish().await;
    assert_eq!(call.await.unwrap().unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_mount_of_a_known_pod_reads_nothing_from_the_api_server() {
    let scene = Scene::new().await;
    let (pod, mount) = scene.claim(&[("scope", "node,pod")]).await;
    // Watches are in order, so whoever has served a later Pod's change knows this Pod.
    let (later, later_mount) = scene.listening("later", "tls").await;
    let call = later_mount.begin();
    scene.node.until_calls_wait(1).await;
    scene.sandbox.pods().delete(name(&later)).await;
    call.await.unwrap().unwrap();

    let mark = audit::Mark::now();
    mount.publish().await;
    restart_time(&scene, &pod).await;
    let verbs = || {
        let calls = mark.calls_from(&scene.node.name).into_iter();
        calls
            .filter(|call| call["objectRef"]["name"] == name(&pod))
            .map(|call| call["verb"].clone())
            .collect::<Vec<_>>()
    };
    until("the audit log", async || !verbs().is_empty()).await;
    assert_eq!(verbs(), ["patch"]);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_class_that_rules_out_restarts_reaches_a_mounted_volume_with_no_renewal() {
    let scene = Scene::new().await;
    let class = scene.sandbox.quick_class(json!({})).await;
    let (_, mount) = scene.inline(&[("class", &class)]).await;
    let volume = mount.publish().await;
    let first = volume.leaf().fingerprint();
    let classes = scene.sandbox.cluster.all(keyrail_e2e::kinds::CLASS);
    let in_place = json!({"spec": {"renewal": "in-place"}});
    classes.patch(&class, in_place).await;
    let knows = |path: &std::path::PathBuf| {
        fs::read_to_string(path).is_ok_and(|it| it.contains(r#""mode":"in-place""#))
    };
    until("its record to say so", async || {
        scene.node.records().iter().any(knows)
    })
    .await;
    assert_eq!(volume.leaf().fingerprint(), first);
}
