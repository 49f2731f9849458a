//! The API server is silent for several lifetimes, and one issuer has not seen the nodes' tokens or a
//! keystore's password.
//!
//! That one refuses sooner than the other can answer from its caches. No certificate may expire.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use keyrail_volume::duration::{DAY, MINUTE};

use crate::{
    cluster::NAMESPACES, fault::Fault, machine::Role, reach::Reach, workload::Workload,
    world::World,
};

const LIFETIME: Duration = MINUTE.saturating_mul(3);

pub async fn run(mut rng: Rng) -> Result<World> {
    let mut world = World::start(2, DAY, MINUTE * 5);
    let [warm, cold] = &world.all(Role::Issuer)[..] else {
        anyhow::bail!("there are not two issuers");
    };
    // So that only the warm one learns the tokens and the password.
    cold.set_bus(Reach::Refused);
    world.deploy(Workload::new("pem", NAMESPACES[0], 2, LIFETIME));
    world.deploy(Workload {
        has_keystore: true,
        ..Workload::new("java", NAMESPACES[1], 2, LIFETIME)
    });
    world.settle().await?;
    tracing::info!("only {warm:?} has signed");

    Fault::ApiServerDown(Reach::Silent)
        .begin(&mut world)
        .await?;
    cold.set_bus(Reach::Open);
    world.run_for(LIFETIME * 2).await?;
    Fault::end_all(&mut world, &mut rng).await;
    world.until_led().await?;
    world.settle().await?;
    Ok(world)
}
