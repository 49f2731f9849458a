//! Tests that disturb the conversion webhook and burden the provisioner, neither of which a running
//! Pod needs.
#![cfg(test)]

mod conversion;
mod provisioner;
