//! The row that sets a class under Vault against one whose CA is in a Secret.

use std::time::Duration;

use keyrail_e2e::{
    FakeNode, Sandbox,
    measure::{percentile, row, timed},
    vault::Vault,
};
use serde_json::json;

use super::{SCOPE, driver::Driver};

const EACH: usize = 200;

pub async fn compare() {
    let sandbox = Sandbox::new().await;
    let vault = Vault::start(&sandbox).await;
    let in_secret = sandbox.quick_class(json!({})).await;
    let ca = json!({"secret": {"name": "roots"}, "vault": vault.spec()});
    let under_vault = sandbox.quick_class(json!({"ca": ca})).await;
    sandbox.until_class(&under_vault, "Serving").await;

    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    node.start_driver_with(&["--log-level=info", "--ready-keys=0"])
        .await;
    let driver = Driver {
        sandbox,
        node: node.name.clone(),
        kubelet: node.root.path().into(),
        socket: node.socket(),
    };
    let mounts = [
        driver.prepare(EACH, &[SCOPE, ("class", &in_secret)]).await,
        driver
            .prepare(EACH, &[SCOPE, ("class", &under_vault)])
            .await,
    ];
    let mut times = [Vec::new(), Vec::new()];
    for (round, pair) in mounts[0].iter().zip(&mounts[1]).enumerate() {
        // They take turns, and turns at going first.
        for side in [round % 2, 1 - round % 2] {
            let mount = [pair.0, pair.1][side];
            times[side].push(timed(mount.publish()).await);
            mount.unpublish().await;
        }
    }
    let figures = |times: &Vec<Duration>| [50, 99].map(|it| percentile(times.clone(), it));
    let [[floor, floor_tail], [median, tail]] = times.each_ref().map(figures);
    row(
        format_args!("One mount under Vault, ECDSA: median / 99th percentile of {EACH}"),
        format!(
            "{median:.2?} / {tail:.2?}, {:.2}×",
            median.div_duration_f64(floor)
        ),
        format!("{floor:.2?} / {floor_tail:.2?}, a CA in a Secret"),
        "1.1×",
    );
}
