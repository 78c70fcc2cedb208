//! The fields that the plugin uses, under the numbers that ttrpc and NRI give them.

use std::collections::BTreeMap;

use prost::Message;

use crate::kubernetes::host::cgroup::{PERIOD_US, UNLIMITED_BYTES, quota_us, shares};
use crate::scheduler::Amount;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct Response {
    #[prost(message, tag = "1")]
    pub status: Option<RpcStatus>,
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct RpcStatus {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Message)]
pub struct Register {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub index: String,
}

#[derive(Message)]
pub struct Configured {
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Message)]
pub struct Synchronize {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<Sandbox>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Message)]
pub struct Synchronized {
    #[prost(bool, tag = "2")]
    pub more: bool,
}

#[derive(Message)]
pub struct CreateContainer {
    #[prost(message, tag = "1")]
    pub pod: Option<Sandbox>,
    #[prost(message, tag = "2")]
    pub container: Option<NriContainer>,
}

#[derive(Message)]
pub struct Sandbox {
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct NriContainer {
    #[prost(string, tag = "3")]
    pub name: String,
}

#[derive(Message)]
pub struct Created {
    #[prost(message, tag = "1")]
    pub adjust: Option<Adjustment>,
}

#[derive(Message)]
pub struct Adjustment {
    #[prost(message, tag = "6")]
    pub linux: Option<LinuxAdjustment>,
}

#[derive(Message)]
pub struct LinuxAdjustment {
    #[prost(message, tag = "2")]
    pub resources: Option<LinuxResources>,
}

/// An `Option<u64>` in a message's place is sent as NRI's `OptionalInt64` and its like are.
#[derive(Message)]
pub struct LinuxResources {
    #[prost(message, tag = "1")]
    memory: Option<Memory>,
    #[prost(message, tag = "2")]
    cpu: Option<Cpu>,
}

#[derive(Message)]
struct Memory {
    #[prost(message, tag = "1")]
    limit: Option<u64>,
}

#[derive(Message)]
struct Cpu {
    #[prost(message, tag = "1")]
    shares: Option<u64>,
    #[prost(message, tag = "2")]
    quota: Option<u64>,
    #[prost(message, tag = "3")]
    period: Option<u64>,
}

impl Sandbox {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl LinuxResources {
    pub fn of(request_millis: u64, limits: Amount) -> LinuxResources {
        let (quota, shares) =
            (quota_us(limits.cpu_millis), (request_millis > 0).then(|| shares(request_millis)));
        let limit = Some(limits.memory_bytes).filter(|&bytes| bytes < UNLIMITED_BYTES);
        LinuxResources {
            memory: limit.map(|_| Memory { limit }),
            cpu: Some(Cpu { shares, quota, period: quota.map(|_| PERIOD_US) }),
        }
    }
}
