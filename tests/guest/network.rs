//! Pacing batch on a link. `tools/bench` has the latencies against those of the service alone.

use std::fs::{self, File};
use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;
use std::time::Duration;

use giveway_lab::rig::link::{Link, Route};
use nix::sched::{CloneFlags, setns};

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);
const HOST: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 1);

fn has_pacing_path() -> bool {
    Path::new("/sys/class/net/giveway0").exists()
}

#[test]
fn batch_has_a_quiet_link_and_leaves_no_queue_for_a_service() -> Result<()> {
    no_agent();
    let (link, (_file, arguments)) = (Link::lay()?, config(&Link::config())?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let qdiscs = run("tc qdisc")?;
    let mut agent = Agent::start(&arguments)?;
    link.await_shaper()?;
    assert_eq!(protection(&agent, "network")?, (true, "uplink at 100.0 Mbit/s".into()));
    assert_eq!(
        run("tc qdisc show dev giveway1")?.matches("qdisc fq ").count(),
        giveway_lab::rig::cpus()
    );
    // The p99 of less would be one of a handful of requests.
    let seconds = if is_long() { 3.0 } else { 2.0 };
    for bits in (0..8).filter(|bits| is_long() || *bits == 7) {
        let route =
            Route { in_pod: bits & 1 != 0, is_ipv6: bits & 2 != 0, receives: bits & 4 != 0 };
        let alone = route.ask(&service, seconds, 0)?.p99_us();
        // The link has been quiet when the first request comes.
        sleep(5.0);
        let _flood = route.flood(&batch)?;
        sleep(0.5);
        let (share, latencies) = route.share_during(|| route.ask(&service, seconds, 0))?;
        println!("{route:?}: the p99 alone is {alone} us");
        // Unprotected, a request waits for tens of milliseconds.
        assert_within("the p99 beside batch, us", latencies.p99_us(), ..2.0 * alone);
        assert_within("batch's share beside the service", share, 0.6..0.9);
        if is_long() {
            sleep(5.5);
            assert_within("its share of the quiet link", route.share_over(SECOND)?, 0.9..1.0);
        }
    }
    let evidence = decision(&agent, Action::YieldLink)?.evidence.unwrap_or_default();
    assert_eq!(
        (evidence.device.as_deref(), &*evidence.culprits[0].cgroup),
        (Some("uplink"), "/batch")
    );
    let asked = status_of(&agent, &service)?.network;
    // Requests of 200 bytes and answers of 1,000, with their headers.
    assert_within(
        "bytes in for each byte out",
        asked.received_bytes as f64 / asked.sent_bytes as f64,
        3.0..4.3,
    );
    stop_cleanly(&mut agent)?;
    assert_eq!((has_pacing_path(), run("tc qdisc")?), (false, qdiscs));
    await_no_programs()
}

#[test]
#[ignore = "in the long form only"]
fn a_daemon_that_does_batchs_io_leaves_no_queue_for_a_service() -> Result<()> {
    no_agent();
    let (link, (_file, arguments)) = (Link::lay()?, config(&Link::config())?);
    let (service, daemon) = (labelled("service", Class::Latency)?, doing_batch_io("daemon")?);
    let (mut agent, route) = (Agent::start(&arguments)?, Route::default());
    link.await_shaper()?;
    let alone = route.ask(&service, 2.0, 0)?.p99_us();
    let _flood = route.flood(&daemon)?;
    sleep(0.5);
    let (share, latencies) = route.share_during(|| route.ask(&service, 2.0, 0))?;
    assert_within("the p99 beside the daemon, us", latencies.p99_us(), ..2.0 * alone);
    assert_within("the daemon's share", share, 0.6..0.9);
    stop_cleanly(&mut agent)
}

#[test]
fn a_retransmit_is_counted_for_the_cgroup_whose_socket_sends_it() -> Result<()> {
    let (agent, _link) = (agent()?, Link::lay()?);
    let (caller, other) = (Cgroup::root().child("caller")?, Cgroup::root().child("other")?);
    // Nobody has this hardware address, so each SYN is lost.
    run("ip neighbour add 10.1.0.99 lladdr 02:00:00:00:00:99 dev uplink")?;
    Route::default().ask(&other, 0.1, 0)?;
    let _call = caller.start("bash -c 'exec 3<>/dev/tcp/10.1.0.99/7001'")?;
    let retransmits = |cgroup| status_of(&agent, cgroup).map(|status| status.network.retransmits);
    wait_until("a retransmit", || Ok(retransmits(&caller)? >= 1))?;
    // TCP may have sent a segment of the other's twice, as a probe for loss. Its sockets are closed by now.
    let (own, others) = (retransmits(&caller)?, retransmits(&other)?);
    wait_until("two more", || Ok(retransmits(&caller)? >= own + 2))?;
    assert_eq!(retransmits(&other)?, others);
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_cap_holds_beside_a_cnis_filters_and_a_crash_leaves_nothing() -> Result<()> {
    no_agent();
    let cap = "[[network.cap]]\nprefixes = ['fd01::/64']\nrate = '20Mbit'";
    let (link, (_file, arguments)) = (Link::lay()?, config(&(Link::config() + cap))?);
    run("tc qdisc add dev uplink clsact")?;
    // It matches only packets that still have the priority which the pod's side gave them.
    run("tc filter add dev uplink egress basic match 'meta(priority eq 5)' action pass")?;
    run("tc qdisc add dev to-pod clsact")?;
    run("tc filter add dev to-pod ingress matchall action skbedit priority 0:5")?;
    let (batch, qdiscs) = (labelled("batch", Class::Batch)?, run("tc qdisc")?);
    let mut agent = Agent::start(&arguments)?;
    link.await_shaper()?;
    let share = |route: Route, cgroup| {
        let _flood = route.flood(cgroup)?;
        sleep(0.5);
        route.share_over(SECOND)
    };
    let capped = Route { is_ipv6: true, in_pod: true, ..Route::default() };
    assert_within("batch's share, to the prefix", share(capped, &batch)?, 0.16..0.21);
    let count = |what: &str| {
        let figures = run(&format!("tc -s {what}"))?;
        let sent = figures.split_whitespace().skip_while(|word| *word != "Sent").nth(1);
        anyhow::Ok(sent.unwrap_or_default().parse::<f64>()?)
    };
    let (seen, sent) =
        (count("filter show dev uplink egress")?, count("qdisc show dev uplink root")?);
    assert_near("bytes that the CNI's filter saw", seen, sent, 0.05);
    assert_within(
        "batch's share of a quiet link, elsewhere",
        share(Route::default(), &batch)?,
        0.85..,
    );

    kill(&mut agent)?;
    await_no_programs()?;
    assert_within("batch's share with no agent", share(capped, &batch)?, 0.85..);
    let mut agent = Agent::start("--observe")?;
    assert_eq!((has_pacing_path(), run("tc qdisc")?), (false, qdiscs));
    assert_contains(&protection(&agent, "network")?.1, "no physical link is up");
    stop_cleanly(&mut agent)
}

#[test]
fn unless_it_is_paced_batch_is_slowed_in_place_and_loses_no_datagram() -> Result<()> {
    no_agent();
    let (link, (_file, arguments)) = (Link::lay()?, config(&(Link::config() + "pace = false"))?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let mut agent = Agent::start(&arguments)?;
    link.await_shaper()?;
    assert_eq!(protection(&agent, "network")?.1, "uplink at 100.0 Mbit/s, by early drops");
    for receives in [true, false].into_iter().take(if is_long() { 2 } else { 1 }) {
        let route = Route { receives, ..Route::default() };
        let _flood = route.flood(&batch)?;
        sleep(0.5);
        // A flow that starts again queues 10 ms at times. In 2 s of requests, one such burst can be the p99.
        let (share, latencies) = route.share_during(|| route.ask(&service, 6.0, 0))?;
        // Unprotected, a request waits for 50 ms or more. A flow that loses its last packet in flight
        // waits for a timer. A sender on this host does so more often, which leaves the link emptier.
        let (p99_us_max, share_min) = if receives { (10_000.0, 0.5) } else { (3_000.0, 0.3) };
        assert_within("the p99 beside batch, us", latencies.p99_us(), ..p99_us_max);
        assert_within("batch's share beside the service", share, share_min..0.9);
        let (receiver, sender) = datagram_pair(&batch)?;
        for _ in 0..200 {
            sender.send_to(&[0; 1000], (HOST, 7003))?;
            receiver.recv(&mut [0; 1000])?;
        }
    }
    assert!(!has_pacing_path());
    stop_cleanly(&mut agent)
}

#[test]
#[ignore = "in the long form only"]
fn a_bond_whose_ports_have_addresses_of_their_own_is_never_paced() -> Result<()> {
    no_agent();
    let _batch = labelled("batch", Class::Batch)?;
    run("modprobe bonding max_bonds=0")?;
    run("ip link add alb type bond mode balance-alb")?;
    for port in ["port0", "port1"] {
        run(&format!("ip link add {port} master alb type veth peer name far-{port}"))?;
        run(&format!("ip link set far-{port} up"))?;
    }
    run("ip link set alb up")?;
    for text in ["", "network.link = [{ name = 'alb' }]"] {
        let (_file, arguments) = config(text)?;
        let mut agent = Agent::start(&arguments)?;
        wait_until("the shaper", || {
            Ok(run("bpftool net show dev alb")?.contains("shape_received"))
        })?;
        // Each port does 10 Gbit/s.
        assert_eq!(protection(&agent, "network")?.1, "alb at 10.0 Gbit/s, by early drops");
        assert!(!has_pacing_path());
        stop_cleanly(&mut agent)?;
    }
    ["alb", "port0", "port1"]
        .iter()
        .try_for_each(|name| run(&format!("ip link delete {name}")).map(drop))
}

/// One socket of batch's, and one of the peer's. A socket stays in the cgroup and the namespace where
/// it was made.
fn datagram_pair(batch: &Cgroup) -> Result<(UdpSocket, UdpSocket)> {
    let home = fs::read_to_string("/proc/self/cgroup")?.trim().replace("0::", "/sys/fs/cgroup");
    batch.set("cgroup.procs", 0)?;
    let receiver = UdpSocket::bind("0.0.0.0:7003");
    fs::write(format!("{home}/cgroup.procs"), "0")?;
    let receiver = receiver?;
    receiver.set_read_timeout(Some(10 * SECOND))?;
    let in_peer = std::thread::spawn(|| {
        setns(File::open("/run/netns/peer")?, CloneFlags::CLONE_NEWNET)?;
        anyhow::Ok(UdpSocket::bind("0.0.0.0:0")?)
    });
    Ok((receiver, in_peer.join().expect("it does not panic")?))
}

#[test]
fn what_a_service_may_receive_too_is_never_held_back() -> Result<()> {
    no_agent();
    let (link, (_file, arguments)) = (Link::lay()?, config(&Link::config())?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let mut agent = Agent::start(&arguments)?;
    link.await_shaper()?;
    let ((receiver, sender), group) = (datagram_pair(&batch)?, Ipv4Addr::new(239, 1, 1, 1));
    receiver.join_multicast_v4(&group, &HOST)?;
    sender.set_broadcast(true)?;

    let paced_packets = || fs::read_to_string("/sys/class/net/giveway1/statistics/tx_packets");
    let is_held = |to: Ipv4Addr, bytes: usize| {
        Route::default().ask(&service, 0.1, 0)?;
        let (before, mut datagram) = (paced_packets()?, vec![0; bytes]);
        for _ in 0..5 {
            sender.send_to(&datagram, (to, 7003))?;
            receiver.recv(&mut datagram)?;
        }
        anyhow::Ok(paced_packets()? != before)
    };
    assert!(is_held(HOST, 500)?, "batch's own datagrams");
    assert!(!is_held(group, 500)?, "multicast");
    assert!(!is_held(Ipv4Addr::BROADCAST, 500)?, "broadcast");
    assert!(!is_held(HOST, 3000)?, "fragments");
    stop_cleanly(&mut agent)
}
