//! Who may have which names, and when a CA rotates.
//!
//! Every way of asking for a certificate ends in [`entitle`], or without a Pod in [`entitle_request`].
//! Every backend needs the [`Grant`] that only these make.
//! So no request can skip a class's policy.
//!
//! Everything here is a pure rule: time and facts are passed in, and nothing does I/O.

#![warn(missing_docs)]
// Callers pass the time in, so that tests can choose it. clippy.toml lists the clock reads.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod grant;
mod identity;
pub mod kerberos;
mod listener;
pub mod pod_certificate;
pub mod policy;
mod request;
pub mod rotation;
pub mod selector;

pub use grant::{
    ClassRules, Denial, Grant, entitle, is_certain,
    requested::{Requested, entitle_request},
    screen, unlisted_names,
};
pub use identity::CertificateDefaults;
pub use listener::Neighbours;
pub use request::{AsWorkload, Facts, NameRequest, Workload};
