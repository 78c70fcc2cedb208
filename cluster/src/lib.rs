//! Offers the capacity that giveway's nodes lend to a cluster's scheduler. This library is internal
//! to the program `giveway-cluster`, and has no stable API.
//!
//! On each node, the `link` sends the agent's reports to the `reporter`, which turns each into a
//! desired state for every scheduler. `kubernetes` and `yarn` each implement two traits:
//! `plugin::NodePlugin` in the link, and `scheduler::Scheduler` in the reporter. Only `cli` imports
//! them, and neither imports the other. `plan` stands apart, and needs no cluster.
#![allow(missing_docs)]

mod attributes;
mod auth;
pub mod cli;
pub mod client;
mod config;
mod http;
mod kubernetes;
mod link;
mod plan;
mod plugin;
pub mod protocol;
mod reporter;
mod scheduler;
#[cfg(test)]
mod sharing_tests;
mod yarn;

use giveway_common::lock;

/// What the simulated fleet of cluster/examples/simulation runs.
pub mod policies {
    pub use crate::kubernetes::controller::kueue::{quota, victims};
    pub use crate::plan::{csv, history};
    pub use crate::scheduler::{Amount, with_hysteresis};
}

/// Call this before any use of TLS. A client offers X25519 first, which the reporter takes.
#[allow(
    deprecated,
    reason = "the post-quantum provider needs a C library that nothing else here does"
)]
pub fn set_up_tls() {
    use rustls::crypto::ring::{default_provider, kx_group};
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    let _ = rustls::crypto::CryptoProvider { kx_groups, ..default_provider() }.install_default();
}
