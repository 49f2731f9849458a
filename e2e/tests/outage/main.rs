//! Tests that stop, replace or burden the installed Pods, and so run alone. One that can do with
//! servers of its own belongs in `faults`.
#![cfg(test)]

mod chaos;
mod components;
mod confinement;
mod default_class;
mod doctor;
mod firewall;
mod lone_vault;
mod migration;
mod rollout;
mod rotation;
mod tenants;
mod unattended;
mod uninstall;
