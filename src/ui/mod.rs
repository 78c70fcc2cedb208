//! What an operator looks at: `status`, `explain`, `top`, `trace` and `report`.

pub mod explain;
mod histogram;
pub mod html;
pub mod jobs;
pub mod past;
pub mod plot;
pub mod progress;
pub mod report;
pub mod status;
mod timestamp;
pub mod top;
pub mod trace;
