//! The files that the agent keeps. Each format has a version.

pub mod decisions;
pub mod demand;
pub mod handover;
pub mod history;
pub mod recording;
pub mod replay;
