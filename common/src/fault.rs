//! A latch for a recurring fault. It logs when the fault starts and ends, and not at each failure.

use std::sync::{Arc, Mutex, MutexGuard};

use tracing::{info, warn};

use crate::text::printable;

#[derive(Clone)]
pub struct FaultLatch {
    /// The task that can fail, worded to follow "cannot" in a message.
    task: &'static str,
    cause: Arc<Mutex<Option<String>>>,
}

impl FaultLatch {
    pub fn new(task: &'static str) -> FaultLatch {
        FaultLatch { task, cause: Arc::default() }
    }

    pub fn check<T, E: Into<anyhow::Error>>(&self, outcome: Result<T, E>) -> Option<T> {
        let mut cause = self.cause();
        match outcome {
            Ok(value) => {
                cause.take().inspect(|_| info!("can {} again", self.task));
                Some(value)
            }
            Err(error) => {
                let error = printable(format!("{:#}", error.into()));
                if cause.is_none() {
                    warn!("cannot {}: {error}", self.task);
                }
                *cause = Some(error);
                None
            }
        }
    }

    pub fn text(&self) -> Option<String> {
        self.cause().as_ref().map(|cause| format!("cannot {}: {cause}", self.task))
    }

    fn cause(&self) -> MutexGuard<'_, Option<String>> {
        crate::lock(&self.cause)
    }
}
