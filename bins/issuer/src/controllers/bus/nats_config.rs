//! The NATS server's configuration. Ports and routes are left to its command line.

use keyrail_bus::Identity;
use serde_json::json;

pub const FILE: &str = "nats.conf";
pub const CLIENT_TRUST: &str = "client-ca.crt";
pub const ROUTE_TRUST: &str = "route-ca.crt";
pub const SERVER_IDENTITY: &str = "server.pem";
pub const ROUTE_IDENTITY: &str = "route.pem";

/// NATS reads JSON too. File names are relative to the server's working directory.
pub fn render() -> String {
    // An empty allow-list would allow everything.
    let only = |subjects: Vec<String>| {
        if subjects.is_empty() {
            json!({"deny": [">"]})
        } else {
            json!({"allow": subjects})
        }
    };
    let users = Identity::ALL.map(|identity| {
        let permissions = json!({"publish": only(identity.may_publish()), "subscribe": only(identity.may_subscribe())});
        json!({"user": identity.user(), "permissions": permissions})
    });
    let tls = |identity, trust, check: &str| json!({"cert_file": identity, "key_file": identity, "ca_file": trust, "timeout": 5, check: true});
    let config = json!({
            // A frozen client is dropped soon, and so stops swallowing its queue group's
            // questions.
            "ping_interval": "5s",
            "ping_max": 2,
    "max_payload": keyrail_messages::MAX_MESSAGE,
            "write_deadline": "2s",
            "tls": tls(SERVER_IDENTITY, CLIENT_TRUST, "verify_and_map"),
            "authorization": {"users": users, "timeout": 6},
            "cluster": {"name": "keyrail", "no_advertise": true, "tls": tls(ROUTE_IDENTITY, ROUTE_TRUST, "verify")},
        });
    format!("{config:#}\n")
}
