//! What resources share: prediction, blame, escalation, eviction and admission. Nothing here reads or
//! writes the kernel, or asks for the time.

pub mod baseline;
mod context;
pub mod detect;
mod escalation;
pub mod eviction;
mod lend;
mod predict;
mod round;

pub use context::{Harm, Scene, rank};
pub use lend::History;
pub use round::Controller;
