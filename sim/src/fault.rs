//! What can go wrong, and how it ends.

use std::{rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokio::time::sleep;

use crate::{
    machine::{Machine, Role},
    nats::Trouble,
    reach::Reach,
    world::World,
};

/// A server's grace period.
const STOPS_WITHIN: Duration = Duration::from_secs(20);
/// Clients do not all reconnect in the same moment.
const LONGEST_RECONNECT: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub enum Fault {
    Kill(Vec<Rc<Machine>>),
    Stop(Rc<Machine>),
    CutFromBus(Vec<Rc<Machine>>, Reach),
    CutFromApi(Rc<Machine>, Reach),
    ApiServerDown(Reach),
    Bus(Trouble),
}

impl Fault {
    pub fn any(world: &World, rng: &mut Rng) -> Self {
        let role = [
            Role::Issuer,
            Role::Issuer,
            Role::Node,
            Role::Node,
            Role::Restarter,
        ][rng.usize(..5)];
        let all = world.all(role);
        let one = all[rng.usize(..all.len())].clone();
        let reach = [Reach::Refused, Reach::Silent][rng.usize(..2)];
        let calm = Trouble::default();
        match rng.u8(..11) {
            0 => Self::Kill(vec![one]),
            1 => Self::Kill(all),
            2 => Self::Stop(one),
            3 => Self::CutFromBus(vec![one], reach),
            4 => Self::CutFromBus(world.machines.clone(), Reach::Refused),
            5 => Self::CutFromApi(one, reach),
            6 => Self::ApiServerDown(reach),
            7 => Self::Bus(Trouble {
                loss: rng.f64() / 2.0,
                ..calm
            }),
            8 => Self::Bus(Trouble {
                longest_delay: Duration::from_millis(rng.u64(..4000)),
                ..calm
            }),
            _ => Self::Bus(Trouble {
                loses_notifications: true,
                ..calm
            }),
        }
    }

    /// One under which nothing can be signed.
    pub fn total(world: &World, rng: &mut Rng) -> Self {
        match rng.u8(..3) {
            0 => Self::Kill(world.all(Role::Issuer)),
            1 => Self::Kill(world.machines.clone()),
            _ => Self::CutFromBus(world.machines.clone(), Reach::Refused),
        }
    }

    pub async fn begin(&self, world: &mut World) -> Result<()> {
        tracing::info!("begins: {self:?}");
        match self {
            Self::Kill(machines) => machines.iter().for_each(|it| it.kill()),
            Self::Stop(machine) => {
                machine.stop();
                let has_stopped = |_: &World| {
                    ensure!(machine.has_stopped(), "{machine:?} does not stop");
                    Ok(())
                };
                world.run_until(STOPS_WITHIN, has_stopped).await?;
                machine.kill();
            }
            Self::CutFromBus(machines, reach) => machines.iter().for_each(|it| it.set_bus(*reach)),
            Self::CutFromApi(machine, reach) => machine.set_api(*reach),
            Self::ApiServerDown(reach) => {
                world.is_api_up = false;
                world.machines.iter().for_each(|it| it.set_api(*reach));
            }
            Self::Bus(trouble) => *world.cluster.nats.trouble.lock() = *trouble,
        }
        Ok(())
    }

    /// Ends every fault that has begun.
    pub async fn end_all(world: &mut World, rng: &mut Rng) {
        tracing::info!("the faults end");
        world.is_api_up = true;
        *world.cluster.nats.trouble.lock() = Trouble::default();
        let mut machines = world.machines.clone();
        rng.shuffle(&mut machines);
        for machine in machines {
            machine.set_api(Reach::Open);
            machine.set_bus(Reach::Open);
            machine.start();
            sleep(LONGEST_RECONNECT.mul_f64(rng.f64())).await;
        }
    }
}
