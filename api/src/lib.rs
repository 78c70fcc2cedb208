//! The wire types of giveway's socket, and its client.
//!
//! Later releases add fields and variants, so the types are non-exhaustive and unknown fields are
//! ignored.

#[macro_use]
mod macros;

mod class;
mod client;
mod control;
mod isolation;
mod job;
mod protocol;
mod report;
mod status;

pub use class::{
    BATCH_IO_ATTRIBUTE, CLASS_ATTRIBUTE, Class, NAME_ATTRIBUTE, PRIORITY_ATTRIBUTE,
    RESIZING_ATTRIBUTE, SIGNAL_ATTRIBUTE, SPARE_ATTRIBUTE, STOPPING_ATTRIBUTE, UnknownClass,
};
pub use client::{Client, ClientError};
pub use control::{
    ALL_BATCH, Action, Budget, Controller, Culprit, Decision, Eviction, Evidence, Explanation,
    Pressure, Restraint, Signal, Vitals,
};
pub use isolation::{CacheUse, FileSystemUse, LinkUse, NodeUse, Protection, Resources, Traffic};
pub use job::{Job, JobEvent, JobState, JobUsage, Jobs, OsText, Submission};
pub use protocol::{Command, REQUEST_BYTES_MAX, Request, Response, SOCKET_PATH, VERSION};
pub use report::{NodeReport, Policy, Removal};
pub use status::{
    Agent, Bucket, Cgroup, Delay, DeviceIo, Direction, Io, Mode, Origin, Probes, Reclaimable,
    RunQueue, Scheduler, Status, Throttling, Usage,
};
