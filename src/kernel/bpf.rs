//! The generated skeletons and bindings, and typed access to maps.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use giveway_api::Direction;
use libbpf_rs::{MapCore, MapFlags, OpenObject, PrintLevel};

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, missing_docs)]
#[allow(non_camel_case_types, non_upper_case_globals)]
pub mod intf {
    include!(concat!(env!("OUT_DIR"), "/intf.rs"));
}

macro_rules! skeletons {
    ($($name:ident),*) => {$(
        #[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
        pub mod $name {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), "_skel.rs"));
        }
    )*};
}
skeletons!(probes, cgroup_stats, traffic, shaper, space, locks, trace, sched);

macro_rules! plain_old_data {
    ($($type:ty),*) => {$(
        // SAFETY: intf.h builds these from integers, and names the bytes that would be padding.
        unsafe impl Pod for $type {}
        // SAFETY: as above.
        unsafe impl Zeroable for $type {}
    )*};
}
plain_old_data!(
    intf::net_stats,
    intf::prefix,
    intf::space_key,
    intf::space_stats,
    intf::lock_edge,
    intf::label,
    intf::ancestor_ids,
    intf::runq_key,
    intf::runq_request,
    intf::runq_stats,
    probes::types::runq_stats,
    intf::io_key,
    intf::io_stats,
    intf::throttle_stats,
    intf::traced_wait
);

/// The keys of a hash map. Only the agent deletes entries, so none is missed or repeated.
pub fn keys<K: Pod>(map: &impl MapCore) -> Vec<K> {
    map.keys().map(|key| pod_read_unaligned(&key)).collect()
}

/// Visits each entry of a hash map, with one system call for many.
///
/// libbpf-rs's `lookup_batch` cannot serve here. It hides errors, and it stops at the first batch that is
/// not full, which the kernel also returns when the next hash bucket does not fit.
fn for_each<K: Pod, V: Pod>(map: &impl MapCore, mut visit: impl FnMut(&K, &V)) -> Result<()> {
    const BATCH: usize = 64;
    assert_eq!([map.key_size(), map.value_size()], [size_of::<K>() as u32, size_of::<V>() as u32]);
    // A batch costs several times as much for each empty bucket, and most maps are often empty.
    if map.keys().next().is_none() {
        return Ok(());
    }
    let (mut keys, mut values) = (Vec::<K>::with_capacity(BATCH), Vec::<V>::with_capacity(BATCH));
    let (mut position, mut is_first) = (0u32, true);
    loop {
        let (mut count, cursor) = (BATCH as u32, (&raw mut position).cast());
        // SAFETY: each buffer has room for `count` items of the map's sizes.
        let code = unsafe {
            libbpf_rs::libbpf_sys::bpf_map_lookup_batch(
                map.as_fd().as_raw_fd(),
                if is_first { std::ptr::null_mut() } else { cursor },
                cursor,
                keys.as_mut_ptr().cast(),
                values.as_mut_ptr().cast(),
                &mut count,
                std::ptr::null(),
            )
        };
        if code != 0 && code != -libc::ENOENT {
            let error = std::io::Error::from_raw_os_error(-code);
            return Err(error).with_context(|| format!("cannot read {:?}", map.name()));
        }
        // SAFETY: the kernel has filled that many, and any bits are valid.
        unsafe {
            keys.set_len(count as usize);
            values.set_len(count as usize);
        }
        keys.iter().zip(&values).for_each(|(key, value)| visit(key, value));
        if code != 0 {
            return Ok(());
        }
        is_first = false;
    }
}

/// The keys of a hash map that is read often. A walk costs as much as the map has room for, so a sparse map
/// is read key by key for as long as nothing has been added to it.
pub struct KnownKeys<K>(RefCell<Option<(u64, Vec<K>)>>);

impl<K> Default for KnownKeys<K> {
    fn default() -> Self {
        KnownKeys(RefCell::new(None))
    }
}

impl<K: Pod> KnownKeys<K> {
    /// A lookup of a histogram costs about as much as a walk over this many buckets.
    const BUCKETS_PER_LOOKUP: usize = 64;

    /// `entries_added` is the BPF object's counter of that name.
    pub fn for_each<V: Pod>(
        &self,
        map: &impl MapCore,
        entries_added: u64,
        mut visit: impl FnMut(&K, &V),
    ) -> Result<()> {
        let is_sparse =
            |keys: &[K]| keys.len() * Self::BUCKETS_PER_LOOKUP < map.max_entries() as usize;
        let mut present = Vec::new();
        let mut visit = |key: &K, value: &V| {
            present.push(*key);
            visit(key, value);
        };
        match self.0.take().filter(|(added, keys)| *added == entries_added && is_sparse(keys)) {
            Some((_, keys)) => {
                let mut value = V::zeroed();
                for key in &keys {
                    let found = map.lookup_into(
                        bytes_of(key),
                        bytemuck::bytes_of_mut(&mut value),
                        MapFlags::ANY,
                    );
                    if found.with_context(|| format!("cannot read {:?}", map.name()))? {
                        visit(key, &value);
                    }
                }
            }
            None => for_each(map, &mut visit)?,
        }
        self.0.replace(Some((entries_added, present)));
        Ok(())
    }
}

pub fn get<K: Pod, V: Pod>(map: &impl MapCore, key: &K) -> Result<Option<V>> {
    let value = map.lookup(bytes_of(key), MapFlags::ANY);
    Ok(value
        .with_context(|| format!("cannot read {:?}", map.name()))?
        .map(|v| pod_read_unaligned(&v)))
}

pub fn take<K: Pod, V: Pod>(map: &impl MapCore, key: &K) -> Result<Option<V>> {
    let value = map.lookup_and_delete(bytes_of(key));
    Ok(value
        .with_context(|| format!("cannot empty {:?}", map.name()))?
        .map(|v| pod_read_unaligned(&v)))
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

pub fn direction_of(key: &intf::io_key) -> Direction {
    match key.direction {
        intf::io_direction_IO_READ => Direction::Read,
        intf::io_direction_IO_WRITE => Direction::Write,
        _ => Direction::Writeback,
    }
}
