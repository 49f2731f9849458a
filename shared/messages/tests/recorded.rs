//! Messages as each release sent them. Add a file for a new release, and never change an old one.
#![cfg(test)]

use std::fs;

use keyrail_messages::{Question, classes, issue, keytabs, listeners, reports, secrets_store};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// A neighbouring release must understand ours too, so no field may go or change its meaning.
fn is_within(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old
            .iter()
            .all(|(key, old)| new.get(key).is_some_and(|new| is_within(old, new))),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => old == new,
    }
}

fn check<M: Serialize + DeserializeOwned>(recorded: &Value) {
    for message in recorded
        .as_array()
        .filter(|messages| !messages.is_empty())
        .unwrap()
    {
        let read: M = serde_json::from_value(message.clone())
            .unwrap_or_else(|error| panic!("{message} is unreadable: {error}"));
        let written = serde_json::to_value(read).unwrap();
        assert!(is_within(message, &written), "{message} became {written}");
    }
}

fn exchange<Q: Question>(release: &Value) {
    check::<Q>(&release[Q::SERVICE.name()]["questions"]);
    check::<Q::Answer>(&release[Q::SERVICE.name()]["answers"]);
}

#[test]
fn the_messages_of_every_release_are_still_understood() {
    let releases: Vec<_> = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recorded"))
        .unwrap()
        .collect();
    assert!(!releases.is_empty());
    for file in releases {
        let release = serde_json::from_slice(&fs::read(file.unwrap().path()).unwrap()).unwrap();
        exchange::<issue::Issue>(&release);
        exchange::<listeners::AreListenersReady>(&release);
        exchange::<listeners::WhichAddresses>(&release);
        exchange::<classes::CanServe>(&release);
        exchange::<classes::WhichNodes>(&release);
        exchange::<keytabs::MakeKeytab>(&release);
        exchange::<secrets_store::SyncVolume>(&release);
        check::<secrets_store::NodeCoverage>(&release["node-coverage"]);
        check::<classes::ClassChanged>(&release["class-changed"]);
        check::<reports::ConversionState>(&release["conversion-state"]);
    }
}
