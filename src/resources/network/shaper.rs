//! Loads the programs that hold batch back, and keeps them on the links that the plan names.
//!
//! They hang on BPF links, so they go with the agent however it ends. The idle veth pair that a
//! crash leaves is removed by the next start.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use libbpf_rs::libbpf_sys::{self as sys, BPF_TCX_EGRESS, BPF_TCX_INGRESS};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{MapCore, MapFlags, ProgramMut};

use super::pacing;

use crate::kernel::bpf::shaper::{ShaperSkel, ShaperSkelBuilder, types};
use crate::kernel::bpf::{self, intf};
use crate::kernel::traffic::Flows;
use crate::model::snapshot::LinkTraffic;
use crate::model::{Cap, Duplex, Shaping, TrafficDirection};

/// On a slower link, a packet of 64 KiB would keep a service's waiting for over 150 µs.
const SEGMENT_BELOW_BYTES: u64 = 440_000_000;
const IPV4_MAPPED_BITS: u32 = 96;

/// The fields are dropped in this order, so that no packet is sent on a pacing path that has gone.
pub struct Shaper {
    links: BTreeMap<String, Attachment>,
    pacing: Option<PacingPath>,
    caps: Vec<Cap>,
    skel: ShaperSkel<'static>,
}

struct PacingPath {
    ends: pacing::Ends,
    _programs: [OwnedFd; 2],
}

struct Attachment {
    slot: usize,
    ifindex: u32,
    _programs: [OwnedFd; 2],
    /// As they were when they were last read.
    counted: Duplex<ByteCounts>,
}

#[derive(Clone, Copy)]
struct ByteCounts {
    online: u64,
    batch: u64,
    /// The part of batch's that met a limit.
    limited: u64,
}

/// Ahead of any other program, so that those see each packet once, after it has been paced.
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

fn needs_pacing(wanted: &Shaping) -> bool {
    wanted.links.values().any(|link| link.is_paced)
}

fn lane(globals: &types::bss, slot: usize, direction: TrafficDirection) -> &types::lane {
    &globals.lanes[2 * slot + direction as usize]
}

fn counts(globals: &types::bss, slot: usize) -> Duplex<ByteCounts> {
    Duplex::from_fn(|direction| {
        let lane = lane(globals, slot, direction);
        let online = lane.online.iter().map(|shard| shard.bytes).fold(0, u64::wrapping_add);
        ByteCounts { online, batch: lane.batch_bytes, limited: lane.limited_bytes }
    })
}

impl Shaper {
    pub fn start(flows: &Flows, wanted: &Shaping) -> Result<Shaper> {
        let mut open = ShaperSkelBuilder::default().open(bpf::object_slot())?;
        open.progs.scx_lib_init_probe.set_autoload(false);
        open.maps.flows.reuse_fd(flows.tags.as_fd())?;
        open.maps.last_unhashed.reuse_fd(flows.last_unhashed.as_fd())?;
        let mut skel = open.load().context("the kernel refused the shaper")?;
        pacing::remove()?;
        let mut pacing = None;
        if needs_pacing(wanted) {
            let ends = pacing::create()?;
            let [segmenter, queue] = [ends.segmenter, ends.queue]
                .map(|end| attach(&skel.progs.shape_paced, end, BPF_TCX_INGRESS));
            let globals = skel.maps.bss_data.as_mut().context("the shaper has no globals")?;
            (globals.segment_ifindex, globals.queue_ifindex) = (ends.segmenter, ends.queue);
            pacing = Some(PacingPath { ends, _programs: [segmenter?, queue?] });
        }
        Ok(Shaper { links: BTreeMap::new(), pacing, caps: Vec::new(), skel })
    }

    /// Otherwise it must be started again.
    pub fn can_serve(&self, wanted: &Shaping) -> bool {
        self.pacing.is_some() == needs_pacing(wanted)
            && self.pacing.as_ref().is_none_or(|path| pacing::is_intact(path.ends))
    }

    /// A link that fails holds up no other.
    pub fn reconcile(&mut self, wanted: &Shaping) -> Result<()> {
        self.links.retain(|name, link| {
            wanted.links.contains_key(name) && pacing::index_of(name) == Some(link.ifindex)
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
                globals.rules.iter().position(|rule| rule.ifindex == 0).zip(pacing::index_of(name))
            };
            let Some((slot, ifindex)) = known.or_else(free) else { continue };
            let needs_segmenting = u64::from(limit.ceiling < SEGMENT_BELOW_BYTES);
            globals.rules[slot] = types::link_rule {
                ifindex: ifindex.into(),
                ceiling: limit.ceiling,
                floor: limit.floor,
                quiet: limit.quiet.unwrap_or(0),
                is_paced: limit.is_paced.into(),
                needs_segmenting,
            };
            if known.is_none() {
                let progs = &self.skel.progs;
                let both = || {
                    anyhow::Ok([
                        attach(&progs.shape_sent, ifindex, BPF_TCX_EGRESS)?,
                        attach(&progs.shape_received, ifindex, BPF_TCX_INGRESS)?,
                    ])
                };
                let counted = counts(globals, slot);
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
            .try_for_each(|key| prefixes.delete(bytemuck::bytes_of(key)))?;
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
                prefixes.update(
                    bytemuck::bytes_of(&key),
                    bytemuck::bytes_of(&index),
                    MapFlags::ANY,
                )?;
            }
        }
        (globals.has_caps, self.caps) = (u32::from(!caps.is_empty()), caps.to_vec());
        Ok(())
    }

    /// What has crossed each link since this was last asked.
    pub fn take_traffic(&mut self) -> BTreeMap<String, Duplex<LinkTraffic>> {
        let Some(globals) = self.skel.maps.bss_data.as_ref() else { return BTreeMap::new() };
        let read = |link: &mut Attachment| {
            let before = std::mem::replace(&mut link.counted, counts(globals, link.slot));
            Duplex::from_fn(|direction| {
                let (now, before) = (link.counted[direction], before[direction]);
                let allowance = lane(globals, link.slot, direction).allowance;
                LinkTraffic {
                    online_bytes: now.online.wrapping_sub(before.online),
                    batch_bytes: now.batch.wrapping_sub(before.batch),
                    allowance_bytes: (now.limited != before.limited).then_some(allowance),
                }
            })
        };
        self.links.iter_mut().map(|(name, link)| (name.clone(), read(link))).collect()
    }
}
