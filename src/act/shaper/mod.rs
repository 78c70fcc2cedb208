//! Loads the programs that hold batch back, and keeps them on the links that the plan names.
//!
//! They hang on BPF links, so they go with the agent however it ends. The idle veth pair that a
//! crash leaves is removed by the next start.

mod detour;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use libbpf_rs::libbpf_sys::{self as sys, BPF_TCX_EGRESS, BPF_TCX_INGRESS};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{MapCore, MapFlags, ProgramMut};

pub use detour::remove as remove_leftovers;

use crate::kernel::bpf::shaper::{ShaperSkel, ShaperSkelBuilder, types};
use crate::kernel::bpf::{self, Plain, intf};
use crate::model::snapshot::LinkTraffic;
use crate::model::{Cap, Shaping};
use crate::sense::Flows;

/// On a slower link, a packet of 64 KiB would keep a service's waiting for over 150 µs.
const CUT_BELOW_BYTES: u64 = 440_000_000;
const IPV4_MAPPED_BITS: u32 = 96;

/// The fields are dropped in this order, so that no packet is sent on a detour that has gone.
pub struct Shaper {
    links: BTreeMap<String, Attachment>,
    /// The programs on the ends of the veth pair, and their indexes. Only pacing needs it.
    detour: Option<([OwnedFd; 2], [u32; 2])>,
    caps: Vec<Cap>,
    skel: ShaperSkel<'static>,
}

struct Attachment {
    slot: usize,
    ifindex: u32,
    _programs: [OwnedFd; 2],
    /// Online, batch and held bytes in each direction, when they were last read.
    counted: [[u64; 3]; 2],
}

/// Ahead of any other program, so that those see each packet once, after its detour.
fn attach(program: &ProgramMut, ifindex: u32, side: sys::bpf_attach_type) -> Result<OwnedFd> {
    let options = sys::bpf_link_create_opts {
        sz: size_of::<sys::bpf_link_create_opts>() as _,
        flags: sys::BPF_F_BEFORE,
        ..Default::default()
    };
    // SAFETY: the options outlive the call.
    match unsafe {
        sys::bpf_link_create(program.as_fd().as_raw_fd(), ifindex as i32, side, &options)
    } {
        // SAFETY: it is a new descriptor, which nothing else owns.
        fd @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        code => Err(std::io::Error::from_raw_os_error(-code)).context("cannot attach with tcx"),
    }
}

fn needs_detour(wanted: &Shaping) -> bool {
    wanted.links.values().any(|link| link.is_paced)
}

fn counts(lane: &types::lane) -> [u64; 3] {
    [
        lane.online.iter().map(|shard| shard.bytes).fold(0, u64::wrapping_add),
        lane.batch_bytes,
        lane.held_bytes,
    ]
}

impl Shaper {
    pub fn start(flows: &Flows, wanted: &Shaping) -> Result<Shaper> {
        let mut open = ShaperSkelBuilder::default().open(bpf::object_slot())?;
        open.progs.scx_lib_init_probe.set_autoload(false);
        open.maps.flows.reuse_fd(flows.tags.as_fd())?;
        open.maps.last_hashless.reuse_fd(flows.last_hashless.as_fd())?;
        let mut skel = open.load().context("the kernel refused the shaper")?;
        detour::remove()?;
        let mut detour = None;
        if needs_detour(wanted) {
            let ends = detour::create()?;
            let [cutter, queue] =
                ends.map(|end| attach(&skel.progs.shape_detour, end, BPF_TCX_INGRESS));
            let globals = skel.maps.bss_data.as_mut().context("the shaper has no globals")?;
            [globals.cutter_ifindex, globals.queue_ifindex] = ends;
            detour = Some(([cutter?, queue?], ends));
        }
        Ok(Shaper { links: BTreeMap::new(), detour, caps: Vec::new(), skel })
    }

    /// Otherwise it must be started again.
    pub fn suits(&self, wanted: &Shaping) -> bool {
        self.detour.is_some() == needs_detour(wanted)
            && self.detour.as_ref().is_none_or(|(_, ends)| detour::is_intact(*ends))
    }

    /// A link that fails holds up no other.
    pub fn reconcile_classes(&mut self, wanted: &Shaping) -> Result<()> {
        self.links.retain(|name, link| {
            wanted.links.contains_key(name) && detour::index_of(name) == Some(link.ifindex)
        });
        let mut outcome = self.set_caps(&wanted.caps);
        let globals = self.skel.maps.bss_data.as_mut().context("the shaper has no globals")?;
        for (slot, rule) in globals.rules.iter_mut().enumerate() {
            if self.links.values().all(|link| link.slot != slot) {
                rule.ifindex = 0;
            }
        }
        for (name, limit) in &wanted.links {
            let known = self.links.get(name).map(|link| (link.slot, link.ifindex));
            let free = || {
                globals.rules.iter().position(|rule| rule.ifindex == 0).zip(detour::index_of(name))
            };
            let Some((slot, ifindex)) = known.or_else(free) else { continue };
            let cuts_packets = u64::from(limit.ceiling < CUT_BELOW_BYTES);
            globals.rules[slot] = types::link_rule {
                ifindex: ifindex.into(),
                ceiling: limit.ceiling,
                floor: limit.floor,
                quiet: limit.quiet.unwrap_or(0),
                is_paced: limit.is_paced.into(),
                cuts_packets,
            };
            if known.is_none() {
                let progs = &self.skel.progs;
                let both = || {
                    anyhow::Ok([
                        attach(&progs.shape_sent, ifindex, BPF_TCX_EGRESS)?,
                        attach(&progs.shape_received, ifindex, BPF_TCX_INGRESS)?,
                    ])
                };
                let counted = [0, 1].map(|way| counts(&globals.lanes[2 * slot + way]));
                let added = both().map(|_programs| {
                    _ = self
                        .links
                        .insert(name.clone(), Attachment { slot, ifindex, _programs, counted })
                });
                outcome = outcome.and(added.with_context(|| name.clone()));
            }
        }
        outcome
    }

    fn set_caps(&mut self, caps: &[Cap]) -> Result<()> {
        if self.caps == caps {
            return Ok(());
        }
        let (prefixes, globals) = (
            &self.skel.maps.cap_by_prefix,
            self.skel.maps.bss_data.as_mut().context("the shaper has no globals")?,
        );
        bpf::keys::<intf::prefix>(prefixes)
            .iter()
            .try_for_each(|key| prefixes.delete(key.as_bytes()))?;
        for ((index, cap), slot) in (0u32..).zip(caps).zip(&mut globals.caps) {
            slot.rate = cap.rate;
            for prefix in &cap.prefixes {
                let (address, bits) = match prefix.addr() {
                    IpAddr::V4(address) => (address.to_ipv6_mapped(), IPV4_MAPPED_BITS),
                    IpAddr::V6(address) => (address, 0),
                };
                let key = intf::prefix {
                    bits: bits + u32::from(prefix.prefix_len()),
                    address: address.octets(),
                };
                prefixes.update(key.as_bytes(), index.as_bytes(), MapFlags::ANY)?;
            }
        }
        (globals.has_caps, self.caps) = (u32::from(!caps.is_empty()), caps.to_vec());
        Ok(())
    }

    /// What has crossed each link since this was last asked.
    pub fn take_lanes(&mut self) -> BTreeMap<String, [LinkTraffic; 2]> {
        let Some(globals) = self.skel.maps.bss_data.as_ref() else { return BTreeMap::new() };
        let read = |link: &mut Attachment, way: usize| {
            let lane = &globals.lanes[2 * link.slot + way];
            let (now, before) =
                (counts(lane), std::mem::replace(&mut link.counted[way], counts(lane)));
            let [online_bytes, batch_bytes, held] =
                [0, 1, 2].map(|index| now[index].wrapping_sub(before[index]));
            LinkTraffic {
                online_bytes,
                batch_bytes,
                allowance_bytes: (held > 0).then_some(lane.allowance),
            }
        };
        self.links
            .iter_mut()
            .map(|(name, link)| (name.clone(), [0, 1].map(|way| read(link, way))))
            .collect()
    }
}
