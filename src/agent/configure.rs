//! Puts a config in force: at the start, on a reload, and under a cluster's policy.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;
use giveway_api::{Policy, Response};
use giveway_common::lock;
use tracing::{error, info, warn};

use super::Agent;
use crate::agent::server::{Command, MetricsServer};
use crate::config::{Config, Listen};
use crate::workloads::Rule;
use crate::workloads::Scanner;

/// Whoever asks after a SIGHUP expects the new config, and is kept waiting for it this long at most.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

impl Agent {
    /// The file is read on another thread, which then asks the loop to `reload`.
    pub(super) fn start_reload(&mut self, reply: Option<Sender<Response>>) {
        let (options, slot, commands) =
            (self.options.clone(), Arc::clone(&self.read_config), Arc::clone(&self.commands));
        let waiting = reply.clone();
        self.reloading_until = Some(Instant::now() + READ_TIMEOUT);
        let read = move || {
            let config = options.read_config();
            *lock(&slot) = Some(config);
            let response = commands.ask(Command::Configure);
            waiting.map(|reply| reply.send(response));
        };
        if !self.config_reader.try_submit(read) {
            let refusal = "earlier reloads are still waiting for the config's file system";
            warn!("{refusal}");
            reply.map(|reply| reply.send(Response::Error(refusal.into())));
        }
    }

    pub(super) fn reload(&mut self) {
        self.reloading_until = None;
        let Some(read) = lock(&self.read_config).take() else { return };
        let loaded = read.and_then(|own| {
            let config = own.under(&self.cluster.policy)?;
            self.listen(own.metrics.listen).map(|()| (own, config))
        });
        match loaded {
            Ok((own, config)) => {
                (self.own_config, self.config_error) = (own, None);
                self.configure(config);
                info!("reloaded the config");
            }
            Err(error) => {
                error!("keeping the old config: {error:#}");
                self.config_error = Some(format!("{error:#}"));
            }
        }
    }

    pub(super) fn apply_policy(&mut self, policy: Policy) -> Response {
        match self.own_config.under(&policy) {
            Ok(config) => {
                info!(pool = policy.pool, "following the cluster's policy");
                self.cluster.policy = policy;
                self.configure(config);
                Response::Done
            }
            Err(error) => Response::Error(format!("{error:#}")),
        }
    }

    fn configure(&mut self, config: Config) {
        self.config = config;
        self.control.queue.configure(&self.config);
        self.enforcer.level = self.options.level(&self.config);
        self.configure_resources();
        self.apply();
        self.apply_command_rules();
        self.supervise_scheduler();
        self.warn_if_batch();
    }

    /// On an error, the old listener stays.
    pub(super) fn listen(&mut self, listen: Listen) -> Result<()> {
        let address = listen.address();
        if address == self.metrics.as_ref().map(|server| server.address) {
            return Ok(());
        }
        let start = |address| MetricsServer::start(address, Arc::clone(&self.commands));
        self.metrics = match address.map(start).transpose() {
            // A port that nobody chose is no reason to leave services unprotected.
            Err(error) if listen == Listen::Default => {
                warn!("{error:#}; set metrics.listen to another address");
                None
            }
            other => other?,
        };
        Ok(())
    }

    pub(super) fn configure_resources(&mut self) {
        self.enforcer.config = self.config.settings();
        for resource in self.enforcer.resources.iter_mut() {
            resource.configure(&self.enforcer.config, &mut self.probes);
        }
    }

    /// When those rules change, every process goes back, to be matched afresh.
    pub(super) fn apply_command_rules(&mut self) {
        let rules = self.config.rules.iter().filter_map(Rule::for_commands).cloned();
        let rules: Vec<_> = rules.filter(|_| !self.options.observe).collect();
        if self.scanner.as_ref().is_some_and(|scanner| scanner.rules == rules) {
            return;
        }
        if self.inherited_rules.take() != Some(rules.iter().map(ToString::to_string).collect()) {
            self.remove_match_cgroups();
        }
        let scanner = (!rules.is_empty()).then(|| Scanner::start(rules)).transpose();
        self.scanner =
            scanner.inspect_err(|error| warn!("cannot match commands: {error}")).ok().flatten();
    }

    /// First undoes what was done to the processes for their class.
    pub(super) fn remove_match_cgroups(&mut self) -> bool {
        self.enforcer.match_cgroups.unlabel();
        self.watcher.sync();
        self.apply_changes();
        self.enforcer.match_cgroups.remove_all()
    }
}
