//! Real Pods on the dev cluster's kubelets.
#![cfg(test)]

mod listeners;
mod mounts;
mod renewal;
