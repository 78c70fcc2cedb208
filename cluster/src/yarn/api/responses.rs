//! The ResourceManager's JSON responses. An empty list may be `{}`, `null` or `[]`.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Masters;
use crate::yarn::YarnAmount;
use crate::yarn::container::ContainerId;

#[derive(Clone, Debug, Default)]
pub struct NodeManager {
    /// Its host and its RPC port, which may change each time that it starts.
    pub id: String,
    pub host: String,
    pub web_address: String,
    pub state: NodeManagerState,
    /// When it last checked its health, in milliseconds, on its own clock.
    pub checked_at: i64,
    /// Before Hadoop 3.3, the size of an unhealthy node is unknown.
    pub total: Option<YarnAmount>,
    pub used: YarnAmount,
    pub containers: usize,
    /// Resource types other than memory and vcores, such as GPUs.
    pub custom_resources: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum NodeManagerState {
    #[default]
    Running,
    Unhealthy,
    /// The ResourceManager sets its size itself.
    #[serde(other)]
    Decommissioning,
}

#[derive(Deserialize)]
struct List<T> {
    #[serde(default = "Option::default", alias = "node", alias = "app")]
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
pub struct Nodes {
    #[serde(deserialize_with = "Option::deserialize")]
    nodes: Option<List<RawNode>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawNode {
    id: String,
    node_host_name: String,
    #[serde(default, rename = "nodeHTTPAddress")]
    web_address: String,
    state: NodeManagerState,
    #[serde(default)]
    last_health_update: i64,
    num_containers: usize,
    #[serde(rename = "usedMemoryMB")]
    used_mib: i64,
    #[serde(rename = "availMemoryMB")]
    available_mib: i64,
    used_virtual_cores: i64,
    available_virtual_cores: i64,
    total_resource: Option<Resource>,
    available_resource: Option<Resource>,
    used_resource: Option<Resource>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Resource {
    memory: i64,
    v_cores: i64,
    #[serde(default)]
    resource_informations: ResourceTypes,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceTypes {
    resource_information: Vec<ResourceType>,
}

#[derive(Deserialize)]
struct ResourceType {
    name: String,
    value: i64,
}

fn size(mib: i64, vcores: i64) -> YarnAmount {
    let clamp = |number: i64| number.clamp(0, i32::MAX.into()) as u64;
    YarnAmount { mib: clamp(mib), vcores: clamp(vcores) }
}

impl From<RawNode> for NodeManager {
    fn from(node: RawNode) -> NodeManager {
        let sum = size(
            node.used_mib.saturating_add(node.available_mib),
            node.used_virtual_cores.saturating_add(node.available_virtual_cores),
        );
        let stated = node.total_resource.as_ref().map(|total| size(total.memory, total.v_cores));
        let resources = [node.total_resource, node.available_resource, node.used_resource];
        let kinds = resources
            .into_iter()
            .flatten()
            .flat_map(|resource| resource.resource_informations.resource_information);
        let custom = kinds.filter(|kind| {
            kind.value != 0 && !["memory-mb", "vcores"].contains(&kind.name.as_str())
        });
        NodeManager {
            id: node.id,
            host: node.node_host_name,
            web_address: node.web_address,
            state: node.state,
            checked_at: node.last_health_update,
            // The sum comes from YARN's scheduler, which sees a resize later.
            total: stated
                .map(|total| total.max(sum))
                .or((node.state != NodeManagerState::Unhealthy).then_some(sum)),
            used: size(node.used_mib, node.used_virtual_cores),
            containers: node.num_containers,
            custom_resources: Vec::from_iter(std::collections::BTreeSet::from_iter(
                custom.map(|kind| kind.name),
            )),
        }
    }
}

impl From<Nodes> for Vec<NodeManager> {
    fn from(Nodes { nodes }: Nodes) -> Vec<NodeManager> {
        nodes.and_then(|list| list.items).into_iter().flatten().map(Into::into).collect()
    }
}

#[derive(Deserialize)]
pub struct Apps {
    #[serde(deserialize_with = "Option::deserialize")]
    apps: Option<List<App>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct App {
    id: String,
    state: String,
    #[serde(default, rename = "unmanagedApplication")]
    is_unmanaged: bool,
    /// It is -1 once the master has gone.
    #[serde(default)]
    running_containers: i64,
    am_host_http_address: Option<String>,
    am_container_logs: Option<String>,
}

impl From<Apps> for Vec<App> {
    fn from(Apps { apps }: Apps) -> Vec<App> {
        apps.and_then(|list| list.items).unwrap_or_default()
    }
}

/// Fails if a running application hides its master, which could then be preempted. An application
/// may be listed twice.
pub fn masters(apps: Vec<App>) -> Result<Masters> {
    let mut masters = Masters::new();
    for app in apps.into_iter().filter(|app| app.state != "FINISHED" || app.running_containers > 0)
    {
        let container = app.am_container_logs.as_deref().and_then(ContainerId::in_path);
        let master = app.am_host_http_address.zip(container);
        if master.is_some() || app.state == "RUNNING" && !app.is_unmanaged {
            let (address, container) = master.with_context(|| {
                format!("the master of {} is hidden; add the reporter to yarn.admin.acl", app.id)
            })?;
            let known = masters.entry(address).or_default();
            known.extend(Some(container).filter(|container| !known.contains(container)));
        }
    }
    Ok(masters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_list_has_many_forms_and_a_missing_one_is_not_empty() {
        for list in ["{}", "null", "[]", r#"{"node":[]}"#, r#"{"node":null}"#] {
            let nodes: Nodes = serde_json::from_str(&format!(r#"{{"nodes":{list}}}"#)).unwrap();
            assert!(Vec::from(nodes).is_empty(), "{list}");
        }
        assert!(
            serde_json::from_str::<Nodes>("{}").is_err()
                && serde_json::from_str::<Apps>("{}").is_err()
        );
    }

    #[test]
    fn a_running_job_must_show_its_master() {
        let of = |state| {
            let text = format!(r#"{{"apps":{{"app":[{{"id":"a","state":"{state}"}}]}}}}"#);
            masters(serde_json::from_str::<Apps>(&text).unwrap().into())
        };
        assert!(of("ACCEPTED").unwrap().is_empty());
        assert!(of("RUNNING").unwrap_err().to_string().contains("yarn.admin.acl"));
    }

    #[test]
    fn a_finished_jobs_master_counts_once_and_until_it_has_gone() {
        let app = |(number, state, running): (u32, &str, i64)| {
            serde_json::from_value(serde_json::json!({
                "id": "a", "state": state, "runningContainers": running, "amHostHttpAddress": "web:1",
                "amContainerLogs": format!("http://web:1/logs/container_1_000{number}_01_000001/me"),
            }))
            .unwrap()
        };
        let apps = [(1, "RUNNING", 1), (1, "FINISHED", 1), (2, "FINISHED", 1), (3, "FINISHED", -1)];
        assert_eq!(masters(apps.map(app).into()).unwrap()["web:1"].len(), 2);
    }
}
