//! The pacing path: a veth pair through which batch's packets are redirected, and the fq qdiscs on it.
//! bpf/shaper.bpf.c describes how packets travel.

use anyhow::{Context, Result, bail};
use netlink_packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Request;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::links::DEVICES;
use crate::kernel::host_stats::online_cpus;

pub const NAMES: [&str; 2] = ["giveway0", "giveway1"];
/// One fq has one lock, and would keep all of batch's packets on one CPU at a time.
const QUEUES_MAX: usize = 64;
const MQ: TcHandle = TcHandle { major: 1, minor: 0 };
const MTU: u32 = 65_535;
/// fq's limits on all packets and on one flow's. It is the BPF program that decides what to drop.
const FQ_LIMITS: [u16; 2] = [1, 2];
const PACKETS_MAX: u32 = 100_000;

pub fn index_of(name: &str) -> Option<u32> {
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: it only reads the string.
    Some(unsafe { libc::if_nametoindex(name.as_ptr()) }).filter(|&index| index != 0)
}

fn send_request(request: Request, flags: u16) -> Result<()> {
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    message.finalize();
    let (socket, mut bytes) = (Socket::new(NETLINK_ROUTE)?, vec![0; message.buffer_len()]);
    message.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    match NetlinkMessage::<Request>::deserialize(&socket.recv_from_full()?.0)?.payload {
        NetlinkPayload::Error(answer) if answer.code.is_some() => Err(answer.to_io().into()),
        NetlinkPayload::Error(_) => Ok(()),
        _ => bail!("the kernel did not acknowledge it"),
    }
}

fn link(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.attributes) = (index, attributes);
    message
}

/// The ends of the veth pair, by their indexes.
#[derive(Clone, Copy, PartialEq)]
pub struct Ends {
    /// It cuts packets to the MTU.
    pub segmenter: u32,
    /// It holds them until they are due.
    pub queue: u32,
}

fn find_ends() -> Option<Ends> {
    let [segmenter, queue] = NAMES.map(index_of);
    Some(Ends { segmenter: segmenter?, queue: queue? })
}

fn add_qdisc(
    index: u32,
    parent: TcHandle,
    handle: TcHandle,
    attributes: Vec<TcAttribute>,
) -> Result<()> {
    let mut qdisc = TcMessage::default();
    (qdisc.header.index, qdisc.header.parent, qdisc.header.handle) = (index as i32, parent, handle);
    qdisc.attributes = attributes;
    send_request(Request::NewQueueDiscipline(qdisc), NLM_F_CREATE)
}

pub fn create() -> Result<Ends> {
    let queues = online_cpus()?.len().min(QUEUES_MAX) as u16;
    let [mut segmenter, queue] = NAMES.map(|name| {
        let sizes = [LinkAttribute::Mtu(MTU), LinkAttribute::NumTxQueues(queues.into())];
        link(0, sizes.into_iter().chain([LinkAttribute::IfName(name.into())]).collect())
    });
    let pair =
        vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(queue)))];
    segmenter.attributes.extend([LinkAttribute::GsoMaxSegs(1), LinkAttribute::LinkInfo(pair)]);
    send_request(Request::NewLink(segmenter), NLM_F_CREATE | NLM_F_EXCL)
        .context("cannot make a veth pair (CONFIG_VETH)")?;
    let ends @ Ends { segmenter, queue } = find_ends().context("the veth pair has gone")?;

    // mq refuses a device that has only one queue.
    let mut parents = vec![TcHandle::ROOT];
    if queues > 1 {
        add_qdisc(queue, TcHandle::ROOT, MQ, vec![TcAttribute::Kind("mq".into())])
            .context("cannot add the mq qdisc")?;
        parents = (1..=queues).map(|minor| TcHandle { minor, ..MQ }).collect();
    }
    for parent in parents {
        let limits = FQ_LIMITS
            .map(|kind| TcOption::Other(DefaultNla::new(kind, PACKETS_MAX.to_ne_bytes().into())));
        let fq = vec![TcAttribute::Kind("fq".into()), TcAttribute::Options(limits.into())];
        add_qdisc(queue, parent, TcHandle::UNSPEC, fq)
            .context("cannot add the fq qdisc (CONFIG_NET_SCH_FQ)")?;
    }
    for (name, index) in NAMES.into_iter().zip([segmenter, queue]) {
        // So that it gets no address. A kernel may lack IPv6.
        let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
        let (mut up, flags) = (link(index, Vec::new()), LinkFlags::Up | LinkFlags::Noarp);
        (up.header.flags, up.header.change_mask) = (flags, flags);
        send_request(Request::SetLink(up), 0).with_context(|| format!("cannot bring {name} up"))?;
    }
    Ok(ends)
}

pub fn exists() -> bool {
    NAMES.into_iter().any(|name| index_of(name).is_some())
}

/// Otherwise batch's packets are being lost.
pub fn is_intact(ends: Ends) -> bool {
    // Reading `carrier` would wait for a lock of the whole network stack.
    let is_up = |name| {
        let flags = std::fs::read_to_string(format!("{DEVICES}/{name}/flags")).unwrap_or_default();
        i32::from_str_radix(flags.trim().trim_start_matches("0x"), 16)
            .is_ok_and(|flags| flags & libc::IFF_UP != 0)
    };
    find_ends() == Some(ends) && NAMES.into_iter().all(is_up)
}

/// Both ends go together, and the qdiscs with them.
pub fn remove() -> Result<()> {
    let Some(index) = NAMES.into_iter().find_map(index_of) else { return Ok(()) };
    send_request(Request::DelLink(link(index, Vec::new())), 0)
        .with_context(|| format!("cannot remove {}", NAMES[0]))
}
