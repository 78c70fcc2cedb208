//! The config file. It gathers the engine's tables and each resource's own.

mod history;
mod jobs;
mod metrics;
mod policy;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use giveway_api::Policy;
use giveway_common::syntax;
use serde::{Deserialize, Serialize};

pub use history::HistoryConfig;
use jobs::JobsConfig;
pub use metrics::Listen;
use metrics::MetricsConfig;

use crate::engine::Settings;
use crate::engine::settings::{ControllerConfig, LendingConfig, ServiceConfig, Windows};
use crate::resources::cpu::config::SchedulerConfig;
use crate::resources::disk_space::config::StorageConfig;
use crate::resources::llc::config::CacheConfig;
use crate::resources::network::config::NetworkConfig;
use crate::resources::numa::config::NumaConfig;
use crate::text::printable;
use crate::workloads::Rule;

pub const DEFAULT_PATH: &str = "/etc/giveway/config.toml";
pub const EXAMPLE: &str = include_str!("example.toml");
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "version")]
    _version: Version,
    pub scheduler: SchedulerConfig,
    pub metrics: MetricsConfig,
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
    pub controller: ControllerConfig,
    pub lending: LendingConfig,
    pub windows: Windows,
    pub jobs: JobsConfig,
    pub history: HistoryConfig,
    pub network: NetworkConfig,
    pub storage: StorageConfig,
    pub cache: CacheConfig,
    pub numa: NumaConfig,
    #[serde(rename = "service")]
    pub services: Vec<ServiceConfig>,
    #[serde(skip)]
    pub source: Source,
}

/// What a config was made from, which a recording keeps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    /// The file's text, less its URLs, which may hold passwords.
    pub file: String,
    pub policy: Policy,
    /// The zone of the time windows, which may have been the host's own.
    pub time_zone: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "u32")]
struct Version;

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Version, String> {
        match version {
            FORMAT_VERSION => Ok(Version),
            _ => Err(format!("this release reads config version {FORMAT_VERSION}, not {version}")),
        }
    }
}

impl Config {
    /// Reads the given file. With none, reads the default file if there is one.
    pub fn load(path: Option<&Path>) -> Result<Config> {
        let path = match path {
            Some(path) => path,
            None if Path::new(DEFAULT_PATH).symlink_metadata().is_ok() => Path::new(DEFAULT_PATH),
            None => return Ok(Config::default()),
        };
        syntax::read(path).and_then(|text| Config::parse(&text)).with_context(|| printable(path))
    }

    /// For the agent that a selftest starts.
    pub fn temporary() -> Result<Config> {
        Config::parse(&format!(
            "controller = {{ dry_run = true, state_dir = '{}' }}\nmetrics.listen = 'off'\nhistory.days = 0",
            crate::sandbox::STATE_DIR
        ))
    }

    /// As it was when it was recorded. `own` takes the place of the file.
    pub fn recorded(source: &Source, own: Option<&Config>) -> Result<Config> {
        let Some(own) = own else {
            let mut config = Config::parse(&source.file)?.under(&source.policy)?;
            source.time_zone.clone().map_or(Ok(()), |zone| config.windows.set_zone(zone))?;
            return Ok(config);
        };
        own.under(&source.policy)
    }

    /// As `source`, for a recording.
    pub fn to_record(&self) -> Source {
        Source { time_zone: self.windows.zone_name(), ..self.source.clone() }
    }

    fn parse(text: &str) -> Result<Config> {
        let mut config: Config = syntax::parse(text)?;
        config.source.file = without_urls(text);
        config.network.check()?;
        config.jobs.check()?;
        config.history.check()?;
        let mut paths = config
            .storage
            .scratch
            .iter()
            .chain(&config.storage.ignore)
            .chain(Some(&config.cache.path));
        ensure!(
            paths.all(|path| path.is_absolute()),
            "the paths in [storage] and [cache] must be absolute"
        );
        Ok(config)
    }

    /// What can be dumped in time. Half of the grace period is kept for the signal.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.jobs.checkpoint_rate().saturating_mul(self.controller.grace.ms()) / 2000
    }

    /// What the engine and the resources get to see.
    pub fn settings(&self) -> Settings {
        let config = self.clone();
        Settings {
            controller: config.controller,
            lending: config.lending,
            windows: config.windows,
            services: config.services,
            sections: vec![
                Arc::new(config.scheduler),
                Arc::new(config.network),
                Arc::new(config.storage),
                Arc::new(config.cache),
                Arc::new(config.numa),
            ],
        }
    }

    #[cfg(test)]
    pub fn of(text: &str) -> Config {
        Config::parse(text).unwrap()
    }
}

fn without_urls(text: &str) -> String {
    let mut parts = text.split("://");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |kept, part| {
        let end = part.find(|c: char| c.is_whitespace() || matches!(c, '"' | '\''));
        kept + "://localhost/" + &part[end.unwrap_or(part.len())..]
    })
}

#[cfg(test)]
mod tests {
    use giveway_api::Class;

    use super::*;

    fn load(bytes: &[u8]) -> Result<Config> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        Config::load(Some(file.path()))
    }

    fn message(text: &str) -> String {
        load(text.as_bytes()).unwrap_err().root_cause().to_string()
    }

    #[test]
    fn a_config_loads_however_it_was_saved() {
        let text = "[Scheduler]\r\nSMT-Exclusive = true\r\n[[RULE]]\r\nPath = ' /Jobs '\r\nCLASS = 'Batch '\r\n";
        let marked = format!("\u{feff}{text}");
        let utf16_le: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let utf16_be: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let old_mac = text.replace("\r\n", "\r");
        for bytes in [text.as_bytes(), marked.as_bytes(), &utf16_le, &utf16_be, old_mac.as_bytes()]
        {
            let config = load(bytes).unwrap();
            assert!(config.scheduler.smt_exclusive);
            assert_eq!(config.rules[0].class, Class::Batch);
            assert!(config.rules[0].matches(Path::new("/Jobs")));
        }
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (text, start) in [
            ("\n[scheduler]\nsmt_exclusiv = true", "line 3: unknown field `smt_exclusiv`"),
            ("[[rule]]\npath = '/a'\nclass = 'fast'", r#"line 3: "fast" is not a class"#),
            ("\n[[rule]]\nclass = 'batch'", "line 2: a rule needs one of `path`, `unit` and"),
            ("[[rule]]\npath = '/a'\nclass = 'latency'\npriority = 1", "line 1: only a batch rule"),
            ("[[service]]\nunit = 'db'\nio_p99 = '5'", r#"line 3: "5" is not a time"#),
            ("[[service]]\nio_p99 = '5ms'", "line 1: a service needs either"),
            ("[lending]\nmemory_reserve = '120%'", r#"line 2: "120%" is not"#),
            ("[windows]\ntime_zone = 'Mars/Base'", r#"line 2: "Mars/Base" is not a time zone"#),
            ("[windows]\nopen = ['01:00-25:00']", r#"line 2: "01:00-25:00" is not a window"#),
            ("[controller]\ncounters = 'on'", r#"line 2: "on" is not one of hardware"#),
            ("[[rule]]\nclass = 'batch'\npath = '/a['", r#"line 3: "/a[" is not a valid pattern"#),
            ("[metrics]\nlisten = 'nowhere'", r#"line 2: "nowhere" is not an address"#),
            ("[metrics]\nlisten = 'off'\nLISTEN = 'off'", "line 3: `listen` is set twice"),
            ("version = 2", "line 1: this release reads config version 1, not 2"),
            ("\n\nwhat", "line 3: "),
        ] {
            assert!(message(text).starts_with(start), "{text:?} gave {:?}", message(text));
        }
    }

    #[test]
    fn each_mistake_in_a_resources_table_is_named() {
        for (text, message) in [
            ("network.floor = '95%'", "network.floor must be"),
            ("[[network.cap]]\nrate = '1Gbit'\nprefixes = ['10.0.0.0/33']", "is not a prefix"),
            ("storage.scratch = ['relative']", "must be absolute"),
            ("jobs.checkpoint_dir = 'here'", "must be absolute"),
            ("jobs.checkpoint_rate = '50%'", "a size for each second"),
            ("history.max_size = '0%'", "at least 1MiB"),
            ("numa.avoid = 'cores'", "cpus"),
        ] {
            let error = format!("{:#}", Config::parse(text).unwrap_err());
            assert!(error.contains(message), "{text} gave {error}");
        }
    }

    #[test]
    fn the_example_changes_nothing_and_each_line_of_it_can_be_used() {
        let example = Config { source: Source::default(), ..Config::of(EXAMPLE) };
        assert_eq!(format!("{example:?}"), format!("{:?}", Config::default()));
        let is_setting = |line: &&str| !line.is_empty() && !line.starts_with(' ');
        let lines =
            EXAMPLE.lines().map(|line| line.strip_prefix('#').filter(is_setting).unwrap_or(line));
        let config = Config::of(&Vec::from_iter(lines).join("\n"));
        assert_eq!((config.rules.len(), config.network.caps.len()), (3, 1));
    }

    #[test]
    fn a_recording_gets_no_url() {
        let signal = "{ url = 'http://me:secret@db:9187/m', series = 'x', target = 2 }";
        let source =
            Config::of(&format!("[[service]]\npath = '/a'\nsignal = {signal}")).to_record();
        let again = Config::recorded(&source, None).unwrap();
        assert!(!source.file.contains("secret"), "{source:?}");
        assert_eq!(again.services[0].signal.as_ref().map(|signal| signal.target), Some(2.0));
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = Config::load(Some(Path::new("/dev/zero"))).unwrap_err();
        assert_eq!(format!("{error:#}"), "/dev/zero: a config may be at most 1 MiB");
    }

    #[test]
    fn rules_in_two_spellings_keep_their_order() {
        let rule = |key, class| format!("[[{key}]]\npath = '/a'\nclass = '{class}'\n");
        let text =
            [rule("rule", "latency"), rule("Rule", "normal"), rule("rule", "batch")].concat();
        let classes: Vec<Class> = Config::of(&text).rules.iter().map(|rule| rule.class).collect();
        assert_eq!(classes, Class::ALL);
    }
}
