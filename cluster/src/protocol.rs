//! What a link posts to the reporter, and what it gets back.

use std::time::Duration;

use anyhow::{Result, ensure};
use giveway_api::{NodeReport, Policy};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
pub const REPORT_ROUTE: &str = "/v1/report";
pub const STATUS_ROUTE: &str = "/v1/status";
/// A link reports this often, and at once when something has changed for the worse.
pub const PERIOD: Duration = Duration::from_secs(5);
/// After a report has failed, the wait starts at this and grows to the period.
pub const RETRY_MIN: Duration = Duration::from_millis(250);
pub const BODY_BYTES_MAX: usize = 256 << 10;

const TEXT_BYTES_MAX: usize = 768;
const LIST_MAX: usize = 64;
/// 100,000 CPUs and a pebibyte.
const CPU_MILLIS_MAX: u64 = 100_000_000;
const MEMORY_BYTES_MAX: u64 = 1 << 50;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReportRequest {
    pub version: u32,
    pub node: String,
    /// The ticket from the last response. Each is valid for one request, which prevents replays
    /// without synchronised clocks.
    pub ticket: String,
    pub report: NodeReport,
    /// The id of the policy that the link keeps, for an agent that restarts.
    #[serde(default)]
    pub policy_id: String,
    /// Why the agent would not take the policy that it was last sent.
    #[serde(default)]
    pub policy_error: Option<String>,
    /// The link's current faults.
    #[serde(default)]
    pub problems: Vec<String>,
    /// The agent has never responded to the link, so it may be in a dry run.
    #[serde(default)]
    pub is_agent_unheard: bool,
    /// This is present if giveway manages the size of the node's NodeManager.
    #[serde(default)]
    pub yarn: Option<Confinement>,
}

/// What the link knows of YARN's containers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Confinement {
    /// Why it cannot make them batch.
    pub problem: Option<String>,
    /// Those that hand over their data when they are asked to leave, newest first.
    pub executors: Vec<String>,
    /// The first of them is the container that YARN would preempt.
    pub is_executor_newest: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportResponse {
    pub ticket: String,
    /// This is present unless both the link and the agent already have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    /// The executors that are to hand over their data and leave.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub leaving: Vec<String>,
}

/// The body of every error response.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ErrorResponse {
    pub error: String,
    /// With status 409, this is the ticket to retry with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ticket: Option<String>,
}

impl ReportRequest {
    /// Truncates lists and strings to the limits that the reporter accepts.
    pub fn truncate(&mut self) {
        self.report.removals.truncate(LIST_MAX);
        self.problems.truncate(LIST_MAX);
        self.yarn.iter_mut().for_each(|yarn| yarn.executors.truncate(LIST_MAX));
        self.texts().for_each(|text| text.truncate(text.floor_char_boundary(TEXT_BYTES_MAX)));
    }

    pub fn parse(body: &[u8]) -> Result<ReportRequest> {
        let mut request: ReportRequest = serde_json::from_slice(body)?;
        for version in [request.version, request.report.version] {
            ensure!(version == VERSION, "this reporter reads version {VERSION}, not {version}");
        }
        let lent = &request.report.reclaimable;
        ensure!(
            lent.cpu_millis <= CPU_MILLIS_MAX && lent.memory_bytes <= MEMORY_BYTES_MAX,
            "no node lends over 100,000 CPUs or 1 PiB"
        );
        let executors = request.yarn.as_ref().map_or(0, |yarn| yarn.executors.len());
        ensure!(
            request.report.removals.len().max(request.problems.len()).max(executors) <= LIST_MAX,
            "a list may have {LIST_MAX} entries"
        );
        ensure!(
            request.texts().all(|text| text.len() <= TEXT_BYTES_MAX),
            "a text may have {TEXT_BYTES_MAX} bytes"
        );
        Ok(request)
    }

    fn texts(&mut self) -> impl Iterator<Item = &mut String> {
        let NodeReport { removals, not_admitting_because, policy_id, .. } = &mut self.report;
        let removals = removals.iter_mut().flat_map(|job| [&mut job.cgroup, &mut job.why]);
        [&mut self.node, &mut self.ticket, &mut self.policy_id, policy_id]
            .into_iter()
            .chain(not_admitting_because)
            .chain(&mut self.policy_error)
            .chain(
                self.yarn
                    .iter_mut()
                    .flat_map(|yarn| yarn.problem.iter_mut().chain(&mut yarn.executors)),
            )
            .chain(&mut self.problems)
            .chain(removals)
    }
}

#[cfg(test)]
mod tests {
    use giveway_api::{Removal, wire};

    use super::*;

    #[test]
    fn whatever_a_link_has_to_say_is_taken_once_clipped() {
        let long = "\"é".repeat(5000);
        let removals = vec![wire!(Removal { cgroup: long.clone(), why: long.clone() }); 500];
        let report = wire!(NodeReport { version: 1, removals: removals });
        let mut request = ReportRequest {
            version: 1,
            report,
            problems: vec![long; 500],
            ..ReportRequest::default()
        };
        assert!(ReportRequest::parse(&serde_json::to_vec(&request).unwrap()).is_err());
        request.truncate();
        let body = serde_json::to_vec(&request).unwrap();
        assert!(body.len() <= BODY_BYTES_MAX && ReportRequest::parse(&body).is_ok());
    }
}
