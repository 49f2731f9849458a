//! What classes cost the issuers while nothing uses them.

use std::time::Duration;

use futures::future::join_all;
use keyrail_e2e::{
    Sandbox,
    measure::{CpuTimes, row, until_idle},
};
use serde_json::json;

const CLASSES: usize = 200;
/// Long enough that the ticks of `/proc`, at 10 ms each, tell 1 millicore from 2.
const WINDOW: Duration = Duration::from_secs(60);

pub async fn measure() {
    let with_one = issuers_millicores().await;
    let sandbox = Sandbox::new().await;
    join_all((0..CLASSES).map(async |number| {
        let secret = json!({"ca": {"secret": {"name": format!("ca-{number}")}}});
        let class = sandbox.quick_class(secret).await;
        sandbox.until_class(&class, "Serving").await;
    }))
    .await;
    row(
        format_args!("The issuers' millicores with {CLASSES} idle classes"),
        format!("{:.1}", issuers_millicores().await),
        format!("{with_one:.1} with one class"),
        "twice that",
    );
}

async fn issuers_millicores() -> f64 {
    until_idle().await;
    let [cores] = CpuTimes::cores(["issuer"], WINDOW).await;
    cores * 1000.0
}
