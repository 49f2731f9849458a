//! An issuer starts while one class's CA is slow to read.
//!
//! A rollout stops the old replica once the new one is ready, so a ready issuer must answer.

use anyhow::{Result, ensure};
use keyrail_bus::Identity;
use keyrail_volume::duration::{DAY, MINUTE};
use serde_json::json;

use crate::{api::SLOW_OBJECT, cluster::SYSTEM, machine::Role, world::World};

pub async fn run() -> Result<World> {
    let mut world = World::start(1, DAY, MINUTE * 5);
    world.settle().await?;
    let issuers = world.all(Role::Issuer);
    issuers.iter().for_each(|issuer| issuer.kill());
    let ca = json!({"secret": {"name": SLOW_OBJECT, "namespace": SYSTEM}});
    let class = json!({"spec": {"backend": {"autoTls": {"ca": ca}}}});
    world.cluster.create("secretclasses", "", "other", class);

    issuers[0].start();
    let is_ready = |_: &World| {
        ensure!(issuers[0].is_ready(), "the issuer is not ready");
        Ok(())
    };
    world.run_until(MINUTE, is_ready).await?;
    ensure!(
        world.cluster.nats.reaches(Identity::Issuer),
        "the issuer is ready, and takes no questions"
    );
    Ok(world)
}
