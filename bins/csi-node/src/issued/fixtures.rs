//! Values for table tests. Times are in seconds since the epoch.

use jiff::Timestamp;
use keyrail_api::pod::{PodFacts, PodView};
use keyrail_messages::{
    follow::{Anchors, Trust, TrustRevision, TrustedCa},
    issue::{Signed, Times},
};
use keyrail_node::kubelet::Target;
use keyrail_volume::{DRIVER, keys, options::RenewalMode};
use serde_json::{Value, json};

use crate::volumes::{Mount, Record};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// A container that has run since second 0, and mounts the volume `tls`.
pub fn container(name: &str) -> Value {
    json!({"name": name, "volumeMounts": [{"name": "tls", "mountPath": "/tls"}]})
}

pub fn pod(containers: &[Value], options: &[(&str, &str)]) -> PodFacts {
    let options = options.iter().copied().chain([(keys::CLASS, "tls")]);
    let volume = json!({"driver": DRIVER, "volumeAttributes": Value::from_iter(options)});
    let status = |it: &Value| {
        let state = json!({"running": {"startedAt": at(0)}});
        json!({"name": it["name"], "containerID": "containerd://1", "ready": true, "state": state})
    };
    let pod = json!({
        "metadata": {"namespace": "ns", "name": "web", "uid": "u", "creationTimestamp": at(0)},
        "spec": {"containers": containers, "volumes": [{"name": "tls", "csi": volume}]},
        "status": {"containerStatuses": Vec::from_iter(containers.iter().map(status))},
    });
    serde_json::from_value::<PodView>(pod)
        .unwrap()
        .facts()
        .unwrap()
}

/// As of this second. Each CA has a name, and the seconds at which it signs and retires.
pub fn trust(as_of: i64, cas: &[(&str, i64, i64)]) -> Trust {
    let ca = |&(name, signs_from, retires): &(&str, i64, i64)| TrustedCa {
        name: name.to_owned(),
        id: name.to_owned(),
        signs_from: at(signs_from),
        retires: at(retires),
        is_forced: false,
        withdrawal: None,
    };
    Trust {
        tag: String::new(),
        revision: TrustRevision {
            digest: cas.iter().map(|(name, ..)| *name).collect(),
            as_of: at(as_of),
            ..TrustRevision::default()
        },
        anchors: Anchors::Bundle(Vec::new()),
        cas: cas.iter().map(ca).collect(),
        grace: std::time::Duration::from_secs(100),
        warnings: Vec::new(),
    }
}

/// Of the Pod's volume, whose files do not expire.
pub fn copy(mode: Option<RenewalMode>) -> Record {
    let (pod, name) = (pod(&[], &[]).id, "tls".parse().unwrap());
    let mount = Mount {
        target: Target {
            pod: pod.uid.clone(),
            directory: "tls".parse().unwrap(),
        },
        volume_id: "id".to_owned(),
        group: None,
    };
    let mut record = Record::new(&mount, &pod, &name);
    (record.mode, record.renewal) = (mode, mode.into());
    record
}

/// With a certificate from the CA `a`, which is due at 2,000 s and expires at 3,000.
pub fn signed(mode: Option<RenewalMode>) -> Record {
    let mut record = copy(mode);
    record.times = Times {
        restart_at: None,
        renew_at: Some(at(2000)),
        expires_at: Some(at(3000)),
    };
    record.revision.signed = Some(Signed {
        signer: Some("a".to_owned()),
        ..Signed::default()
    });
    record.revision.set_trust(&trust(0, &[("a", 0, 90_000)]));
    record
}
