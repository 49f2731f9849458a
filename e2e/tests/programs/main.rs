//! Renewals reach real programs, by a signal or by a restart.
#![cfg(test)]

mod recipes;
mod restarts;
mod signals;
