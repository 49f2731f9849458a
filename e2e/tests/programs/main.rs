//! Renewals reach real programs, by a signal or by a restart.
#![cfg(test)]

mod cgroup_v2;
mod recipes;
mod restarts;
mod signals;
