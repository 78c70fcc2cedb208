//! What resources share: the two traits, blame, escalation, eviction, admission and the queue.
//! Nothing here reads or writes the kernel, or asks for the time.

mod admission;
pub mod baseline;
mod blame;
mod escalation;
mod eviction;
mod experiment;
#[cfg(test)]
pub mod fixture;
mod grace;
pub mod metrics;
mod pause;
mod policy;
pub mod profile;
pub mod protection;
pub mod queue;
mod resource;
mod resume;
mod round;
pub mod settings;
mod suppression;
mod throttle;
pub mod victims;
mod window;

pub use admission::Reason;
pub use blame::{BAD_SECONDS, Harm, rank};
pub use eviction::{Cause, Request};
pub use giveway_common::lending::DemandHistory;
pub use policy::{Context, Policy, Proposal};
pub use resource::{Change, EnforcementLevel, Host, Resource, Sources};
pub use resume::ControllerState;
pub use round::Controller;
pub use settings::Settings;
pub use throttle::SUSPECT_MILLIS;
