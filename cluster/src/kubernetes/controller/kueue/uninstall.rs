//! Leaves Kueue with no lent quota, and every gang back in its queue.

use std::time::Instant;

use anyhow::{Result, bail};
use kube::Client;
use kube::api::ListParams;

use super::gang::{self, Gang, Phase};
use super::tenant::{self, Tenant};
use super::{PERIOD, is_installed};
use crate::kubernetes::controller::eviction::ignore_if_outdated;
use crate::kubernetes::list;

pub async fn withdraw(client: &Client, deadline: Instant) -> Result<()> {
    if !is_installed(client).await? {
        return Ok(());
    }
    let all = ListParams::default();
    for tenant in list(&tenant::all(client), &all, Tenant::of).await? {
        tenant.set_quota(client, tenant.least_quota).await?;
    }
    let is_gang = |it: &Gang| it.phase == Phase::Stopped || !(it.is_remote || it.is_lone_pod);
    loop {
        tokio::time::sleep(PERIOD).await;
        let gangs = list(&gang::all(client), &all, |it| Gang::of(it).filter(is_gang)).await?;
        let Some(first) = gangs.first() else { return Ok(()) };
        if Instant::now() >= deadline {
            bail!("Kueue has not stopped {}/{}", first.object.namespace, first.object.name);
        }
        for gang in &gangs {
            let outcome = match gang.phase {
                Phase::Holding => gang.set_active(client, false).await,
                Phase::Stopping => Ok(()),
                Phase::Stopped => gang.set_active(client, true).await,
            };
            ignore_if_outdated(outcome)?;
        }
    }
}
