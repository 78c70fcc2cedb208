//! What an operator looks at: `status`, `explain`, `top`, `trace` and `report`.

pub mod explain;
mod histogram;
pub mod jobs;
pub mod past;
pub mod report;
pub mod status;
mod timestamp;
pub mod top;
pub mod trace;
