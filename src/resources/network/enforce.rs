//! Starts the shaper when a plan needs it, keeps it up to date, and stops it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::pacing;
use super::shaper::Shaper;
use crate::kernel::traffic::Flows;
use crate::model::snapshot::LinkTraffic;
use crate::model::{Duplex, Failure, Shaping, Step};

/// Loading the shaper is costly, and what stops it seldom passes.
const RETRY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct ShaperManager {
    flows: Option<Flows>,
    shaper: Option<Shaper>,
    /// When the shaper last failed to start.
    failed_at: Option<Instant>,
    /// The pacing path outlasts the shaper, and an agent that crashes.
    pub may_have_pacing: bool,
    pub failure: Option<Failure>,
}

impl ShaperManager {
    /// The shaper starts again with these maps, as the old ones are no longer kept up.
    pub fn use_flows(&mut self, flows: Option<Flows>) {
        (self.flows, self.shaper, self.failed_at) = (flows, None, None);
    }

    pub fn reconcile(&mut self, wanted: Option<&Shaping>) {
        self.shaper.take_if(|shaper| wanted.is_none_or(|wanted| !shaper.can_serve(wanted)));
        let outcome = match wanted {
            None => self.stop(),
            Some(_) if self.failed_at.is_some_and(|time| time.elapsed() < RETRY) => return,
            Some(wanted) => self.start_or_update(wanted),
        };
        let outcome = outcome.context("cannot pace batch's traffic");
        self.failure = outcome.err().map(|error| Failure::new(Step::Shaping, &error));
    }

    fn stop(&mut self) -> Result<()> {
        let outcome = if self.may_have_pacing { pacing::remove() } else { Ok(()) };
        (self.may_have_pacing, self.failed_at) = (outcome.is_err(), None);
        outcome
    }

    fn start_or_update(&mut self, wanted: &Shaping) -> Result<()> {
        let shaper = match &mut self.shaper {
            Some(shaper) => shaper,
            None => {
                let flows = self.flows.as_ref().context("traffic is not measured");
                self.may_have_pacing |= flows.is_ok();
                let started = flows.and_then(|flows| Shaper::start(flows, wanted));
                self.failed_at = started.is_err().then(Instant::now);
                self.shaper.insert(started?)
            }
        };
        shaper.reconcile(wanted)
    }

    /// What has crossed each link since this was last asked.
    pub fn take_traffic(&mut self) -> BTreeMap<String, Duplex<LinkTraffic>> {
        self.shaper.as_mut().map(Shaper::take_traffic).unwrap_or_default()
    }
}
