//! The `[[pool]]` tables: which nodes get which policy.

use std::collections::BTreeMap;

use anyhow::{Error, Result, bail, ensure};
use giveway_api::{Policy, wire};
use giveway_common::amount::Percent;
use ring::digest::{SHA256, digest};
use serde::Deserialize;

use super::{Pattern, Sharing};

/// The tables that a policy may set. The agent validates their contents.
const POLICY_TABLES: [&str; 5] = ["controller", "lending", "scheduler", "service", "windows"];
/// This is well below the agent's limit on the size of a request.
const POLICY_BYTES_MAX: usize = 16 << 10;

#[derive(Debug, Deserialize)]
#[serde(try_from = "RawPool")]
pub struct Pool {
    labels: Vec<LabelRequirement>,
    nodes: Option<Vec<Pattern>>,
    pub drain: bool,
    pub sharing: Option<Sharing>,
    pub policy: Policy,
}

/// One term of a label selector.
#[derive(Debug)]
struct LabelRequirement {
    key: String,
    /// Without a value, the label only has to exist.
    value: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawPool {
    name: String,
    #[serde(default)]
    labels: String,
    nodes: Option<Vec<Pattern>>,
    #[serde(default)]
    drain: bool,
    sharing: Option<Sharing>,
    cpu_watermark: Option<Percent>,
    memory_watermark: Option<Percent>,
    #[serde(default)]
    policy: toml::Table,
}

impl TryFrom<RawPool> for Pool {
    type Error = Error;

    fn try_from(raw: RawPool) -> Result<Pool> {
        let name = raw.name.trim();
        ensure!((1..=253).contains(&name.len()), "a pool's name must have 1 to 253 bytes");
        ensure!(
            raw.memory_watermark.is_none_or(|mark| mark.0 >= 0.5),
            "a memory watermark under 50% would evict batch from nodes that are half empty"
        );
        if let Some(key) = raw.policy.keys().find(|key| !POLICY_TABLES.contains(&key.as_str())) {
            bail!("a policy cannot set `{key}`, only {}", POLICY_TABLES.join(", "));
        }
        let mut policy = wire!(Policy {
            pool: name.to_owned(),
            cpu_watermark: raw.cpu_watermark.map(|mark| mark.0),
            memory_watermark: raw.memory_watermark.map(|mark| mark.0),
            settings: toml::to_string(&raw.policy)?,
        });
        ensure!(policy.settings.len() <= POLICY_BYTES_MAX, "a policy may be at most 16 KiB");
        let hash = digest(&SHA256, &serde_json::to_vec(&policy)?);
        policy.id = hash.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let terms = raw.labels.split(',').map(str::trim).filter(|term| !term.is_empty());
        let labels = terms.map(parse_label).collect::<Result<_>>()?;
        Ok(Pool { labels, nodes: raw.nodes, drain: raw.drain, sharing: raw.sharing, policy })
    }
}

fn parse_label(term: &str) -> Result<LabelRequirement> {
    let (key, value) = match term.split_once('=') {
        Some((key, value)) => (key.trim(), Some(value.trim_start_matches('=').trim())),
        None => (term, None),
    };
    let is_plain =
        |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    ensure!(
        !key.is_empty() && is_plain(key) && value.is_none_or(is_plain),
        r#"{term:?} is not a label such as "pool=web", or a label's key"#
    );
    Ok(LabelRequirement { key: key.to_owned(), value: value.map(str::to_owned) })
}

impl Pool {
    pub fn matches(&self, node: &str, labels: &BTreeMap<String, String>) -> bool {
        let is_met = |LabelRequirement { key, value: wanted }: &LabelRequirement| {
            labels
                .get(key)
                .is_some_and(|value| wanted.as_ref().is_none_or(|wanted| wanted == value))
        };
        self.labels.iter().all(is_met)
            && self.nodes.as_ref().is_none_or(|nodes| nodes.iter().any(|name| name.matches(node)))
    }
}
