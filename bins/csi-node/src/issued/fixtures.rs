//! Times for table tests, in seconds since the epoch.

use jiff::Timestamp;
use keyrail_messages::issue::Times;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn times(restart_at: Option<i64>, renew_at: Option<i64>, expires_at: Option<i64>) -> Times {
    Times {
        restart_at: restart_at.map(at),
        renew_at: renew_at.map(at),
        expires_at: expires_at.map(at),
    }
}
