//! On a plain directory. The `socket` tests in `e2e/` cover the tmpfs.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
};

use keyrail_volume::{PodId, options::Renewal};
use tempfile::TempDir;

use super::*;
use crate::content::File;

const LAYOUTS: [Renewal; 2] = [Renewal::Restart, Renewal::InPlace];

struct Node {
    root: TempDir,
    store: Arc<Store>,
    record: Record,
    path: PathBuf,
}

impl Node {
    fn new(renewal: Renewal) -> Self {
        let root = TempDir::new().unwrap();
        let kubelet: KubeletDir = root.path().to_str().unwrap().parse().unwrap();
        let pod = PodId { namespace: "ns".parse().unwrap(), name: "web".parse().unwrap(), uid: "u1".parse().unwrap() };
        let record = Record {
            version: 1,
            boot: record::BOOT.clone(),
            stage: Stage::Creating,
            target: Target { pod: pod.uid.clone(), directory: "tls".parse().unwrap() },
            volume_id: "id".to_owned(),
            pod,
            volume: "tls".parse().unwrap(),
            group: Some(rustix::process::getegid().as_raw()),
            renewal,
            restart_at: None,
            files: Vec::new(),
        };
        let path = kubelet.path_of(&record.target);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        Self { root, store: Arc::new(Store::open(&kubelet, Backing::Disk).unwrap()), record, path }
    }

    fn slot(&self) -> Slot {
        self.store.slot(&self.record.target)
    }

    async fn publish(&self, text: &str) -> Result<bool, StoreError> {
        self.slot().publish(self.record.clone(), files(text)).await
    }

    fn restart(&mut self) {
        self.store = Arc::new(Store::open(&self.store.kubelet, Backing::Disk).unwrap());
    }

    fn read(&self) -> [String; 2] {
        ["tls.key", "certs/tls.crt"].map(|name| fs::read_to_string(self.path.join(name)).unwrap())
    }
}

fn files(text: &str) -> Vec<File> {
    ["tls.key", "certs/tls.crt"].map(|name| File::new(&name.parse().unwrap(), text)).into()
}

#[tokio::test]
async fn a_repeat_keeps_the_files_even_across_a_restart() {
    for layout in LAYOUTS {
        let mut node = Node::new(layout);
        node.publish("first").await.unwrap();
        node.restart();
        assert_eq!(node.slot().condition().await.unwrap(), Condition::Complete);
        node.publish("second").await.unwrap();
        assert_eq!(node.read(), ["first", "first"]);
        assert_eq!(node.path.join("tls.key").is_symlink(), layout == Renewal::InPlace);
        let mode = |name| fs::metadata(node.path.join(name)).unwrap().mode() & 0o7777;
        assert_eq!([".", "certs", "certs/tls.crt"].map(mode), [0o2770, 0o2775, 0o660]);
    }
}

#[tokio::test]
async fn a_volume_that_lost_a_file_gets_a_whole_new_set_and_keeps_what_the_pod_added() {
    for layout in LAYOUTS {
        let node = Node::new(layout);
        node.publish("first").await.unwrap();
        fs::remove_file(node.path.join("tls.key")).unwrap();
        fs::write(node.path.join("certs/own"), "the Pod's").unwrap();
        assert_eq!(node.slot().condition().await.unwrap(), Condition::Damaged);
        node.publish("second").await.unwrap();
        assert_eq!(node.read(), ["second", "second"]);
        assert!(node.path.join("certs/own").exists());
    }
}

#[tokio::test]
async fn a_first_publish_that_was_cut_off_is_removed_at_the_next_start() {
    let mut node = Node::new(Renewal::Restart);
    node.publish("first").await.unwrap();
    node.store.records.save(Record { stage: Stage::Creating, ..(*node.store.records()[0]).clone() }).unwrap();
    assert_eq!(node.slot().condition().await.unwrap(), Condition::Unfinished);
    node.restart();
    assert!(!node.path.exists() && node.store.records.all().is_empty());
}

#[tokio::test]
async fn a_failed_first_publish_leaves_nothing() {
    let node = Node::new(Renewal::Restart);
    let twice = files("a").into_iter().chain(files("b")).collect();
    node.slot().publish(node.record.clone(), twice).await.unwrap_err();
    assert!(!node.path.exists() && node.store.records.all().is_empty());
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
    let earlier = node.slot();
    node.slot().unpublish().await.unwrap();
    assert!(!earlier.publish(node.record.clone(), files("late")).await.unwrap());
    assert!(!node.path.exists());
    assert!(node.publish("new").await.unwrap());
}

#[tokio::test]
async fn a_volume_on_disk_is_not_kept_across_a_boot() {
    let mut node = Node::new(Renewal::Restart);
    node.record.boot = "an earlier one".to_owned();
    node.publish("stale").await.unwrap();
    node.restart();
    assert_eq!(node.slot().condition().await.unwrap(), Condition::Absent);
}
