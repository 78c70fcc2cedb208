//! The network links that batch shares with services, and how fast they are.

use std::fs;
use std::path::Path;

use super::config::{NetworkConfig, Rate};
use crate::kernel::bpf::intf;
use crate::text::unicode;

pub const DEVICES: &str = "/sys/class/net";
const ETHERNET: &str = "1";

#[derive(Clone, Debug, PartialEq)]
pub struct Uplink {
    pub name: String,
    /// In bytes a second, or why it cannot be protected.
    pub rate: Result<u64, String>,
    /// Batch's packets take the pacing path.
    pub is_paced: bool,
}

/// Whether a device is a bond that takes packets for its ports' own addresses, or lies above one.
/// The pacing path would lose those packets.
fn has_port_addresses(device: &Path) -> bool {
    let mode = fs::read_to_string(device.join("bonding/mode")).unwrap_or_default();
    let entries = fs::read_dir(device).into_iter().flatten().flatten();
    let mut lower = entries.filter(|entry| unicode(entry.file_name()).starts_with("lower_"));
    ["balance-alb", "balance-tlb"].iter().any(|name| mode.starts_with(name))
        || lower.any(|entry| has_port_addresses(&entry.path()))
}

/// Those in the config, or else every bond and every physical port outside one that has a carrier.
pub fn find(devices: &Path, config: &NetworkConfig) -> Vec<Uplink> {
    let read = |name: &str, file| {
        fs::read_to_string(devices.join(name).join(file)).unwrap_or_default().trim().to_owned()
    };
    let rate_of = |name: &str, given: Option<Rate>| {
        let speed = |name: &str| {
            read(name, "speed").parse::<u64>().ok().filter(|speed| (1..10_000_000).contains(speed))
        };
        // A bond's own speed may be the sum of its ports', but one flow can fill only one.
        let ports = read(name, "bonding/slaves");
        let megabits = ports.split_whitespace().chain([name]).filter_map(speed).min();
        match read(name, "type").as_str() {
            "" => Err("there is no such link".to_owned()),
            ETHERNET => given
                .map(|rate| rate.0)
                .or(megabits.map(|speed| speed * 125_000))
                .ok_or("its rate is unknown, and [[network.link]] can give it".to_owned()),
            _ => Err("it is not Ethernet".to_owned()),
        }
    };
    let is_uplink = |name: &String| {
        let has = |file| devices.join(name).join(file).exists();
        // A cloud's virtual function hands its packets to the device that is its master.
        let is_part = has("master")
            && !has("brport")
            && !has("master/bridge")
            && (has("bonding_slave") || has("master/device"));
        (has("device") || has("bonding")) && !is_part && read(name, "operstate") == "up"
    };
    let is_paced = |name: &str| {
        let named = config.links.iter().find(|link| link.name.trim() == name);
        named.and_then(|link| link.pace).unwrap_or(named.is_some() || !config.caps.is_empty())
            && !has_port_addresses(&devices.join(name))
    };
    let mut chosen =
        Vec::from_iter(config.links.iter().map(|link| (link.name.trim().to_owned(), link.rate)));
    if chosen.is_empty() {
        let names = fs::read_dir(devices)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| unicode(entry.file_name()));
        chosen.extend(names.filter(is_uplink).map(|name| (name, None)));
    }
    chosen.sort_by(|a, b| a.0.cmp(&b.0));
    chosen.dedup_by(|a, b| a.0 == b.0);
    let link = |(index, (name, given)): (usize, (String, _))| Uplink {
        rate: rate_of(&name, given).and_then(|rate| {
            (index < intf::network_limits_MAX_LINKS as usize)
                .then_some(rate)
                .ok_or("only 16 links can be protected".into())
        }),
        is_paced: is_paced(&name),
        name,
    };
    chosen.into_iter().enumerate().map(link).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::fake::tree_of;
    use giveway_common::syntax::parse;

    #[test]
    fn a_bond_stands_for_its_ports_and_the_config_for_what_a_driver_cannot_say() {
        let devices = [
            ("bond0", "50000", "bonding/slaves=eth0 bonding/mode=balance-alb"),
            ("eth0", "25000", "device master bonding_slave"),
            ("eth1", "-1", "device"),
            ("eth2", "1000", "device master brport"),
            ("veth9", "10000", ""),
            ("vlan7", "50000", "lower_br0/lower_bond0/bonding/mode=balance-tlb"),
        ];
        let files =
            devices.iter().flat_map(|(name, speed, marks)| {
                let facts = [format!("speed={speed}"), "type=1".into(), "operstate=up".into()];
                facts
                    .into_iter()
                    .chain(marks.split_whitespace().map(|mark| {
                        if mark.contains('=') { mark.into() } else { format!("{mark}=") }
                    }))
                    .map(move |fact| format!("{name}/{fact}"))
            });
        let tree = tree_of(files);
        let found = |config| {
            Vec::from_iter(
                find(tree.path(), &parse(config).unwrap())
                    .into_iter()
                    .map(|link| (link.name, link.rate.ok())),
            )
        };
        assert_eq!(
            found(""),
            [
                ("bond0".into(), Some(3_125_000_000)),
                ("eth1".into(), None),
                ("eth2".into(), Some(125_000_000))
            ]
        );
        assert_eq!(
            found("link = [{ name = ' eth1 ', rate = '8Mbit' }, { name = 'gone' }]"),
            [("eth1".into(), Some(1_000_000)), ("gone".into(), None)]
        );
        let paced = |config| {
            let links = find(tree.path(), &parse(config).unwrap()).into_iter();
            Vec::from_iter(links.filter(|link| link.is_paced).map(|link| link.name))
        };
        assert_eq!(paced(""), [""; 0]);
        assert_eq!(paced("link = [{ name = 'vlan7' }, { name = 'veth9' }]"), ["veth9"]);
        assert_eq!(
            paced(
                "link = [{ name = 'bond0' }, { name = 'eth1' }, { name = 'eth2', pace = false }]"
            ),
            ["eth1"]
        );
    }
}
