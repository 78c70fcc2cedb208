//! The latest decisions, kept across restarts.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::Result;
use giveway_api::Decision;
use serde::{Deserialize, Serialize};

use crate::kernel::files;

const FORMAT_VERSION: u32 = 1;
const NAME: &str = "decisions.json";
const KEPT: usize = 256;

/// Oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Decisions(pub VecDeque<Decision>);

impl Decisions {
    pub fn load(dir: &Path) -> Decisions {
        files::load_or_default(&dir.join(NAME), FORMAT_VERSION)
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        files::store(&dir.join(NAME), FORMAT_VERSION, self)
    }

    pub fn add(&mut self, new: &[Decision]) {
        self.0.extend(new.iter().cloned());
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire;

    #[test]
    fn the_latest_come_back_and_a_later_format_is_set_aside() {
        let (dir, mut decisions) = (tempfile::tempdir().unwrap(), Decisions::default());
        decisions.add(&Vec::from_iter((0..300).map(|at| wire!(Decision { at_unix_ms: at }))));
        decisions.save(dir.path()).unwrap();
        let again = Decisions::load(dir.path()).0;
        assert_eq!((again.len(), again[0].at_unix_ms), (256, 44));

        std::fs::write(dir.path().join(NAME), r#"{"version":2,"content":{}}"#).unwrap();
        assert!(Decisions::load(dir.path()).0.is_empty());
        let left = std::fs::read_dir(&dir).unwrap().next().unwrap().unwrap().path();
        assert_eq!(left.extension().unwrap(), "bad");
    }
}
