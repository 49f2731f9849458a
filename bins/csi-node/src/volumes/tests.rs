//! On a plain directory. The `socket` tests in `e2e/` cover the tmpfs.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::PathBuf,
    sync::Arc,
};

use keyrail_fair::Budget;
use keyrail_node::kubelet::{KubeletDir, Target};
use keyrail_volume::{DRIVER, File, PodId, file_name::FileName, options::Renewal};
use tempfile::TempDir;

use super::{record::Stage, *};

const LAYOUTS: [Renewal; 2] = [Renewal::Restart, Renewal::InPlace];

const BUDGET: u64 = 3 << 20;

struct Node {
    root: TempDir,
    volumes: Arc<Volumes>,
    record: Record,
    path: PathBuf,
}

impl Node {
    fn new(renewal: Renewal) -> Self {
        let root = TempDir::new().unwrap();
        let kubelet: KubeletDir = root.path().to_str().unwrap().parse().unwrap();
        let pod = PodId {
            namespace: "ns".parse().unwrap(),
            name: "web".parse().unwrap(),
            uid: "u1".parse().unwrap(),
        };
        let target = Target {
            pod: pod.uid.clone(),
            directory: "tls".parse().unwrap(),
        };
        let mount = Mount {
            target,
            volume_id: "id".to_owned(),
            group: Some(rustix::process::getegid().as_raw()),
        };
        let record = Record {
            renewal,
            trust: Some("same".to_owned()),
            ..Record::new(&mount, &pod, &mount.target.directory)
        };
        let path = kubelet.path_of(&record.target);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        Self {
            root,
            volumes: Arc::new(
                Volumes::open(DRIVER, &kubelet, Backing::Disk, &Budget::new(BUDGET)).unwrap(),
            ),
            record,
            path,
        }
    }

    fn handle(&self) -> VolumeHandle {
        self.volumes.handle(&self.record.target)
    }

    async fn publish(&self, text: &str) -> Result<Filled, VolumeError> {
        self.handle()
            .publish(self.record.clone(), files(text))
            .await
    }

    fn restart(&mut self) {
        self.volumes = Arc::new(
            Volumes::open(
                DRIVER,
                &self.volumes.kubelet,
                Backing::Disk,
                &Budget::new(BUDGET),
            )
            .unwrap(),
        );
    }

    fn read(&self) -> [String; 2] {
        ["tls.key", "certs/tls.crt"].map(|name| fs::read_to_string(self.path.join(name)).unwrap())
    }
}

fn files(text: &str) -> Filling {
    named(&["tls.key", "certs/tls.crt"], text)
}

fn named(names: &[&str], text: &str) -> Filling {
    Filling {
        files: names
            .iter()
            .map(|name| File::new(&name.parse().unwrap(), text))
            .collect(),
        trust_file: Some(FileName::known("truststore")),
        ..Filling::default()
    }
}

#[tokio::test]
async fn a_repeat_keeps_the_files_even_across_a_restart() {
    for layout in LAYOUTS {
        let mut node = Node::new(layout);
        node.publish("first").await.unwrap();
        node.restart();
        assert_eq!(node.handle().state().await.unwrap(), VolumeState::Complete);
        node.publish("second").await.unwrap();
        assert_eq!(node.read(), ["first", "first"]);
        assert_eq!(
            node.path.join("tls.key").is_symlink(),
            layout == Renewal::InPlace
        );
        let mode = |name| fs::metadata(node.path.join(name)).unwrap().mode() & 0o7777;
        assert_eq!(
            [".", "certs", "certs/tls.crt"].map(mode),
            [0o2770, 0o2775, 0o660]
        );
    }
}

#[tokio::test]
async fn a_volume_that_lost_a_file_gets_a_whole_new_set_and_keeps_what_the_pod_added() {
    for layout in LAYOUTS {
        let node = Node::new(layout);
        node.publish("first").await.unwrap();
        fs::remove_file(node.path.join("tls.key")).unwrap();
        fs::write(node.path.join("certs/own"), "the Pod's").unwrap();
        assert_eq!(node.handle().state().await.unwrap(), VolumeState::Damaged);
        node.publish("second").await.unwrap();
        assert_eq!(node.read(), ["second", "second"]);
        assert!(node.path.join("certs/own").exists());
    }
}

#[tokio::test]
async fn a_first_publish_that_was_cut_off_is_removed_at_the_next_start() {
    let mut node = Node::new(Renewal::Restart);
    node.publish("first").await.unwrap();
    node.volumes
        .records
        .save(Record {
            stage: Stage::Creating,
            ..(*node.volumes.records()[0]).clone()
        })
        .unwrap();
    assert_eq!(
        node.handle().state().await.unwrap(),
        VolumeState::Unfinished
    );
    node.restart();
    assert!(!node.path.exists() && node.volumes.records.all().is_empty());
}

#[tokio::test]
async fn a_failed_first_publish_leaves_nothing() {
    let node = Node::new(Renewal::Restart);
    let twice = named(&["a", "a"], "text");
    node.handle()
        .publish(node.record.clone(), twice)
        .await
        .unwrap_err();
    assert!(!node.path.exists() && node.volumes.records.all().is_empty());
}

#[tokio::test]
async fn a_link_planted_by_the_pod_never_leads_out_and_the_volume_stays() {
    for layout in LAYOUTS {
        let node = Node::new(layout);
        node.publish("first").await.unwrap();
        let outside = node.root.path().join("outside");
        fs::create_dir(&outside).unwrap();
        fs::remove_dir_all(node.path.join("certs")).unwrap();
        symlink(&outside, node.path.join("certs")).unwrap();
        node.publish("second").await.unwrap_err();
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
        assert!(node.path.join("tls.key").exists());
    }
}

#[tokio::test]
async fn an_unpublish_ends_the_publishes_before_it_but_not_those_after() {
    let node = Node::new(Renewal::Restart);
    let earlier = node.handle();
    node.handle().unpublish().await.unwrap();
    assert_eq!(
        earlier
            .publish(node.record.clone(), files("late"))
            .await
            .unwrap(),
        Filled::Unpublished
    );
    assert!(!node.path.exists());
    assert_ne!(node.publish("new").await.unwrap(), Filled::Unpublished);
}

#[tokio::test]
async fn a_volume_on_disk_is_not_kept_across_a_boot() {
    let mut node = Node::new(Renewal::Restart);
    node.record.boot = "an earlier one".to_owned();
    node.publish("stale").await.unwrap();
    node.restart();
    assert_eq!(node.handle().state().await.unwrap(), VolumeState::Absent);
}

#[tokio::test]
async fn a_renewal_carries_modes_forward_drops_old_files_and_names_what_it_overwrites() {
    for layout in LAYOUTS {
        let node = Node::new(layout);
        node.handle()
            .publish(
                node.record.clone(),
                named(&["ca.crt", "tls.key", "certs/tls.crt", "old"], "first"),
            )
            .await
            .unwrap();
        fs::set_permissions(
            node.path.join("tls.key"),
            std::os::unix::fs::PermissionsExt::from_mode(0o600),
        )
        .unwrap();
        fs::write(node.path.join("certs/tls.crt"), "the Pod's").unwrap();
        let renewed = node
            .handle()
            .renew(
                node.record.clone(),
                named(&["ca.crt", "tls.key", "certs/tls.crt"], "second"),
            )
            .await;
        assert_eq!(
            renewed.unwrap(),
            Filled::Done {
                overwritten: vec!["certs/tls.crt".parse().unwrap()]
            }
        );
        assert_eq!(node.read(), ["second", "second"]);
        assert_eq!(
            fs::metadata(node.path.join("tls.key")).unwrap().mode() & 0o777,
            0o600
        );
        assert!(fs::symlink_metadata(node.path.join("old")).is_err());
    }
}

#[tokio::test]
async fn new_trust_goes_beside_the_key_and_certificate_unless_the_pod_has_changed_those() {
    type Damage = fn(&std::path::Path) -> std::io::Result<()>;
    let cases: [(Damage, _); 5] = [
        (|_| Ok(()), Some(0)),
        (
            |volume| fs::write(volume.join("ca.crt"), "the Pod's"),
            Some(1),
        ),
        (
            |volume| fs::write(volume.join("tls.key"), "the Pod's"),
            None,
        ),
        (|volume| fs::remove_file(volume.join("certs/tls.crt")), None),
        (|volume| fs::remove_file(volume.join("..data")), None),
    ];
    let trust: keyrail_messages::follow::Trust = serde_json::from_value(serde_json::json!({
        "tag": "", "revision": {}, "anchors": {"bundle": []}, "cas": [], "warnings": [],
        "grace": {"secs": 1, "nanos": 0},
    }))
    .unwrap();
    for (damage, overwritten) in cases {
        let node = Node::new(Renewal::InPlace);
        let first = named(&["ca.crt", "tls.key", "certs/tls.crt"], "first");
        let (handle, key) = (node.handle(), node.path.join("tls.key"));
        handle.publish(node.record.clone(), first).await.unwrap();
        fs::set_permissions(&key, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        damage(&node.path).unwrap();
        let file = File::new(&FileName::known("ca.crt"), "second");
        let filled = handle.replace_trust(file, trust.clone()).await.unwrap();
        let Some(Filled::Done { overwritten: lost }) = filled else {
            assert_eq!((filled, overwritten), (None, None));
            continue;
        };
        assert_eq!(Some(lost.len()), overwritten);
        assert_eq!(node.read(), ["first", "first"]);
        let trusted = fs::read_to_string(node.path.join("..data/ca.crt")).unwrap();
        assert_eq!(
            (&*trusted, fs::metadata(key).unwrap().mode() & 0o777),
            ("second", 0o600)
        );
    }
}

#[tokio::test]
async fn a_truststore_that_the_pod_added_to_is_kept_until_the_trust_changes() {
    let mut node = Node::new(Renewal::Restart);
    let (names, path) = (["truststore", "keystore"], node.path.join("truststore"));
    node.handle()
        .publish(node.record.clone(), named(&names, "ours"))
        .await
        .unwrap();
    fs::write(&path, "ours and the Pod's").unwrap();
    for (trust, left, lost) in [
        ("same", "ours and the Pod's", 0),
        ("same", "ours and the Pod's", 0),
        ("other", "ours", 1),
    ] {
        node.record.trust = Some(trust.to_owned());
        let renewed = node
            .handle()
            .renew(node.record.clone(), named(&names, "ours"))
            .await
            .unwrap();
        assert!(matches!(renewed, Filled::Done { overwritten } if overwritten.len() == lost));
        assert_eq!(fs::read_to_string(&path).unwrap(), left);
    }
}

#[tokio::test]
async fn volumes_count_against_their_namespace_across_a_restart_until_they_are_unpublished() {
    let mut node = Node::new(Renewal::InPlace);
    let large = || named(&["large"], &"x".repeat(700 << 10));
    node.handle()
        .publish(node.record.clone(), large())
        .await
        .unwrap();
    node.restart();
    let mut second = node.record.clone();
    second.target.directory = "second".parse().unwrap();
    fs::create_dir(
        node.volumes
            .kubelet
            .path_of(&second.target)
            .parent()
            .unwrap(),
    )
    .unwrap();
    let handle = node.volumes.handle(&second.target);
    assert_eq!(
        handle
            .publish(second.clone(), large())
            .await
            .unwrap_err()
            .notice()
            .reason,
        "OverBudget"
    );
    node.handle()
        .renew(node.record.clone(), large())
        .await
        .unwrap();
    node.handle().unpublish().await.unwrap();
    handle.publish(second, large()).await.unwrap();
}

#[tokio::test]
async fn a_folder_in_place_of_a_file_fails_a_renewal_before_any_key_is_written() {
    for layout in LAYOUTS {
        let node = Node::new(layout);
        node.publish("first").await.unwrap();
        fs::remove_file(node.path.join("tls.key"))
            .and_then(|()| fs::create_dir(node.path.join("tls.key")))
            .unwrap();
        let entries = || fs::read_dir(&node.path).unwrap().count();
        let before = entries();
        let error = node
            .handle()
            .renew(node.record.clone(), files("second"))
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("made tls.key a folder"),
            "{error}"
        );
        assert_eq!(entries(), before);
    }
}

impl Node {
    /// Has a key and trust, which are renewed in place.
    async fn with_tls(text: &str) -> Self {
        let node = Self::new(Renewal::InPlace);
        node.handle()
            .publish(node.record.clone(), tls(text, text))
            .await
            .unwrap();
        node
    }

    async fn renew_tls(&self, key: &str, trust: &str) {
        self.handle()
            .renew(self.record.clone(), tls(key, trust))
            .await
            .unwrap();
    }

    /// What the record says of the key and of the trust, once it knows of all opens.
    async fn holding(&self) -> [&'static str; 2] {
        self.volumes.opened();
        self.handle().amend(|_| ()).await.unwrap();
        let record = self.volumes.record(&self.record.target).unwrap();
        Part::ALL.map(|part| {
            let read = record.holding.part(part);
            match &read.older {
                Some(older) if older.is_reread => "reread",
                _ if read.is_unopened => "unopened",
                Some(_) => "older",
                None => "current",
            }
        })
    }
}

fn tls(key: &str, trust: &str) -> Filling {
    let name = FileName::known;
    let files = vec![
        File::key(&name("tls.key"), key),
        File::new(&name("tls.crt"), key),
        File::new(&name("ca.crt"), trust),
    ];
    Filling {
        files,
        trust_file: Some(name("ca.crt")),
        ..Filling::default()
    }
}

#[tokio::test]
async fn only_the_pods_opens_of_a_key_or_of_trust_count_and_only_new_bytes_are_a_swap() {
    let node = Node::with_tls("1").await;
    fs::metadata(node.path.join("tls.key")).unwrap();
    fs::read(node.path.join("tls.crt")).unwrap();
    node.handle().state().await.unwrap();
    node.renew_tls("1", "1").await;
    assert_eq!(node.holding().await, ["unopened", "unopened"]);

    // Nobody has looked between the open and the swap.
    for name in ["tls.key", "ca.crt"].repeat(20_000) {
        fs::File::open(node.path.join(name)).unwrap();
    }
    node.renew_tls("2", "1").await;
    assert_eq!(node.holding().await, ["older", "current"]);
    fs::read(node.path.join("tls.key")).unwrap();
    assert_eq!(node.holding().await, ["reread", "current"]);
}

#[tokio::test]
async fn new_trust_leaves_the_key_unopened_and_watched() {
    let node = Node::with_tls("1").await;
    let trust = File::new(&FileName::known("ca.crt"), "2");
    let news = crate::issued::fixtures::trust(0, &[]);
    node.handle()
        .replace_trust(trust, news)
        .await
        .unwrap()
        .unwrap();
    assert_eq!(node.holding().await, ["unopened", "unopened"]);
    assert_eq!(fs::read_to_string(node.path.join("tls.key")).unwrap(), "1");
    assert_eq!(node.holding().await, ["current", "unopened"]);
}

#[tokio::test]
async fn a_restart_forgets_no_unread_swap_and_takes_an_unseen_start_for_a_read() {
    let mut unseen = Node::with_tls("1").await;
    unseen.restart();
    assert_eq!(unseen.holding().await, ["current", "current"]);

    let mut node = Node::with_tls("1").await;
    fs::read(node.path.join("tls.key")).unwrap();
    node.renew_tls("2", "1").await;
    node.restart();
    assert_eq!(node.holding().await, ["older", "unopened"]);
    fs::read(node.path.join("tls.key")).unwrap();
    assert_eq!(node.holding().await, ["reread", "unopened"]);
}

#[tokio::test]
async fn an_open_of_the_trust_alone_shows_a_start_only_in_a_ready_pod() {
    for (was_ready, key) in [(false, "current"), (true, "unopened")] {
        let mut node = Node::with_tls("1").await;
        fs::read(node.path.join("ca.crt")).unwrap();
        node.volumes.opened();
        let note = move |it: &mut Record| it.holding.was_ready = was_ready;
        node.handle().amend(note).await.unwrap();
        node.restart();
        assert_eq!(node.holding().await, [key, "current"]);
    }
}

#[tokio::test]
async fn any_file_of_a_copy_may_have_the_key() {
    for (more, opened, key) in [
        (1, false, "unopened"),
        (1, true, "current"),
        (9, false, "current"),
    ] {
        let (node, mut copy) = (Node::new(Renewal::InPlace), tls("1", "1"));
        let file = |number| File::new(&format!("{number}.jks").parse().unwrap(), "1");
        copy.files.extend((0..more).map(file));
        node.handle()
            .publish(node.record.clone(), copy)
            .await
            .unwrap();
        if opened {
            fs::read(node.path.join("0.jks")).unwrap();
        }
        assert_eq!(node.holding().await, [key, "unopened"], "{more}");
    }
}

#[tokio::test]
async fn a_swap_that_was_cut_off_before_its_record_is_not_lost() {
    let node = Node::with_tls("1").await;
    fs::read(node.path.join("tls.key")).unwrap();
    node.holding().await;
    let before = node.volumes.record(&node.record.target).unwrap();
    node.renew_tls("2", "1").await;
    let cut_off = move |it: &mut Record| {
        *it = Record {
            stage: Stage::Refilling,
            ..(*before).clone()
        }
    };
    node.handle().amend(cut_off).await.unwrap();
    node.renew_tls("2", "1").await;
    assert_eq!(node.holding().await[0], "older");
}
