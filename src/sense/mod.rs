//! Measuring. Nothing here changes how the host behaves.

mod app;
mod census;
mod counters;
mod exclusive;
mod host;
mod ledger;
mod memory_usage;
mod meter;
mod numa;
mod probes;
mod pulse;
mod sensor;
mod surroundings;
mod traffic;

pub use ledger::{Account, Ledger, Series};
pub use probes::{Extent, Probes};
pub use sensor::{Sensor, Sources};
pub use traffic::Flows;
