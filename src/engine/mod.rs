//! What resources share: the two traits, prediction, blame, escalation, eviction and admission.
//! Nothing here reads or writes the kernel, or asks for the time.

mod admission;
pub mod baseline;
mod blame;
pub mod detect;
mod escalation;
pub mod eviction;
mod experiment;
mod lend;
mod policy;
mod predict;
mod resource;
mod round;
mod suppression;
mod throttle;
mod window;

pub use admission::Reason;
pub use blame::{Harm, rank};
pub use eviction::{Cause, Request};
pub use lend::History;
pub use policy::{Context, Policy, Proposal};
pub use resource::{Change, Host, Resource};
pub use round::Controller;
