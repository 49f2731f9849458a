//! How a `postgresql` is held: by a `spec.clone.cluster` that is no DNS label.
//!
//! The operator skips an invalid cluster, so none of its workers is blocked. When the cluster
//! becomes valid, the operator runs a full sync. Nothing else triggers one, and an ordinary update
//! creates no database.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const HOLD_PREFIX: &str = "held by keyrail.dev";
const WAS: &str = ", was ";

/// The fields of `spec.clone` that a hold replaces. They are saved in the placeholder name.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct CloneSource {
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    /// Removed during a hold: with a timestamp, the operator does not validate the name.
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<String>,
}

pub fn is_held(clone: &Value) -> bool {
    clone["cluster"]
        .as_str()
        .is_some_and(|cluster| cluster.starts_with(HOLD_PREFIX))
}

impl CloneSource {
    /// What the user wrote, whether or not the cluster is held.
    pub fn of(clone: &Value) -> Self {
        let text = |field: &str| clone[field].as_str().map(str::to_owned);
        let Some(rest) = clone["cluster"]
            .as_str()
            .and_then(|cluster| cluster.strip_prefix(HOLD_PREFIX))
        else {
            return Self {
                cluster: text("cluster"),
                timestamp: text("timestamp"),
            };
        };
        let kept: Self = rest
            .strip_prefix(WAS)
            .and_then(|it| serde_json::from_str(it).ok())
            .unwrap_or_default();
        Self {
            timestamp: text("timestamp").or(kept.timestamp),
            ..kept
        }
    }

    pub fn weight(&self) -> usize {
        self.cluster
            .iter()
            .chain(&self.timestamp)
            .map(String::len)
            .sum()
    }

    fn placeholder(&self) -> String {
        if *self == Self::default() {
            HOLD_PREFIX.to_owned()
        } else {
            format!("{HOLD_PREFIX}{WAS}{}", json!(self))
        }
    }

    /// A copy of `clone` with the hold applied.
    pub fn held(clone: &Value) -> Map<String, Value> {
        let mut held = clone.as_object().cloned().unwrap_or_default();
        held.remove("timestamp");
        held.insert("cluster".to_owned(), Self::of(clone).placeholder().into());
        held
    }

    /// The merge patch for `clone` that holds the cluster.
    pub fn hold_patch(&self) -> Value {
        json!({"cluster": self.placeholder(), "timestamp": null})
    }

    /// The merge patch for `clone` that releases it. The operator's CRD allows no `clone` without a
    /// `cluster`.
    pub fn release_patch(&self) -> Value {
        if self.cluster.is_some() {
            json!(self)
        } else {
            Value::Null
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*};

    use super::*;

    #[test]
    fn a_cluster_that_clones_nothing_is_left_with_no_clone() {
        let held = json!(CloneSource::held(&Value::Null));
        assert_eq!(held, json!({"cluster": "held by keyrail.dev"}));
        assert_eq!(CloneSource::of(&held).release_patch(), Value::Null);
    }

    #[test]
    fn a_timestamp_written_during_the_hold_replaces_the_kept_one() {
        let mut held = json!(CloneSource::held(
            &json!({"cluster": "old", "timestamp": "then"})
        ));
        held["timestamp"] = "now".into();
        let again = json!(CloneSource::held(&held));
        assert!(again["timestamp"].is_null());
        assert_eq!(
            CloneSource::of(&again).release_patch(),
            json!({"cluster": "old", "timestamp": "now"})
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_hold_can_be_repeated_and_gives_back_what_it_took(cluster in ".{0,20}", timestamp in option::of(".{0,20}")) {
            let clone = json!({"cluster": cluster, "timestamp": timestamp, "s3_secret_access_key": "hunter2"});
            let held = json!(CloneSource::held(&clone));
            prop_assert!(is_held(&held) && !is_held(&clone) && !held["cluster"].to_string().contains("hunter2"));
            prop_assert_eq!(&json!(CloneSource::held(&held)), &held);
            prop_assert_eq!(CloneSource::of(&held), CloneSource { cluster: Some(cluster), timestamp });
        }
    }
}
