//! Takes the steps that `quota` plans.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::KubernetesController;
use super::cache::PendingEvent;
use super::eviction::is_outdated;
use super::info::ObjectRef;
use super::quota::{Stage, Step};
use crate::kubernetes::namespaces::NamespaceLimits;
use crate::kubernetes::{QUOTA_GATE, with_timeout};
use crate::lock;

const PERIOD: Duration = Duration::from_millis(500);
/// For each namespace in a round, so that a plan is never old and no namespace holds up another.
const STEPS_MAX: usize = 50;

impl KubernetesController {
    pub(super) async fn enforce_quotas(&self, limits: &NamespaceLimits) {
        loop {
            let is_ready = lock(&self.cache).is_synced() && !self.env.is_lease_in_doubt();
            let quotas = limits.quotas().ok().filter(|_| is_ready);
            let plan = quotas.map(|quotas| lock(&self.claims).plan(&quotas, Instant::now()));
            let steps =
                plan.into_iter().flatten().flat_map(|steps| steps.into_iter().take(STEPS_MAX));
            let due = Instant::now() + PERIOD;
            for (pod, step) in steps.take_while(|_| !self.env.is_lease_in_doubt()) {
                let rate = self.env.config.get().kubernetes.writes_per_second.0;
                let next = Instant::now() + Duration::from_secs(1) / rate as u32;
                self.take_step(pod, step).await;
                tokio::time::sleep_until(next.into()).await;
            }
            tokio::time::sleep_until(due.into()).await;
        }
    }

    async fn take_step(&self, pod: ObjectRef, step: Step) {
        let uid = pod.uid.clone();
        let advance = |stage| lock(&self.claims).advance(&uid, stage);
        match step {
            Step::Release => {
                advance(Stage::Releasing);
                let gates = json!([{ "name": QUOTA_GATE, "$patch": "delete" }]);
                let patch =
                    json!({ "metadata": { "uid": pod.uid }, "spec": { "schedulingGates": gates } });
                let pods = Api::<v1::Pod>::namespaced(self.client.clone(), &pod.namespace);
                let (options, patch) = (PatchParams::default(), Patch::Strategic(patch));
                let outcome = with_timeout(pods.patch_metadata(&pod.name, &options, &patch)).await;
                self.quota_fault.check(outcome).inspect(|_| advance(Stage::Released));
            }
            Step::Wait(quota) => {
                advance(Stage::Waiting);
                let message = format!("Waiting for room in the ResourceQuota {quota}");
                let event = PendingEvent::about_pod(pod, "GivewayQuota", message);
                self.with_cache(|cache, _| cache.queue_event(event));
            }
            Step::Evict(_) if !self.env.context(&self.env.config.get()).may_evict => {}
            Step::Evict(quota) => {
                let (now, why) =
                    (Instant::now(), format!("its room in the ResourceQuota {quota} has gone"));
                self.env.budget.spend(now);
                let gang = lock(&self.claims).gang_of(&uid);
                if gang.is_some_and(|gang| self.ask_to_requeue(&gang, why.clone(), now)) {
                    return;
                }
                match self.try_to_evict(&pod, now).await {
                    Ok(()) => {
                        advance(Stage::Terminating);
                        self.record_eviction(PendingEvent::eviction(
                            pod,
                            format!("Evicted: {why}"),
                        ));
                    }
                    Err(error) => {
                        if lock(&self.claims).note_refusal(&uid, now) && !is_outdated(&error) {
                            let message = format!("Not evicted yet, although {why}. {error:#}");
                            self.record_eviction(PendingEvent::refusal(pod, message));
                        }
                    }
                }
            }
        }
    }
}
