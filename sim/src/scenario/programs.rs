//! Each kind of program under each renewal mode, through every cause that one backend has.
//!
//! The promises of each step do most of the checking: what a program holds is valid and trusted, no
//! Pod is restarted that need not be, and none leaves a gap.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use keyrail_volume::{
    duration::{HOUR, MINUTE},
    options::RenewalMode,
};

use crate::{
    api::Name,
    backend::{Backend, Source},
    cluster::{CLASS, NAMESPACES},
    machine::Role,
    workload::{Program, Workload},
    world::World,
};

const LIFETIME: Duration = HOUR.saturating_mul(2);
/// By when a program has the files of a changed source.
const SOURCE_WITHIN: Duration = MINUTE.saturating_mul(30);

pub async fn run(mut rng: Rng, backend: Backend) -> Result<World> {
    // Its CAs last so long that only the rotation below replaces one.
    let mut world = World::start(2, LIFETIME * 12, MINUTE * 5);
    world.settle().await?;
    let source = Source::start(&world.cluster, backend, LIFETIME);
    let workloads = matrix(&mut rng, backend);
    for workload in &workloads {
        source.supply(workload);
        world.deploy(workload.clone());
    }
    world.settle().await?;

    for round in 0..3 {
        pass(&mut world, LIFETIME * 2 / 3 - SOURCE_WITHIN, LIFETIME / 24).await?;
        workloads.iter().for_each(|it| source.supply(it));
        if round == 0 {
            source.change_class();
        }
        world.run_for(Duration::from_secs(5)).await?;
        // No unread swap is forgotten, and no program that reads is taken for one that does not.
        for node in world.all(Role::Node).iter().filter(|_| round == 1) {
            node.kill();
            node.start();
        }
        pass(&mut world, SOURCE_WITHIN, SOURCE_WITHIN / 10).await?;
        if backend != Backend::CertManager && (round == 0 || backend != Backend::AutoTls) {
            check_source_has_arrived(&world)?;
        }
    }
    if backend == Backend::AutoTls {
        rotate(&mut world).await?;
    }
    Ok(world)
}

fn matrix(rng: &mut Rng, backend: Backend) -> Vec<Workload> {
    use Program::{AwaitsSignal, BesideSidecar, ReadsOnce, Rereads, RereadsKey};
    let mut all = Vec::new();
    for renewal in [None, Some(RenewalMode::InPlace), Some(RenewalMode::Restart)] {
        for program in [Rereads, RereadsKey, ReadsOnce, BesideSidecar, AwaitsSignal] {
            let workload = Workload {
                backend,
                renewal,
                program,
                ..Workload::new(
                    &format!("app{}", all.len()),
                    NAMESPACES[0],
                    rng.usize(1..=2),
                    LIFETIME,
                )
            };
            // Where no restart is at stake, any read of the key counts for the program.
            let is_unseen =
                program == BesideSidecar || (program == RereadsKey && !backend.expires());
            if workload.may_be_restarted() || !is_unseen {
                all.push(workload);
            }
        }
    }
    all
}

async fn pass(world: &mut World, time: Duration, longest_skip: Duration) -> Result<()> {
    let end = world.age() + time;
    while world.age() < end {
        world.skip_quiet_time(longest_skip.min(end - world.age()));
        // For a renewal, the rule, an annotation, and a read.
        world.run_for(Duration::from_secs(3)).await?;
        world.settle().await?;
    }
    Ok(())
}

/// Each program holds what its source has now, or its owner has been told.
fn check_source_has_arrived(world: &World) -> Result<()> {
    for pod in &world.pods {
        let (workload, held) = (&pod.workload, pod.files.borrow().clone());
        let held = held.map(|it| it.contents.concat()).unwrap_or_default();
        let held = String::from_utf8_lossy(&held);
        let is_new = match workload.backend {
            Backend::AutoTls if workload.renewal == Some(RenewalMode::Restart) => {
                pod.restart_time().is_some()
            }
            Backend::AutoTls => world
                .cluster
                .trusted()
                .iter()
                .all(|it| held.contains(&it.to_pem())),
            Backend::Kerberos => held.contains("new.example.com"),
            _ => {
                let secret = Name::new("secrets", workload.namespace, &workload.name);
                let name = workload.file_names()[0];
                held.starts_with(&world.cluster.secret_text(&secret, name))
            }
        };
        let may_lag = !workload.may_be_restarted() && pod.is_reported();
        ensure!(
            is_new || may_lag,
            "{pod} holds old files in silence: {workload:?}"
        );
    }
    Ok(())
}

/// Its status must count exactly the Pods that were only warned.
async fn rotate(world: &mut World) -> Result<()> {
    let (within, stolen) = (MINUTE * 20, world.cluster.trusted()[..1].to_vec());
    world.cluster.rotate_ca(within);
    world.settle().await?;
    pass(world, within * 3 / 2, within / 20).await?;
    world.check_withdrawn(&stolen)?;
    let rotation = |world: &World| {
        let class = world
            .cluster
            .store
            .get(&Name::new("secretclasses", "", CLASS));
        class.unwrap_or_default()["status"]["rotation"].clone()
    };
    let mut lagging = world.pods.clone();
    lagging.retain(|it| it.workload.program != Program::Rereads && !it.workload.may_be_restarted());
    let mut names = Vec::from_iter(
        lagging
            .iter()
            .map(|it| format!("{}/{}", it.name.namespace, it.name.name)),
    );
    names.sort();
    let status = rotation(world);
    let is_right =
        status["phase"] == "Replacing" && status["laggingPods"] == serde_json::json!(names);
    ensure!(is_right, "{names:?} lag, and the status is {status}");
    lagging.iter().for_each(|pod| world.delete(pod));
    let is_complete = |world: &World| {
        ensure!(
            rotation(world)["phase"] == "Complete",
            "the rotation is {}",
            rotation(world)
        );
        Ok(())
    };
    world.run_until(MINUTE, is_complete).await
}
