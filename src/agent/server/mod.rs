//! Answers clients, on threads of its own, so that a slow one never holds up the agent's loop.

mod cgroups;
mod channel;
mod http;
mod metrics;
mod socket;

pub use cgroups::{Detail, Listing};
pub use channel::{Command, CommandReceiver, CommandSender};
pub use http::MetricsServer;
pub use socket::SocketServer;
