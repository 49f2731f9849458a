//! Tests that stop, freeze or burden what all others need. They run one at a time, in the order of
//! their names.
#![cfg(test)]

mod bad_days;
mod chaos;
mod components;
mod confinement;
mod discretion;
mod firewall;
mod lone_vault;
mod migration;
mod observation;
mod overload;
mod records;
mod reload;
mod rollout;
mod rotation;
mod tenants;
mod uninstall;
