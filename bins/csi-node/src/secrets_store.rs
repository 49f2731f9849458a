//! The driver `secrets-store.csi.k8s.io`: volumes whose content a provider plugin fetches from an
//! outside store.

mod coverage;
mod publish;
mod refresh;
mod restart;
mod state;
mod sync;

pub use self::{coverage::report_coverage, state::SecretsStore};
