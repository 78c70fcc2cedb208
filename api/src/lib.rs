//! The wire types of giveway's socket, and its client.
//!
//! Later releases add fields and variants, so the types are non-exhaustive and unknown fields are
//! ignored.

mod class;
mod client;
mod protocol;
mod status;

pub use class::{CLASS_ATTRIBUTE, Class, UnknownClass};
pub use client::{Client, ClientError};
pub use protocol::{Command, REQUEST_BYTES_MAX, Request, Response, SOCKET_PATH, VERSION};
pub use status::{
    Agent, Bucket, Cgroup, Delay, DeviceIo, Direction, Io, Mode, Origin, Probes, Reclaimable,
    RunQueue, Scheduler, Status, Throttling,
};
