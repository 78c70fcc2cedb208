//! The chart on real Kubernetes. `node` has a kubelet in a guest; `fleet` has the control plane
//! alone, with reports written by the tests. `tools/test kubernetes` runs them, one at a time.

mod fleet;
mod node;
mod spark;
mod support;
