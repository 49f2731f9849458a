//! Tests that stop, freeze or burden what all others need. They run one at a time, in the order of
//! their names.
#![cfg(test)]

mod bad_days;
mod chaos;
mod components;
mod discretion;
mod firewall;
mod migration;
mod observation;
mod overload;
mod reload;
mod rollout;
mod rotation;
mod tenants;
