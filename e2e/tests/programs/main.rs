//! Renewals reach real programs, by a signal or by a restart.
#![cfg(test)]

mod cgroup_v2;
mod dead_replicas;
mod holding;
mod recipes;
mod restarts;
mod signals;
mod surges;
