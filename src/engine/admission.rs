//! Whether the node takes new batch work.

use giveway_api::{Action, Evidence};
use serde::{Deserialize, Serialize};

use crate::model::Plan;

/// Where several hold, the first is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    WindowClosed,
    WindowClosing,
    Memory,
    DiskSpace,
    Harm,
}

impl Reason {
    fn text(self) -> &'static str {
        match self {
            Reason::WindowClosed => "no time window is open",
            Reason::WindowClosing => "the time window is about to close",
            Reason::Memory => "memory is short",
            Reason::DiskSpace => "a file system is nearly full",
            Reason::Harm => "batch has harmed a service",
        }
    }

    /// A shortage counts for a while after it has ended, so that admission does not flap.
    pub fn is_shortage(self) -> bool {
        matches!(self, Reason::Memory | Reason::DiskSpace)
    }
}

pub type Refusal = (Reason, Option<Evidence>);

#[derive(Default, Serialize, Deserialize)]
pub struct Admission {
    /// Why it is stopped, and until when at least.
    stopped: Option<(Reason, u64)>,
}

impl Admission {
    pub fn decide(&mut self, now: u64, calm_ms: u64, refusals: Vec<Refusal>, plan: &mut Plan) {
        if let Some((reason, evidence)) = refusals.into_iter().min_by_key(|(reason, _)| *reason) {
            let until = now + if reason.is_shortage() { calm_ms } else { 0 };
            if self.stopped.replace((reason, until)).is_none_or(|(before, _)| before != reason) {
                let detail = format!("no new batch work: {}", reason.text());
                plan.reasons.add_decision(Action::StopAdmitting, None, detail, evidence.as_ref());
            }
        } else if self.stopped.take_if(|(_, until)| now >= *until).is_some() {
            plan.reasons.add_decision(Action::Admit, None, "batch work is admitted again", None);
        }
        let unmeasured =
            (plan.cpu.is_none() || plan.memory.is_none()).then_some("the host's use is not known");
        plan.not_admitting_because =
            self.stopped.map(|(reason, _)| reason.text()).or(unmeasured).map(str::to_owned);
    }
}
