//! The `[network]` table.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use giveway_common::amount::{Percent, RawValue};
use ipnet::IpNet;
use serde::Deserialize;

use crate::kernel::bpf::intf;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkConfig {
    pub enabled: bool,
    /// Of a link that is in use: the most that batch gets, and the least.
    pub ceiling: Percent,
    pub floor: Percent,
    #[serde(rename = "link")]
    pub links: Vec<LinkConfig>,
    #[serde(rename = "cap")]
    pub caps: Vec<CapConfig>,
}

impl Default for NetworkConfig {
    fn default() -> Self {
        NetworkConfig {
            enabled: true,
            ceiling: Percent(0.9),
            floor: Percent(0.05),
            links: Vec::new(),
            caps: Vec::new(),
        }
    }
}

impl NetworkConfig {
    pub fn check(&self) -> Result<()> {
        let prefixes: usize = self.caps.iter().map(|cap| cap.prefixes.len()).sum();
        ensure!(
            (0.01..=self.ceiling.0).contains(&self.floor.0),
            "network.floor must be from 1% to the ceiling"
        );
        ensure!(
            self.links.len() <= intf::network_limits_MAX_LINKS as usize,
            "there may be 16 links"
        );
        ensure!(
            self.caps.len() <= intf::network_limits_MAX_CAPS as usize
                && prefixes <= intf::network_limits_MAX_PREFIXES as usize,
            "there may be 16 caps, with 4,096 prefixes in all"
        );
        Ok(())
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LinkConfig {
    pub name: String,
    pub rate: Option<Rate>,
    pub pace: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CapConfig {
    pub prefixes: Vec<Prefix>,
    pub rate: Rate,
}

/// In bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct Rate(pub u64);

impl TryFrom<RawValue> for Rate {
    type Error = String;

    /// Always bits, since case is ignored and could not tell them from bytes.
    fn try_from(written: RawValue) -> Result<Rate, String> {
        let text = written.text();
        let amount = ["bit/s", "bits/s", "bit", "bits", "bps"]
            .iter()
            .find_map(|unit| text.strip_suffix(unit));
        let bits = amount.and_then(|amount| {
            let scales = [('k', 1e3), ('m', 1e6), ('g', 1e9), ('t', 1e12)];
            let (number, scale) = scales
                .iter()
                .find_map(|&(letter, scale)| Some((amount.strip_suffix(letter)?, scale)))?;
            Some(number.trim().parse::<f64>().ok()? * scale)
        });
        let rate =
            bits.filter(|bits| (1e6..=1e13).contains(bits)).map(|bits| Rate((bits / 8.0) as u64));
        rate.ok_or_else(|| format!(r#"{text:?} is not a rate from "1Mbit" to "10Tbit""#))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(pub IpNet);

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Prefix, String> {
        let prefix =
            text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        prefix
            .map(|prefix| Prefix(prefix.trunc()))
            .map_err(|_| format!(r#"{text:?} is not a prefix such as "10.2.0.0/16""#))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bits_however_it_is_written() {
        let rate = |text: &str| Rate::try_from(RawValue::Text(text.into())).map(|rate| rate.0).ok();
        for text in ["10Gbit", " 10 Gbps ", "10000 MBIT/S", "0.01tbit"] {
            assert_eq!(rate(text), Some(1_250_000_000), "{text}");
        }
        assert!(
            ["10GB/s", "10", "10G", "1kbit", "nanGbit", "-1Gbit"]
                .iter()
                .all(|text| rate(text).is_none())
        );
    }
}
