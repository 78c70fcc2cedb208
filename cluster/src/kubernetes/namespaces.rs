//! Each namespace's ResourceQuotas and LimitRanges, as far as they concern CPU and memory.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::FutureExt;
use giveway_common::fault::FaultLatch;
use k8s_openapi::api::core::v1;
use kube::core::{ApiResource, Object};
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::quantity::{self, CPU, MEMORY, Quantities, Resource};
use super::watch;
use crate::scheduler::Amount;

pub type Quota = Object<QuotaSpec, QuotaStatus>;
type LimitRange = Object<LimitRangeSpec, QuotaStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuotaSpec {
    hard: Quantities,
    scopes: Vec<String>,
    scope_selector: v1::ScopeSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct QuotaStatus {
    used: Quantities,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct LimitRangeSpec {
    /// The API server writes an empty list as `null`.
    limits: Option<Vec<Range>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Range {
    #[serde(rename = "type")]
    kind: String,
    min: Quantities,
    default: Quantities,
    default_request: Quantities,
    max_limit_request_ratio: Quantities,
}

/// A watch on all of them.
#[derive(Clone)]
pub struct NamespaceLimits {
    quotas: Store<Quota>,
    ranges: Store<LimitRange>,
}

/// Those of one namespace.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    quotas: Vec<QuotaSpec>,
    ranges: Vec<Range>,
}

fn reflect<S>(
    client: &Client,
    kind: ApiResource,
    task: &'static str,
) -> Store<Object<S, QuotaStatus>>
where
    S: Clone + std::fmt::Debug + DeserializeOwned + Send + Sync + 'static,
{
    let api = Api::all_with(client.clone(), &kind);
    let mut writer = Writer::new(kind);
    let store = writer.as_reader();
    tokio::spawn(async move {
        let fault = FaultLatch::new(task);
        watch(api, Config::default(), &fault, |event| writer.apply_watcher_event(&event)).await
    });
    store
}

impl NamespaceLimits {
    pub fn watch(client: &Client) -> NamespaceLimits {
        NamespaceLimits {
            quotas: reflect(
                client,
                ApiResource::erase::<v1::ResourceQuota>(&()),
                "watch the quotas",
            ),
            ranges: reflect(
                client,
                ApiResource::erase::<v1::LimitRange>(&()),
                "watch the LimitRanges",
            ),
        }
    }

    pub fn quotas(&self) -> Result<Vec<Arc<Quota>>> {
        let readiness = [
            self.quotas.wait_until_ready().now_or_never(),
            self.ranges.wait_until_ready().now_or_never(),
        ];
        ensure!(
            readiness.iter().all(|it| matches!(it, Some(Ok(())))),
            "giveway has yet to read the cluster's quotas; try again"
        );
        Ok(self.quotas.state())
    }

    pub fn of(&self, namespace: &str) -> Result<Limits> {
        let (quotas, ranges, name) = (self.quotas()?, self.ranges.state(), Some(namespace));
        let quotas = quotas.iter().filter(|it| it.metadata.namespace.as_deref() == name);
        let ranges = ranges.iter().filter(|it| it.metadata.namespace.as_deref() == name);
        let ranges = ranges.flat_map(|it| it.spec.limits.iter().flatten());
        Ok(Limits {
            quotas: quotas.map(|it| it.spec.clone()).collect(),
            ranges: ranges.filter(|it| matches!(&*it.kind, "Container" | "Pod")).cloned().collect(),
        })
    }
}

/// A quota's `cpu` and its `requests.cpu` are the same thing.
const REQUESTS: [&str; 2] = ["", "requests."];

impl QuotaSpec {
    fn has_any(&self, prefixes: &[&str]) -> bool {
        let has =
            |prefix| [CPU, MEMORY].iter().any(|it| it.ordinary_with(prefix, &self.hard).is_some());
        prefixes.iter().copied().any(has)
    }

    pub fn counts_requests(&self) -> bool {
        self.has_any(&REQUESTS)
    }

    /// A scope that says nothing of these two is taken to hold every pod, so that none escapes.
    pub fn covers(&self, priority_class: &str, has_deadline: bool) -> bool {
        let holds = |scope: &str, operator: &str, values: &[String]| match (scope, operator) {
            ("Terminating", _) => has_deadline,
            ("NotTerminating", _) => !has_deadline,
            ("PriorityClass", "Exists") => !priority_class.is_empty(),
            ("PriorityClass", "DoesNotExist") => priority_class.is_empty(),
            ("PriorityClass", _) => {
                values.iter().any(|it| it == priority_class) == (operator == "In")
            }
            _ => true,
        };
        let mut expressions = self.scope_selector.match_expressions.iter().flatten();
        self.scopes.iter().all(|scope| holds(scope, "Exists", &[]))
            && expressions.all(|it| {
                holds(&it.scope_name, &it.operator, it.values.as_deref().unwrap_or_default())
            })
    }
}

/// What a quota has for batch pods, given the ordinary requests that they themselves hold of it. It is
/// `None` until Kubernetes has counted.
pub fn room_in(quota: &Quota, held_by_batch: Amount) -> Option<Amount> {
    let used = quota.status.clone().unwrap_or_default().used;
    let left = |resource: Resource, held: u64| {
        REQUESTS.into_iter().try_fold(u64::MAX, |least, prefix| {
            let Some(hard) = resource.ordinary_with(prefix, &quota.spec.hard) else {
                return Some(least);
            };
            let by_others = resource.ordinary_with(prefix, &used)?.saturating_sub(held);
            Some(least.min(hard.saturating_sub(by_others)))
        })
    };
    Some(Amount {
        cpu_millis: left(CPU, held_by_batch.cpu_millis)?,
        memory_bytes: left(MEMORY, held_by_batch.memory_bytes)?,
    })
}

impl Limits {
    pub fn is_any(&self) -> bool {
        !self.ranges.is_empty()
            || self.counts_requests()
            || self.quotas.iter().any(|quota| quota.has_any(&["limits."]))
    }

    pub fn counts_requests(&self) -> bool {
        self.quotas.iter().any(QuotaSpec::counts_requests)
    }

    /// Whether a pod would leave any quota by a change of its priority class.
    pub fn is_escaped_by(&self, from: &str, to: &str, has_deadline: bool) -> bool {
        self.quotas.iter().any(|it| it.covers(from, has_deadline) && !it.covers(to, has_deadline))
    }

    /// The default requests, and the default limits.
    pub fn defaults(&self, resource: &Resource) -> [Vec<u64>; 2] {
        let all = |list: fn(&Range) -> &Quantities| {
            self.ranges.iter().filter_map(|range| resource.ordinary(list(range))).collect()
        };
        [all(|range| &range.default_request), all(|range| &range.default)]
    }

    /// The smallest request with which a container is sure to pass, if it has this limit.
    pub fn least_request(&self, resource: &Resource, limit: Option<u64>) -> u64 {
        let by_ratio = |range: &Range| {
            let thousandths =
                quantity::parse(range.max_limit_request_ratio.get(resource.name)?, 1e3);
            // A pod's ratio is of sums, so no container can be judged alone.
            let limit = limit.filter(|_| range.kind == "Container");
            Some(limit.map_or(u64::MAX, |it| it.saturating_mul(1000).div_ceil(thousandths.max(1))))
        };
        let bounds =
            self.ranges.iter().flat_map(|range| [resource.ordinary(&range.min), by_ratio(range)]);
        bounds.flatten().max().unwrap_or(0)
    }
}
