//! Tests that stop, freeze or burden what all others need. They run one at a time, in the order of their names.
#![cfg(test)]

mod ca_rotation;
mod components;
mod conversion;
mod discretion;
mod provisioner;
mod rotation;
