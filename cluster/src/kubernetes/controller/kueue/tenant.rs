//! A tenant is a ClusterQueue that has giveway's flavor. This is the only code that writes a quota.

use anyhow::Result;
use kube::api::Patch;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{FLAVOR, kind};
use crate::kubernetes::controller::info::as_field_manager;
use crate::kubernetes::quantity::{self, CPU, MEMORY, Resource};
use crate::kubernetes::slim::Slim;
use crate::kubernetes::with_timeout;
use crate::scheduler::Amount;

pub type ClusterQueue = Slim<QueueSpec, QueueStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueStatus {
    pending_workloads: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueSpec {
    resource_groups: Vec<ResourceGroup>,
    fair_sharing: FairSharing,
    stop_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ResourceGroup {
    flavors: Vec<FlavorQuotas>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct FlavorQuotas {
    name: String,
    resources: Vec<ResourceQuota>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceQuota {
    name: String,
    nominal_quota: Value,
    lending_limit: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct FairSharing {
    weight: Option<Value>,
}

#[derive(Clone, Debug)]
pub struct Tenant {
    pub name: String,
    pub weight: f64,
    pub quota: Amount,
    /// Its `lendingLimit`, under which Kueue accepts no quota.
    pub least_quota: Amount,
    pub has_pending_work: bool,
    /// That of CPU, and that of memory.
    slots: [Option<Slot>; 2],
}

/// Where a quota stands in the ClusterQueue.
#[derive(Clone, Debug)]
struct Slot {
    flavor_path: String,
    index: usize,
    resource: String,
    quota: u64,
    lending_limit: u64,
}

pub fn all(client: &Client) -> Api<ClusterQueue> {
    Api::all_with(client.clone(), &kind("ClusterQueue"))
}

/// A custom resource keeps a quantity as it was written, which may be as a number of any size.
pub fn quantity_text(quantity: &Value) -> String {
    match quantity {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => "0".into(),
    }
}

impl Tenant {
    /// The flavor may cover the batch resources, or else the ordinary ones that the webhook converts.
    pub fn of(queue: ClusterQueue) -> Option<Tenant> {
        let (group, position, flavor) =
            queue.spec.resource_groups.iter().enumerate().find_map(|(group, it)| {
                let position = it.flavors.iter().position(|flavor| flavor.name == FLAVOR)?;
                Some((group, position, &it.flavors[position]))
            })?;
        let find = |resource: Resource| {
            let named = |name| flavor.resources.iter().position(|it| it.name == name);
            let index = named(resource.batch_name).or(named(resource.name))?;
            let ResourceQuota { name, nominal_quota, lending_limit } = &flavor.resources[index];
            let read = |amount| resource.either(&[(name.clone(), quantity_text(amount))].into());
            Some(Slot {
                flavor_path: format!("/spec/resourceGroups/{group}/flavors/{position}"),
                index,
                resource: name.clone(),
                quota: read(nominal_quota)?,
                lending_limit: read(lending_limit)?,
            })
        };
        let slots = [CPU, MEMORY].map(find);
        let amount = |of: fn(&Slot) -> u64| {
            let [cpu_millis, memory_bytes] = slots.each_ref().map(|it| it.as_ref().map_or(0, of));
            Amount { cpu_millis, memory_bytes }
        };
        let weight = queue.spec.fair_sharing.weight.as_ref();
        let weight = weight.map_or(1.0, |it| quantity::parse(&quantity_text(it), 1e3) as f64 / 1e3);
        Some(Tenant {
            name: queue.name_any(),
            weight: if queue.spec.stop_policy == "HoldAndDrain" { 0.0 } else { weight },
            quota: amount(|slot| slot.quota),
            least_quota: amount(|slot| slot.lending_limit),
            has_pending_work: queue.status.is_some_and(|status| status.pending_workloads > 0),
            slots,
        })
    }

    /// Whether its flavor covers both CPU and memory.
    pub fn is_complete(&self) -> bool {
        self.slots.iter().all(Option::is_some)
    }

    /// Fails if the lists have been edited since they were read. Kueue changes the status all the time,
    /// so the resource version cannot tell that.
    pub async fn set_quota(&self, client: &Client, quota: Amount) -> Result<()> {
        let mut steps = Vec::new();
        let amounts = [(CPU, quota.cpu_millis), (MEMORY, quota.memory_bytes)];
        for (slot, (of, amount)) in self.slots.iter().zip(amounts) {
            let Some(Slot { flavor_path, index, resource, .. }) = slot else { continue };
            let path = format!("{flavor_path}/resources/{index}");
            let text = if resource == of.name { of.text(amount) } else { of.batch_text(amount) };
            steps.extend([
                json!({ "op": "test", "path": format!("{flavor_path}/name"), "value": FLAVOR }),
                json!({ "op": "test", "path": format!("{path}/name"), "value": resource }),
                json!({ "op": "add", "path": format!("{path}/nominalQuota"), "value": text }),
            ]);
        }
        let patch = Patch::<()>::Json(serde_json::from_value(steps.into())?);
        let options = as_field_manager();
        with_timeout(all(client).patch(&self.name, &options, &patch)).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::BATCH_CPU;

    fn tenant(flavor: &str, resources: Value) -> Option<Tenant> {
        let groups = json!([{ "flavors": [{ "name": flavor, "resources": resources }] }]);
        let spec = json!({ "resourceGroups": groups, "fairSharing": { "weight": "500m" } });
        Tenant::of(serde_json::from_value(json!({ "metadata": {}, "spec": spec })).unwrap())
    }

    #[test]
    fn a_batch_resource_counts_before_an_ordinary_one_and_other_flavors_never() {
        let quota = |name: &str, quota: Value| json!({ "name": name, "nominalQuota": quota });
        let ordinary =
            tenant(FLAVOR, json!([quota("cpu", 2.into()), quota("memory", (1u64 << 36).into())]))
                .unwrap();
        assert_eq!(ordinary.quota, Amount { cpu_millis: 2000, memory_bytes: 1 << 36 });
        assert!(ordinary.is_complete() && ordinary.weight == 0.5);
        let both =
            tenant(FLAVOR, json!([quota("cpu", 2.into()), quota(BATCH_CPU, "7k".into())])).unwrap();
        assert_eq!((both.quota.cpu_millis, both.is_complete()), (7000, false));
        assert!(tenant("spot", json!([quota(BATCH_CPU, 1.into())])).is_none());
    }
}
