//! Leader election through a Lease. Each replica times the Lease on its own clock, so clocks need
//! not agree.

use std::time::Duration;

use anyhow::Result;
use giveway_common::fault::FaultLatch;
use k8s_openapi::api::coordination::v1;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::kubernetes::{status_code, with_timeout};

/// Another replica takes over a Lease that has not changed for this long.
const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);
/// Until a standby sees that the Lease is free, it sends every link away to connect again.
const STANDBY_PERIOD: Duration = Duration::from_millis(250);

pub struct LeaderElector {
    api: Api<v1::Lease>,
    name: String,
    identity: String,
    /// The last resource version that was seen, and when it was first seen.
    observed_version: Option<String>,
    observed_at: Instant,
    renewed_at: Instant,
    fault: FaultLatch,
}

impl LeaderElector {
    pub fn new(client: Client, name: String, identity: String) -> LeaderElector {
        let (api, now) = (Api::default_namespaced(client), Instant::now());
        LeaderElector {
            api,
            name,
            identity,
            observed_version: None,
            observed_at: now,
            renewed_at: now,
            fault: FaultLatch::new("use the Lease"),
        }
    }

    /// Waits until this replica holds the Lease. After each attempt, `on_observed` is told whether
    /// another replica is renewing it, or `None` if that is unknown.
    pub async fn acquire(&mut self, on_observed: impl Fn(Option<bool>)) {
        loop {
            let outcome = self.try_acquire_or_renew().await;
            on_observed(outcome.map(|is_held| !is_held && self.observed_at.elapsed() < 2 * PERIOD));
            if outcome == Some(true) {
                return;
            }
            sleep(if outcome.is_some() { STANDBY_PERIOD } else { PERIOD / 2 }).await;
        }
    }

    /// Keeps renewing the Lease. Returns true when another replica has taken it, and false when the
    /// deadline for renewal has passed.
    pub async fn renew_until_lost(&mut self) -> bool {
        loop {
            let deadline = self.renewed_at + RENEW_DEADLINE;
            let renewal = async {
                sleep(PERIOD).await;
                self.try_acquire_or_renew().await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Some(false)) => return true,
                Err(_) => return false,
                Ok(_) => {}
            }
        }
    }

    /// Waits until the API server says who holds the Lease. Returns whether this replica does.
    pub async fn reacquire(&mut self) -> bool {
        loop {
            if let Some(is_held) = self.try_acquire_or_renew().await {
                return is_held;
            }
            sleep(PERIOD / 2).await;
        }
    }

    /// Gives up the Lease, so that another replica need not wait for it to expire.
    pub async fn release(&self) {
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            let holder = &mut lease.spec.get_or_insert_default().holder_identity;
            if holder.take_if(|holder| *holder == self.identity).is_some() {
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            anyhow::Ok(())
        };
        let _ = timeout(2 * PERIOD, release).await;
    }

    /// Returns whether this replica holds the Lease, or `None` if the attempt failed.
    async fn try_acquire_or_renew(&mut self) -> Option<bool> {
        match self.write_lease().await {
            Err(error) if status_code(&error) == Some(409) => None,
            outcome => self.fault.check(outcome),
        }
    }

    async fn write_lease(&mut self) -> Result<bool> {
        let started = Instant::now();
        let mut lease = with_timeout(self.api.get_opt(&self.name)).await?.unwrap_or_default();
        if lease.metadata.resource_version != self.observed_version {
            self.observed_version.clone_from(&lease.metadata.resource_version);
            self.observed_at = Instant::now();
        }
        let (spec, now) = (lease.spec.get_or_insert_default(), MicroTime(Timestamp::now()));
        let holder = spec.holder_identity.replace(self.identity.clone()).unwrap_or_default();
        if holder != self.identity {
            if !holder.is_empty() && self.observed_at.elapsed() < LEASE_DURATION {
                return Ok(false);
            }
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        (spec.renew_time, spec.lease_duration_seconds) =
            (Some(now), Some(LEASE_DURATION.as_secs() as i32));
        let options = PostParams::default();
        match lease.metadata.name.replace(self.name.clone()) {
            Some(_) => with_timeout(self.api.replace(&self.name, &options, &lease)).await?,
            None => with_timeout(self.api.create(&options, &lease)).await?,
        };
        self.renewed_at = started;
        Ok(true)
    }
}
