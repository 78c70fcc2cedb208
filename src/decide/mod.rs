//! The policies of the network, the cache and NUMA nodes. Nothing here touches the kernel.

mod cache;
mod network;
mod numa;

pub use cache::CacheGuard;
pub use network::Links;
pub use numa::NumaGuard;
