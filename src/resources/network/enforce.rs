//! Starts the shaper when a plan needs it, keeps it up to date, and stops it. A worker does that,
//! because each change to a link waits for a lock of the whole network stack.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use giveway_common::backoff::Backoff;

use super::pacing;
use super::shaper::Shaper;
use crate::kernel::reconciler::Reconciler;
use crate::kernel::traffic::Flows;
use crate::model::snapshot::LinkTraffic;
use crate::model::{Duplex, Failure, Shaping, Step};

/// Loading the shaper is costly, and what stops it seldom passes.
const RETRY_MIN: Duration = Duration::from_secs(5);
const RETRY_MAX: Duration = Duration::from_secs(60);

pub struct ShaperManager {
    state: Reconciler<ShaperState>,
    /// The traffic probe's maps. With new ones, the shaper starts again.
    pub flows: Option<Arc<Flows>>,
    /// The pacing path outlasts an agent that crashes.
    pub may_be_any: bool,
    pub failure: Option<Failure>,
}

struct ShaperState {
    shaper: Option<Shaper>,
    flows: Option<Arc<Flows>>,
    backoff: Backoff,
    /// Why the shaper did not start, and when to try again.
    start_failure: Option<(String, Instant)>,
}

impl ShaperManager {
    pub fn new() -> Result<ShaperManager> {
        let backoff = Backoff::new(RETRY_MIN, RETRY_MAX);
        let state = ShaperState { shaper: None, flows: None, backoff, start_failure: None };
        let state = Reconciler::start("giveway-shaper", state)?;
        Ok(ShaperManager { state, flows: None, may_be_any: false, failure: None })
    }

    /// With no `timeout`, the failure is that of an earlier call.
    pub fn reconcile(&mut self, wanted: Option<&Shaping>, timeout: Duration) {
        self.may_be_any |= wanted.is_some();
        if self.may_be_any {
            let (flows, wanted) = (self.flows.clone(), wanted.cloned());
            let outcome = self.state.reconcile(timeout, |state| state.reconcile(flows, wanted));
            let outcome = outcome.context("cannot pace batch's traffic");
            self.failure = outcome.err().map(|error| Failure::new(Step::Shaping, &error));
        }
    }

    /// What has crossed each link since this was last answered.
    pub fn take_traffic(&mut self) -> BTreeMap<String, Duplex<LinkTraffic>> {
        let take = || Some(self.state.state()?.shaper.as_mut()?.take_traffic());
        take().unwrap_or_default()
    }
}

impl ShaperState {
    fn reconcile(&mut self, flows: Option<Arc<Flows>>, wanted: Option<Shaping>) -> Result<()> {
        if wanted.is_none()
            || self.flows.as_ref().map(Arc::as_ptr) != flows.as_ref().map(Arc::as_ptr)
        {
            (self.shaper, self.flows, self.start_failure) = (None, flows, None);
            self.backoff.reset();
        }
        let Some(wanted) = wanted else { return pacing::remove() };
        let shaper = match self.shaper.take().filter(|shaper| shaper.can_serve(&wanted)) {
            Some(shaper) => shaper,
            None => self.start(&wanted)?,
        };
        self.shaper.insert(shaper).reconcile(&wanted)
    }

    fn start(&mut self, wanted: &Shaping) -> Result<Shaper> {
        if let Some((why, _)) = self.start_failure.as_ref().filter(|(_, at)| Instant::now() < *at) {
            bail!("{why}");
        }
        let flows = self.flows.as_ref().context("traffic is not measured")?;
        Shaper::start(flows, wanted).inspect_err(|error| {
            self.start_failure =
                Some((format!("{error:#}"), Instant::now() + self.backoff.next_delay()));
        })
    }
}
