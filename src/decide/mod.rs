//! The policies of the network, the cache and NUMA nodes. Nothing here touches the kernel.

mod cache;
mod network;
mod numa;

pub use cache::CachePolicy;
pub use network::NetworkPolicy;
pub use numa::NumaPolicy;
