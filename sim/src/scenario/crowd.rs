//! One tenant starts more Pods at once than the issuers can sign for before their callers give up.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use keyrail_volume::duration::{DAY, MINUTE};

use crate::{cluster::NAMESPACES, workload::Workload, world::World};

const NODES: usize = 16;
const PODS: u32 = 130;

pub async fn run(mut rng: Rng) -> Result<World> {
    let mut world = World::start(NODES, DAY, MINUTE * 5);
    let [crowded, neighbour] = NAMESPACES;
    world.deploy(Workload::new("first", neighbour, 1, DAY));
    world.settle().await?;

    let signing_time = Duration::from_millis(rng.u64(40..80));
    let audit = world.cluster.audit.clone();
    audit.charge_for_signatures(signing_time);
    let before = audit.signatures();
    world.deploy(Workload::new("crowd", crowded, PODS as usize, DAY));
    world.step().await?;
    world.deploy(Workload::new("neighbour", neighbour, 1, DAY));
    world.step().await?;

    // The time for the signatures themselves, and then for the last caller's longest back-off.
    let limit = signing_time * PODS + Duration::from_secs(10);
    let all_run = |world: &World| {
        let waiting = world.pods.iter().filter(|pod| !pod.is_serving()).count();
        ensure!(waiting == 0, "{waiting} Pods still wait");
        Ok(())
    };
    world.run_until(limit, all_run).await?;
    let signatures = audit.signatures() - before;
    ensure!(
        signatures <= PODS as usize * 11 / 10,
        "{PODS} Pods took {signatures} signatures, so the issuers sign for callers who have left"
    );
    Ok(world)
}
