//! Moves a container's CPU and memory to the batch resources.
//!
//! Neither a ResourceQuota nor a LimitRange looks at those. Where a namespace has one, the container
//! therefore keeps ordinary limits, which Kubernetes checks as ever. Its ordinary requests become the
//! least that the LimitRanges allow, and the reporter charges the rest to the quota.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::kubernetes::namespaces::Limits;
use crate::kubernetes::pod::ResourceRequirements;
use crate::kubernetes::quantity::{CPU, MEMORY};

/// Unless it `converts`, it touches only what the container already asks for as a batch resource.
pub fn rewrite(container: &mut Value, converts: bool, limits: &Limits) -> Result<()> {
    let found = Option::<ResourceRequirements>::deserialize(&container["resources"]);
    let found = found.context("a container's resources are malformed")?.unwrap_or_default();
    let lists = [&found.requests, &found.limits];
    // Without an ordinary limit, the downward API would give the size of the node.
    let reads_own_limits = container["env"]
        .as_array()
        .is_some_and(|all| all.iter().any(|it| it["valueFrom"]["resourceFieldRef"].is_object()));

    for resource in [CPU, MEMORY] {
        let ordinary = lists.map(|list| resource.ordinary(list));
        let batch = lists.map(|list| resource.batch(list));
        let is_batch_already = batch != [None; 2];
        if !(converts || is_batch_already) {
            continue;
        }
        let [request, limit] = [0, 1].map(|list| batch[list].or(ordinary[list]));
        // A LimitRange's defaults are filled in before the webhook is called, and are nobody's wish.
        let defaults = limits.defaults(&resource);
        let [own_request, own_limit] = [0, 1].map(|list| {
            ordinary[list].filter(|amount| is_batch_already && !defaults[list].contains(amount))
        });
        let keeps_ordinary = limits.is_any() || reads_own_limits && !is_batch_already;
        let kept_limit = own_limit.or(limit.filter(|_| keeps_ordinary));
        // A request that the LimitRange would have refused stays as it is, and is refused.
        let least = request.map(|request| request.min(limits.least_request(&resource, kept_limit)));
        let kept_request = own_request.or(least.filter(|_| keeps_ordinary));

        let changes = [("requests", request, kept_request), ("limits", limit, kept_limit)];
        for ((list, wanted, kept), before) in changes.into_iter().zip(ordinary) {
            // A request of 0 is written too, or the API server would make it as large as the limit.
            if let Some(amount) =
                wanted.filter(|_| !is_batch_already && request.max(limit) > Some(0))
            {
                container["resources"][list][resource.batch_name] =
                    resource.batch_text(amount).into();
            }
            match kept {
                _ if kept == before => {}
                Some(amount) => {
                    container["resources"][list][resource.name] = resource.text(amount).into()
                }
                None => {
                    _ = container["resources"][list]
                        .as_object_mut()
                        .map(|it| it.remove(resource.name))
                }
            }
        }
    }
    Ok(())
}
