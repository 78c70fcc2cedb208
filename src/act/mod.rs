//! The only code of the agent that changes the kernel's state. Each change can be undone.

mod labels;
mod net;
mod undo;

pub use labels::Labels;
pub use net::Net;
