//! Tests that stop, freeze or burden what all others need. They run one at a time, in the order of their names.
#![cfg(test)]

mod ca_rotation;
mod chaos;
mod components;
mod conversion;
mod discretion;
mod migration;
mod observation;
mod provisioner;
mod rollout;
mod rotation;
