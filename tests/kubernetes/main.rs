//! The chart on real Kubernetes. `node` has a kubelet in a guest; `fleet` has the control plane
//! alone, with reports written by the tests, and `kueue` adds Kueue and KWOK to that. `plan` needs
//! only Prometheus. `tools/test kubernetes` runs them, one at a time.

mod fleet;
mod kueue;
mod node;
mod plan;
mod spark;
mod support;
