//! A CA is replaced in a hurry, while one issuer has lost the API server and knows only the old one.
//!
//! The new CA must reach every volume with no signature, and the old one must never come back.

use anyhow::{Result, ensure};
use fastrand::Rng;
use keyrail_volume::duration::{DAY, MINUTE};

use crate::{
    cluster::NAMESPACES, fault::Fault, machine::Role, reach::Reach, workload::Workload,
    world::World,
};

const PODS: usize = 6;

pub async fn run(mut rng: Rng) -> Result<World> {
    let (check_every, within) = (MINUTE / 4, MINUTE * 4);
    let mut world = World::start(2, DAY, check_every);
    world.deploy(Workload::new("pem", NAMESPACES[0], PODS - 2, DAY));
    world.deploy(Workload {
        has_keystore: true,
        ..Workload::new("java", NAMESPACES[1], 2, DAY)
    });
    world.settle().await?;
    // So that both issuers know the nodes' tokens.
    world.run_for(check_every * 4).await?;
    let lagging = world.all(Role::Issuer).swap_remove(rng.usize(..2));
    let fault = Fault::CutFromApi(lagging, Reach::Refused);
    fault.begin(&mut world).await?;
    world.run_for(MINUTE / 2).await?;
    world.until_led().await?;

    let (audit, stolen) = (world.cluster.audit.clone(), world.cluster.trusted());
    let files =
        |world: &World| Vec::from_iter(world.pods.iter().flat_map(|it| it.files.borrow().clone()));
    let (before, signatures) = (files(&world), audit.signatures());
    world.cluster.rotate_ca(within);
    world.run_for(check_every * 3).await?;
    world.settle().await?;
    ensure!(world.cluster.trusted().len() == 2, "there is no new CA");
    let after = files(&world);
    let has_changed = before
        .iter()
        .zip(&after)
        .filter(|(old, new)| old.contents != new.contents);
    ensure!(has_changed.count() == PODS, "a truststore lacks the new CA");
    ensure!(
        audit.signatures() == signatures,
        "new trust took a signature"
    );

    world.run_for(within).await?;
    let end = world.age() + check_every * 4;
    while world.age() < end {
        world.step().await?;
        world.check_withdrawn(&stolen)?;
    }
    let signatures = audit.signatures() - signatures;
    ensure!(
        signatures >= PODS,
        "only {signatures} Pods have left the old CA"
    );
    Fault::end_all(&mut world, &mut rng).await;
    world.settle().await?;
    Ok(world)
}
