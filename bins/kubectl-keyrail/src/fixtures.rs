//! Objects for the tests of the verdicts, which need no cluster.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// So many seconds from [`NOW`].
pub fn at(seconds: i64) -> Timestamp {
    NOW + jiff::SignedDuration::from_secs(seconds)
}

pub fn object<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}
