//! What an operator looks at: `status`, `explain`, `top`, `trace` and `report`.

pub mod explain;
mod histogram;
pub mod jobs;
pub mod report;
pub mod status;
pub mod top;
pub mod trace;
