//! Days or weeks in a cluster's life: renewals, restarts and CA rotations, with faults in between.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use jiff::Timestamp;
use keyrail_pki::Certificate;
use keyrail_runtime::clock::{self, Simulated};
use keyrail_volume::{
    duration::{DAY, HOUR, MINUTE},
    options::RenewalMode,
};

use super::stolen_node;
use crate::{
    cluster::NAMESPACES,
    fault::Fault,
    machine::Role,
    promises::{self, Excuses},
    workload::{Program, Workload},
    world::World,
};

/// A skip is at most this part of a certificate's lifetime, or of a hurried rotation.
const SKIPS: u32 = 8;
const LONGEST_FAULT: Duration = Duration::from_secs(25);
/// For csi-node to look at its files.
const EXPIRY_IS_REPORTED_WITHIN: Duration = Duration::from_secs(5);
/// After an outage: for a Lease to expire, a new CA to be made, and a back-off to end.
const RENEWALS_RESUME_WITHIN: Duration = MINUTE;

struct Calendar {
    world: World,
    rng: Rng,
    /// Of the longest certificates.
    lifetime: Duration,
    rotation: Option<HurriedRotation>,
}

struct HurriedRotation {
    stolen: Vec<Certificate>,
    within: Duration,
    ends: Timestamp,
}

/// A few Pods, from before the first CA gets its successor until it has retired.
pub async fn days(mut rng: Rng) -> Result<World> {
    let lifetime = [HOUR * 4, HOUR * 12, DAY][rng.usize(..3)];
    // Mostly short, because a node's next question has to be waited for after many faults.
    let check_every = if rng.u8(..20) == 0 {
        MINUTE * 5
    } else {
        MINUTE / 2
    };
    let mut world = World::start(2, lifetime, check_every);
    world.settle().await?;
    world.begin_later(lifetime * 5 / 2);
    Calendar::new(world, rng, lifetime)
        .run(2, lifetime * 15 / 4, 2)
        .await
}

/// Many Pods on many nodes, through three generations of CAs.
pub async fn weeks(rng: Rng) -> Result<World> {
    let lifetime = DAY * 4;
    let world = World::start(10, lifetime, MINUTE * 5);
    Calendar::new(world, rng, lifetime)
        .run(16, DAY * 42, 5)
        .await
}

impl Calendar {
    fn new(world: World, rng: Rng, lifetime: Duration) -> Self {
        Self {
            world,
            rng,
            lifetime,
            rotation: None,
        }
    }

    async fn run(mut self, workloads: usize, time: Duration, incidents: usize) -> Result<World> {
        for number in 0..workloads {
            let (name, namespace) = (format!("app{number}"), NAMESPACES[number % 2]);
            let mut workload =
                Workload::new(&name, namespace, self.rng.usize(1..=2), self.lifetime);
            if number % 4 == 1 {
                (workload.renewal, workload.program) =
                    (Some(RenewalMode::Restart), Program::ReadsOnce);
                workload.replicas += 1;
            }
            self.world.deploy(workload);
        }
        self.world.settle().await?;
        stolen_node::try_neighbours(&self.world).await?;
        let mut times: Vec<_> = (0..incidents)
            .map(|_| time.mul_f64(self.rng.f64()))
            .collect();
        times.sort();
        for time in times {
            self.pass_until(time).await?;
            match self.rng.u8(..8) {
                0 if self.rotation.is_none() => self.long_outage().await?,
                _ => self.incident().await?,
            }
        }
        self.pass_until(time).await?;
        while self.rotation.is_some() {
            self.pass_until(self.world.age() + MINUTE).await?;
        }
        Ok(self.world)
    }

    async fn pass_until(&mut self, age: Duration) -> Result<()> {
        while self.world.age() < age {
            self.skip();
            self.world.settle().await?;
            if let Some(rotation) = self.rotation.take_if(|it| it.ends < clock::now()) {
                self.world.check_withdrawn(&rotation.stolen)?;
            }
        }
        Ok(())
    }

    fn skip(&self) {
        let within = self.rotation.as_ref().map_or(self.lifetime, |it| it.within);
        self.world.skip_quiet_time(within / SKIPS);
    }

    /// One or two faults, during which work falls due, Pods are deleted, and a CA may be stolen.
    async fn incident(&mut self) -> Result<()> {
        let trusted = self.world.cluster.trusted();
        for _ in 0..self.rng.u8(1..=2) {
            Fault::any(&self.world, &mut self.rng)
                .begin(&mut self.world)
                .await?;
        }
        self.skip();
        if self.rotation.is_none() && self.world.is_api_up && self.rng.u8(..4) == 0 {
            self.hurry_rotation();
        }
        let length = LONGEST_FAULT.mul_f64(self.rng.f64());
        for _ in 0..2 {
            self.delete_a_pod();
            self.world.run_for(length / 2).await?;
        }
        Fault::end_all(&mut self.world, &mut self.rng).await;
        self.recover(&trusted, length).await
    }

    /// Nothing is signed for up to ten lifetimes, which is longer than a CA lasts.
    async fn long_outage(&mut self) -> Result<()> {
        let trusted = self.world.cluster.trusted();
        let length = self.lifetime.mul_f64(self.rng.f64().powi(3) * 10.0);
        Fault::total(&self.world, &mut self.rng)
            .begin(&mut self.world)
            .await?;
        // Longer, and a successor may be too late to reach all volumes before it must sign.
        let distrust = length > self.lifetime / 2;
        self.world.excuses = Excuses {
            expiry_until: Some(clock::now() + length + RENEWALS_RESUME_WITHIN),
            distrust,
        };
        Simulated::skip(length);
        self.world.run_for(EXPIRY_IS_REPORTED_WITHIN).await?;
        if self
            .world
            .all(Role::Node)
            .iter()
            .all(|it| !it.has_stopped())
        {
            promises::check_expiries_are_reported(&self.world.cluster, &self.world.pods)?;
        }
        Fault::end_all(&mut self.world, &mut self.rng).await;
        self.recover(&trusted, EXPIRY_IS_REPORTED_WITHIN).await?;
        self.world.excuses = Excuses::default();
        Ok(())
    }

    /// A notification may have been lost, so a change is owed only after every node's next question.
    /// A back-off can put that off by as long as the fault lasted.
    async fn recover(&mut self, trusted: &[Certificate], fault_lasted: Duration) -> Result<()> {
        self.world.until_led().await?;
        if self.rotation.is_some() || self.world.cluster.trusted() != trusted {
            self.world
                .run_for(self.world.cluster.check_every + fault_lasted)
                .await?;
        }
        self.world.settle().await
    }

    /// One that waits for its mount, if there is one.
    fn delete_a_pod(&mut self) {
        let mut pods = self.world.pods.clone();
        self.rng.shuffle(&mut pods);
        pods.sort_by_key(|pod| pod.is_serving());
        if let Some(pod) = pods.first().filter(|_| self.world.is_api_up) {
            self.world.delete(pod);
        }
    }

    fn hurry_rotation(&mut self) {
        let within = self.lifetime / 4;
        tracing::info!("the CA is to be replaced within {within:?}");
        self.world.cluster.rotate_ca(within);
        self.rotation = Some(HurriedRotation {
            stolen: self.world.cluster.trusted(),
            within,
            // It begins when an issuer leads again, and Pods have half as long again to restart.
            ends: clock::now() + MINUTE * 3 + within * 3 / 2,
        });
    }
}
