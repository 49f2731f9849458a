//! Values for this crate's tests.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_messages::{
    follow::{Anchors, Trust, TrustRevision, TrustedCa, Use},
    issue::{Revision, Signed},
};
use serde_json::json;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn volume(class: &str, namespace: &str, name: &str) -> Use {
    let pod = json!({"namespace": namespace, "name": "web", "uid": "1"});
    serde_json::from_value(json!({"class": class, "pod": pod, "volume": name})).unwrap()
}

/// Made from this version of a CA Secret. Each CA has a name, and the seconds at which it signs and
/// retires.
pub fn trust(version: u64, cas: &[(&str, i64, i64)]) -> Trust {
    let ca = |&(name, signs_from, retires): &(&str, i64, i64)| TrustedCa {
        name: name.to_owned(),
        id: name.to_owned(),
        signs_from: at(signs_from),
        retires: at(retires),
        is_forced: false,
        withdrawal: None,
    };
    Trust {
        tag: format!("{cas:?}"),
        revision: TrustRevision {
            digest: cas.iter().map(|(name, ..)| *name).collect(),
            versions: [("ca".to_owned(), version)].into(),
            as_of: at(0),
            ..TrustRevision::default()
        },
        anchors: Anchors::Bundle(Vec::new()),
        cas: cas.iter().map(ca).collect(),
        grace: Duration::from_secs(20),
        warnings: Vec::new(),
    }
}

/// Of a certificate that `signer` has signed from the sources "1", beside `trust`.
pub fn signed(signer: &str, trust: &Trust) -> Revision {
    let mut revision = Revision {
        sources: Some("1".to_owned()),
        signed: Some(Signed {
            signer: Some(signer.to_owned()),
            ..Signed::default()
        }),
        ..Revision::default()
    };
    revision.set_trust(trust);
    revision
}
