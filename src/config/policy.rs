//! What a cluster may lay over the config file.
//!
//! It cannot name files or addresses, or decide what is batch. Nor can it end a dry run, or lend
//! what the node itself holds in reserve.

use anyhow::{Result, ensure};
use giveway_api::Policy;
use serde::Deserialize;

use giveway_common::amount::{Percent, Time};
use giveway_common::syntax;

use super::{Config, SchedulerConfig, ServiceConfig, Windows};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Overrides {
    scheduler: Option<SchedulerConfig>,
    controller: ControllerOverrides,
    lending: LendingOverrides,
    windows: Option<Windows>,
    service: Vec<ServiceConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ControllerOverrides {
    dry_run: bool,
    step: Option<Time>,
    calm: Option<Time>,
    grace: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct LendingOverrides {
    margin: Option<Percent>,
}

impl Config {
    pub fn under(&self, policy: &Policy) -> Result<Config> {
        let Overrides { scheduler, controller, lending, windows, service } =
            syntax::parse(&policy.settings)?;
        ensure!(
            service.iter().all(|service| service.signal.is_none()),
            "only a node's own config may give a service a `signal`"
        );
        let [cpu, memory] =
            [policy.cpu_watermark, policy.memory_watermark].map(|mark| mark.unwrap_or(1.0));
        ensure!(
            (0.0..=1.0).contains(&cpu) && (0.5..=1.0).contains(&memory),
            "a watermark must be at most 100%, and that of memory at least 50%"
        );
        let mut config = self.clone();
        config.source.policy = policy.clone();
        config.scheduler = scheduler.unwrap_or(config.scheduler);
        config.windows = windows.unwrap_or(config.windows);
        config.services.extend(service);
        let timing = &mut config.controller;
        timing.dry_run |= controller.dry_run;
        timing.step = controller.step.unwrap_or(timing.step);
        timing.calm = controller.calm.unwrap_or(timing.calm);
        timing.grace = controller.grace.unwrap_or(timing.grace);
        config.lending.margin = lending.margin.or(config.lending.margin);
        config.lending.keep_at_least(1.0 - cpu, 1.0 - memory);
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire;

    #[test]
    fn a_policy_changes_what_it_names_and_loosens_no_guard_of_the_nodes() {
        let own =
            Config::of("controller = { dry_run = true, step = '7s' }\nlending.cpu_reserve = '50%'");
        let policy = wire!(Policy {
            cpu_watermark: Some(0.9),
            memory_watermark: Some(0.75),
            settings: "[Controller]\ndry_run = false\ngrace = '1m'".into(),
        });
        let Config { controller, lending, .. } = own.under(&policy).unwrap();
        assert_eq!(
            (controller.dry_run, controller.step.ms(), controller.grace.ms()),
            (true, 7000, 60_000)
        );
        assert_eq!((lending.cpu_reserve(1000), lending.memory_reserve(100 << 30)), (500, 25 << 30));
    }

    #[test]
    fn a_policy_cannot_reach_the_nodes_files_addresses_or_classes() {
        for (settings, message) in [
            ("controller.state_dir = '/etc'", "unknown field `state_dir`"),
            ("metrics.listen = '0.0.0.0:1'", "unknown field `metrics`"),
            ("[[rule]]\npath = '/**'\nclass = 'batch'", "unknown field `rule`"),
            (
                "[[service]]\npath = '/a'\nsignal = { url = 'http://localhost/', series = 'x', target = 1 }",
                "only a node's own",
            ),
        ] {
            let error =
                Config::default().under(&wire!(Policy { settings: settings.into() })).unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
        }
    }
}
