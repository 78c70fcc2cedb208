//! The config that the reporter and the links share. docs/reference/cluster.md is its reference.

mod pool;
mod source;
mod yarn;

use anyhow::{Result, ensure};
use giveway_api::Class;
use giveway_common::amount::{Percent, RawValue, Time};
use giveway_common::syntax;
use globset::{GlobBuilder, GlobMatcher};
use serde::Deserialize;

pub use pool::Pool;
pub use source::{FileSource, LiveConfig, Source};
pub use yarn::{SchedulerKind, Sharing, YarnConfig};

use crate::protocol::PERIOD;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Option<Count>,
    /// Stop admitting batch work everywhere, and evict what there is.
    pub drain: bool,
    pub fleet: FleetConfig,
    #[serde(rename = "pool")]
    pub pools: Vec<Pool>,
    pub kubernetes: KubernetesConfig,
    pub kueue: KueueConfig,
    pub yarn: YarnConfig,
    pub sharing: Sharing,
    #[serde(skip)]
    pub is_fallback: bool,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetConfig {
    pub stale_after: Time,
    /// How long after a change to its advertised capacity a node must wait before it may grow.
    pub growth_interval: Time,
    pub evictions_per_minute: Count,
    pub degrade_at: Percent,
    pub degrade_nodes_min: Count,
    pub degrade_for: Time,
}

impl Default for FleetConfig {
    fn default() -> Self {
        FleetConfig {
            stale_after: Time::of_seconds(20),
            growth_interval: Time::of_seconds(30),
            evictions_per_minute: Count(60),
            degrade_at: Percent(0.1),
            degrade_nodes_min: Count(3),
            degrade_for: Time::of_seconds(120),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesConfig {
    /// The namespaces whose pods may have the latency class. Without a list, all may.
    pub latency_namespaces: Option<Vec<Pattern>>,
    pub qos: Qos,
    pub writes_per_second: Count,
    /// Field managers whose batch resources may be overwritten.
    pub take_over_from: Vec<String>,
}

impl Default for KubernetesConfig {
    fn default() -> Self {
        KubernetesConfig {
            latency_namespaces: None,
            qos: Qos::default(),
            writes_per_second: Count(200),
            take_over_from: Vec::new(),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KueueConfig {
    /// For how long gangs may hold more than is lent.
    pub grace: Time,
}

impl Default for KueueConfig {
    fn default() -> Self {
        KueueConfig { grace: Time::of_seconds(30) }
    }
}

/// The classes of pods that have no marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Qos {
    pub guaranteed: Option<Class>,
    pub burstable: Option<Class>,
    #[serde(alias = "besteffort")]
    pub best_effort: Option<Class>,
}

/// A whole number. Helm writes 60 as `60.0`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct Count(pub usize);

impl TryFrom<RawValue> for Count {
    type Error = String;

    fn try_from(raw: RawValue) -> Result<Count, String> {
        let text = raw.text();
        let number = text.parse().ok().filter(|&number| number <= 1_000_000);
        number.map(Count).ok_or_else(|| format!("{text} is not a whole number from 0 to 1,000,000"))
    }
}

/// A case-insensitive glob pattern.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(GlobMatcher);

impl Pattern {
    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }
}

impl TryFrom<String> for Pattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Pattern, globset::Error> {
        Ok(Pattern(GlobBuilder::new(text.trim()).case_insensitive(true).build()?.compile_matcher()))
    }
}

impl Config {
    /// The config used when the real one is bad at startup. Under it no node lends, and no new pod
    /// gets the latency class.
    pub fn fallback() -> Config {
        let kubernetes = KubernetesConfig {
            latency_namespaces: Some(Vec::new()),
            ..KubernetesConfig::default()
        };
        Config { kubernetes, is_fallback: true, ..Config::default() }
    }

    pub fn parse(text: &str) -> Result<Config> {
        let config: Config = syntax::parse(text)?;
        let Count(version) = config.version.unwrap_or(Count(1));
        ensure!(version == 1, "this release reads config version 1, not {version}");
        ensure!(
            config.fleet.stale_after.duration() >= 2 * PERIOD,
            "fleet.stale_after must be at least 10s, as nodes report every 5s"
        );
        ensure!(config.kubernetes.writes_per_second.0 > 0, "kubernetes.writes_per_second is 0");
        ensure!(config.yarn.writes_per_second.0 > 0, "yarn.writes_per_second is 0");
        for (index, pool) in config.pools.iter().enumerate() {
            let name = &pool.policy.pool;
            let is_first = config.pools[..index].iter().all(|other| other.policy.pool != *name);
            ensure!(is_first, "two pools are named {name:?}");
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_is_read_as_people_and_helm_write_it() {
        let text = "Drain = true\n[FLEET]\nevictions-per-minute = 5.0\n[kubernetes]\nlatency_namespaces = [' Prod-* ']\nqos.BestEffort = 'Batch'";
        let Config { drain, fleet, kubernetes, .. } = Config::parse(text).unwrap();
        assert_eq!(
            (drain, fleet.evictions_per_minute, kubernetes.qos.best_effort),
            (true, Count(5), Some(Class::Batch))
        );
        assert!(kubernetes.latency_namespaces.unwrap()[0].matches("prod-eu"));
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, message) in [
            (
                "[sharing]\nyarn = '60%'\nkubernetes = '60%'",
                "line 1: the shares of kubernetes and yarn must add up",
            ),
            ("yarn.memory_per_vcore = '10%'", "line 1: this must be a size from"),
            ("version = 2", "this release reads config version 1, not 2"),
            ("\ndrian = true", "line 2: unknown field `drian`"),
            ("fleet.evictions_per_minute = -1", "line 1: -1 is not a whole number"),
            ("fleet.stale_after = '1s'", "fleet.stale_after must be at least 10s"),
            ("pool = [{name = 'a'}, {name = ' a'}]", "two pools are named \"a\""),
            ("[[pool]]\nname = 'a'\nlabels = 'x in (y)'", "line 1: \"x in (y)\" is not a label"),
            (
                "[[pool]]\nname = 'a'\nmemory_watermark = '5%'",
                "line 1: a memory watermark under 50%",
            ),
            (
                "[[pool]]\nname = 'a'\npolicy.metrics.listen = 'off'",
                "line 1: a policy cannot set `metrics`",
            ),
        ] {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(error.starts_with(message), "{text:?} gave {error:?}");
        }
    }

    #[test]
    fn a_released_config_is_read() {
        let config = Config::parse(include_str!("../../../tests/released/cluster.toml")).unwrap();
        assert_eq!(config.fleet.evictions_per_minute, Count(7));
        assert_eq!(config.yarn.largest_container_vcores, Some(Count(4)));
        assert_eq!(config.pools[0].policy.memory_watermark, Some(0.8));
    }
}
