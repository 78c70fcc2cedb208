//! The periods of `giveway trial` in which batch does not run.

use giveway_api::Action;
use serde::{Deserialize, Serialize};

use super::{Context, Harm, Policy, Proposal};
use crate::model::Freeze;

#[derive(Default, Serialize, Deserialize)]
pub struct PausePolicy {}

impl Policy for PausePolicy {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let mut proposal = Proposal::default();
        for job in context.snapshot.jobs.iter().filter(|_| context.snapshot.is_paused) {
            proposal.freeze.push((job.id, Freeze::Pause));
            proposal.reasons.add_restraint(Action::Freeze, &job.path, "paused by `giveway trial`");
        }
        proposal
    }
}
