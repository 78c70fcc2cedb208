//! Real Hadoop. `cluster` runs it on this machine, with reports written by the tests. `service`, `spark`
//! and `pod` have a NodeManager in a guest, as in deploy/yarn. `tools/test yarn` runs them, one at a time.

mod cluster;
mod host;
#[path = "../kubernetes/support.rs"]
#[allow(dead_code, unused_imports, reason = "the rest is for tests/kubernetes")]
mod kubernetes;
mod pod;
mod service;
mod spark;
mod support;
