//! A recording, through the controller.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use giveway_api::Decision;

use super::recording::{Entry, Extras, Reader};
use crate::config::Config;
use crate::engine::{Controller, Settings};
use crate::model::{Plan, Snapshot};
use crate::text::printable;

pub struct Replay<'a> {
    path: PathBuf,
    reader: Reader<BufReader<File>>,
    controller: Controller,
    /// What the user has named, to take the place of the file that was recorded.
    chosen: Option<&'a Config>,
    /// `None` until the run's first snapshot, which has none in format 1.
    config: Option<Settings>,
}

pub struct Round {
    pub snapshot: Box<Snapshot>,
    /// What this release decides from it.
    pub plan: Plan,
    /// What the agent decided then, if the recording has that.
    pub taken: Option<Vec<Decision>>,
}

impl<'a> Replay<'a> {
    pub fn open(path: &Path, chosen: Option<&'a Config>) -> Result<Replay<'a>> {
        let reader =
            Reader::new(BufReader::new(File::open(path).with_context(|| printable(path))?));
        Ok(Replay {
            path: path.to_owned(),
            reader,
            controller: crate::resources::controller(Default::default()),
            chosen,
            config: None,
        })
    }

    pub fn next(&mut self) -> Result<Option<Round>> {
        while let Some(entry) = self.reader.next().with_context(|| printable(&self.path))? {
            match entry {
                Entry::Start(history) => {
                    (self.controller, self.config) = (crate::resources::controller(*history), None);
                }
                Entry::Snapshot(snapshot, Extras { config: source, decisions: taken }) => {
                    let config = match (source, self.config.take()) {
                        (Some(source), _) => Config::recorded(&source, self.chosen)
                            .with_context(|| format!("the config in {}", printable(&self.path)))?
                            .settings(),
                        (None, Some(config)) => config,
                        (None, None) => {
                            self.chosen.cloned().map_or_else(|| Config::load(None), Ok)?.settings()
                        }
                    };
                    let plan = self.controller.decide(&snapshot, self.config.insert(config));
                    return Ok(Some(Round { snapshot, plan, taken }));
                }
            }
        }
        Ok(None)
    }

    /// What the reader should know of the file, once it has been read.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        self.reader.torn.iter().map(|line| format!("line {line} was cut short, and is left out"))
    }
}

#[cfg(test)]
mod tests {
    use giveway_api::Policy;

    use super::super::recording::Recorder;
    use super::*;
    use crate::config::Source;
    use crate::model::snapshot::Memory;
    use crate::wire;

    #[test]
    fn a_replay_follows_the_reloads_and_the_clusters_policies_that_were_recorded() -> Result<()> {
        const GIB: u64 = 1 << 30;
        let file = tempfile::NamedTempFile::new()?;
        let source = |reserve, memory_watermark| Source {
            file: format!("lending.memory_reserve = '{reserve}GiB'"),
            policy: wire!(Policy { memory_watermark: memory_watermark }),
            time_zone: None,
        };
        let sources = [source(1, None), source(1, None), source(2, None), source(2, Some(0.75))];
        let mut recorder = Recorder::open(file.path())?;
        for (at_unix_ms, source) in (1..).zip(sources) {
            let memory = Some(Memory { total: 16 * GIB, available: 8 * GIB });
            let snapshot = Snapshot { at_unix_ms, memory, ..Snapshot::default() };
            recorder.write(&snapshot, &Default::default(), source, &[])?;
        }
        let (mut replay, mut reserves) = (Replay::open(file.path(), None)?, Vec::new());
        while let Some(Round { plan, .. }) = replay.next()? {
            reserves.extend(plan.memory.map(|budget| budget.reserve / GIB));
        }
        assert_eq!(reserves, [1, 1, 2, 4]);
        Ok(())
    }
}
