//! Time windows: batch runs only while one is open.

use giveway_api::{Action, Evidence, Signal};
use serde::{Deserialize, Serialize};

use super::settings::{Opening, WhenClosed};
use super::{Cause, Context, Harm, Policy, Proposal, Reason, Request};
use crate::model::Freeze;
use crate::wire;

#[derive(Default, Serialize, Deserialize)]
pub struct WindowPolicy {
    was_closed: bool,
}

impl Policy for WindowPolicy {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let (windows, mut proposal) = (&context.config.windows, Proposal::default());
        let opening = windows.at(context.snapshot.at_unix_ms);
        let (is_closed, freezes) =
            (opening == Opening::Closed, windows.when_closed == WhenClosed::Freeze);
        let evidence = wire!(Evidence {
            signal: Signal::Window,
            measured: f64::from(!is_closed),
            threshold: Some(1.0)
        });
        if std::mem::replace(&mut self.was_closed, is_closed) != is_closed && freezes {
            let (action, detail) = match is_closed {
                true => (Action::Freeze, "all batch is frozen until a time window opens"),
                false => (Action::Release, "batch is thawed, as a time window has opened"),
            };
            proposal.reasons.add_decision(action, None, detail, Some(&evidence));
        }
        proposal.withdraw.extend((!is_closed || freezes).then_some((Cause::Window, None)));
        if !is_closed {
            proposal
                .refuse
                .extend((opening == Opening::Closing).then_some((Reason::WindowClosing, None)));
            return proposal;
        }
        proposal.refuse.push((Reason::WindowClosed, None));
        (proposal.cpu_millis_max, proposal.memory_bytes_max) = (Some(0), Some(0));
        for job in &context.snapshot.jobs {
            if !freezes {
                proposal.evict.push(Request::new(
                    job,
                    Cause::Window,
                    context.after_grace(),
                    &evidence,
                ));
            } else if !context.evictions.has(job.id) {
                proposal.freeze.push((job.id, Freeze::Suspend));
                proposal.reasons.add_restraint(
                    Action::Freeze,
                    &job.path,
                    "frozen until a time window opens",
                );
            }
        }
        proposal
    }
}
