//! Offers what giveway's nodes lend to a cluster's scheduler. This library is the inside of the
//! program `giveway-cluster`, and promises nothing.
//!
//! On each node, `link` carries the agent's reports to the `reporter`, which turns each into an
//! order for every `scheduler`. `kubernetes` and `yarn` are those. Each has a `control` part in the
//! reporter, and a `host` part in the link that gives its work a class.
#![allow(missing_docs)]

mod attributes;
mod auth;
pub mod cli;
pub mod client;
mod config;
mod http;
mod kubernetes;
mod link;
mod plugin;
pub mod protocol;
mod reporter;
mod scheduler;
#[cfg(test)]
mod sharing_tests;
mod yarn;

use giveway_common::lock;

/// To be called first. The default key exchange, P-384, would take most of the time in which a
/// fleet must shake hands with a new leader.
#[allow(
    deprecated,
    reason = "the post-quantum provider needs a C library that nothing else here does"
)]
pub fn set_up_tls() {
    use rustls::crypto::ring::{default_provider, kx_group};
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    let _ = rustls::crypto::CryptoProvider { kx_groups, ..default_provider() }.install_default();
}
