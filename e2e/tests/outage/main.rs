//! Tests that stop, freeze or burden what all others need. They run one at a time, in the order of their names.
#![cfg(test)]

mod components;
mod discretion;
mod provisioner;
