//! Loads bpf/trace.bpf.c, and empties its ring.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{MapCore, MapFlags, RingBuffer, RingBufferBuilder};
use nix::time::ClockId;
use scx_utils::compat::ksym_exists;

use super::Resource;
use crate::kernel::bpf::trace::{TraceLinks, TraceSkel, TraceSkelBuilder};
use crate::kernel::bpf::{self, intf};
use crate::model::IdSet;

/// More than the ring holds, so that a flood which refills it cannot keep one round going.
const EVENTS_A_ROUND: usize = 16_384;

pub struct Probe {
    ring: RingBuffer<'static>,
    events: Rc<RefCell<Vec<intf::traced_wait>>>,
    skel: TraceSkel<'static>,
    ignored: IdSet,
    dropped: u64,
    pub unix_ns_at_boot: u64,
}

impl Probe {
    pub fn load(threshold: Duration, only: Option<Resource>) -> Result<Probe> {
        let mut open = TraceSkelBuilder::default().open(bpf::object_slot())?;
        let (progs, disks) = (&mut open.progs, only != Some(Resource::Cpu));
        progs.scx_lib_init_probe.set_autoload(false);
        progs.trace_switch.set_autoload(only != Some(Resource::Disk));
        progs.disk_throttle.set_autoload(disks && ksym_exists("__blk_throtl_bio").unwrap_or(false));
        for program in [&mut progs.disk_submit, &mut progs.disk_issue, &mut progs.disk_complete] {
            program.set_autoload(disks);
        }
        open.maps.rodata_data.as_mut().context("the probe has no settings")?.threshold_ns =
            threshold.as_nanos() as u64;
        let skel =
            open.load().context("the kernel refused the probe; `giveway doctor` may know why")?;
        let (events, mut ring) = (Rc::new(RefCell::new(Vec::new())), RingBufferBuilder::new());
        let pending = Rc::clone(&events);
        ring.add(&skel.maps.trace_events, move |bytes| {
            pending.borrow_mut().push(bytemuck::pod_read_unaligned::<intf::traced_wait>(bytes));
            0
        })?;
        let [real, monotonic] = [ClockId::CLOCK_REALTIME, ClockId::CLOCK_MONOTONIC]
            .map(|clock| clock.now().map(Duration::from));
        let unix_ns_at_boot = real?.saturating_sub(monotonic?).as_nanos() as u64;
        Ok(Probe {
            ring: ring.build()?,
            events,
            skel,
            ignored: IdSet::default(),
            dropped: 0,
            unix_ns_at_boot,
        })
    }

    pub fn attach(&mut self) -> Result<()> {
        self.skel.attach().context("cannot attach the probe")
    }

    /// It only saves room in the ring, so a failure does no harm.
    pub fn ignore(&mut self, cgroups: &IdSet) {
        let map = &self.skel.maps.trace_ignored;
        self.ignored.difference(cgroups).for_each(|id| _ = map.delete(bytemuck::bytes_of(id)));
        cgroups.difference(&self.ignored).for_each(|id| {
            _ = map.update(bytemuck::bytes_of(id), bytemuck::bytes_of(&0u32), MapFlags::ANY)
        });
        self.ignored.clone_from(cgroups);
    }

    /// The waits since the last call, and how many more there was no room for.
    pub fn take(&mut self, is_last: bool) -> io::Result<(Vec<intf::traced_wait>, u64)> {
        if is_last {
            self.skel.links = TraceLinks::default();
        }
        if let code @ ..0 = self.ring.consume_raw_n(EVENTS_A_ROUND) {
            return Err(io::Error::from_raw_os_error(-code));
        }
        let total = self.skel.maps.bss_data.as_ref().map_or(0, |globals| globals.dropped);
        Ok((self.events.take(), total - std::mem::replace(&mut self.dropped, total)))
    }
}
