//! Real Pods on the dev cluster's kubelets.
#![cfg(test)]

mod authorizer;
mod listeners;
mod manual;
mod mounts;
mod plugin;
mod renewal;
