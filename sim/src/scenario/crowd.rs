//! One tenant starts more Pods at once than the issuer can sign for before its callers give up.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use keyrail_volume::duration::{DAY, MINUTE};

use crate::{cluster::NAMESPACES, machine::Role, workload::Workload, world::World};

const NODES: usize = 16;
const PODS: u32 = 130;

pub async fn run(mut rng: Rng) -> Result<World> {
    let mut world = World::start(NODES, DAY, MINUTE * 5);
    // A signature stops the whole simulation, so a second issuer would add load and no core.
    world.all(Role::Issuer)[1].kill();
    world.deploy(Workload::new("first", NAMESPACES[0], 1, DAY));
    world.settle().await?;

    let signing_time = Duration::from_millis(rng.u64(30..50));
    let audit = world.cluster.audit.clone();
    audit.charge_for_signatures(signing_time);
    let before = audit.signatures();
    world.deploy(Workload::new("crowd", NAMESPACES[1], PODS as usize, DAY));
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
    // Signatures delay the bus too, so a few answers arrive just late.
    ensure!(
        signatures <= PODS as usize * 5 / 4,
        "{PODS} Pods took {signatures} signatures, so the issuer signs for callers who have left"
    );
    Ok(world)
}
