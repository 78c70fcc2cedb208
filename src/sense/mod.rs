//! Measuring. Nothing here changes how the host behaves.

mod histogram;
mod ledger;
mod probes;

pub use histogram::Histogram;
pub use ledger::{Account, Ledger, Series};
pub use probes::Probes;
