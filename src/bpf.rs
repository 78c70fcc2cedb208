//! The generated skeletons and bindings, and typed access to maps.

use std::mem::MaybeUninit;

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, OpenObject, PrintLevel};

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, missing_docs)]
#[allow(non_camel_case_types, non_upper_case_globals)]
pub mod intf {
    include!(concat!(env!("OUT_DIR"), "/intf.rs"));
}

#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod probes {
    include!(concat!(env!("OUT_DIR"), "/probes_skel.rs"));
}

#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sched {
    include!(concat!(env!("OUT_DIR"), "/sched_skel.rs"));
}

/// A type that is a map's key or value.
///
/// # Safety
///
/// It must have no padding, and every bit pattern must be valid for it.
pub unsafe trait Plain: Copy {
    fn from_bytes(bytes: &[u8]) -> Self {
        assert_eq!(bytes.len(), size_of::<Self>(), "a map and its binding differ in size");
        // SAFETY: the length is right, and any bits are valid.
        unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() }
    }

    fn as_bytes(&self) -> &[u8] {
        // SAFETY: with no padding, every byte is initialised.
        unsafe { std::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: intf.h builds these from integers, and names the bytes that would be padding.
        unsafe impl Plain for $type {}
    )*};
}
plain!(
    u64,
    intf::label,
    intf::lineage,
    intf::runq_stats,
    intf::io_key,
    intf::io_stats,
    intf::throttle_stats
);

/// The keys of a hash map. Only the agent deletes entries, so none is missed or repeated.
pub fn keys<K: Plain>(map: &impl MapCore) -> Vec<K> {
    map.keys().map(|key| K::from_bytes(&key)).collect()
}

pub fn get<K: Plain, V: Plain>(map: &impl MapCore, key: &K) -> Result<Option<V>> {
    let value = map.lookup(key.as_bytes(), MapFlags::ANY);
    Ok(value.with_context(|| format!("cannot read {:?}", map.name()))?.map(|v| V::from_bytes(&v)))
}

pub fn take<K: Plain, V: Plain>(map: &impl MapCore, key: &K) -> Result<Option<V>> {
    let value = map.lookup_and_delete(key.as_bytes());
    Ok(value.with_context(|| format!("cannot empty {:?}", map.name()))?.map(|v| V::from_bytes(&v)))
}

/// A skeleton borrows a slot for one pointer. Leaking it lets a struct own the skeleton.
pub fn object_slot() -> &'static mut MaybeUninit<OpenObject> {
    Box::leak(Box::new(MaybeUninit::uninit()))
}

/// libbpf's warnings, the verifier's log among them, show with `RUST_LOG=libbpf=debug`.
pub fn route_libbpf_log() {
    libbpf_rs::set_print(Some((PrintLevel::Warn, |_, message| {
        for line in message.lines() {
            tracing::debug!(target: "libbpf", "{line}");
        }
    })));
}
