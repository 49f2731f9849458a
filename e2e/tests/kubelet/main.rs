//! Real Pods on the dev cluster's kubelets.
#![cfg(test)]

mod authorizer;
mod disk;
mod listeners;
mod manual;
mod mounts;
mod platforms;
mod plugin;
mod renewal;
