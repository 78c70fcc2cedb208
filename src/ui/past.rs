//! The options that turn a view to the history.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use giveway_api::Decision;

use super::timestamp;
use crate::agent::store::history::{self, Frame, History};
use crate::config::Config;

/// A moment is shown with the decisions of so long before it.
const LEAD_MS: i64 = 15 * 60_000;

#[derive(Args)]
#[command(
    next_help_heading = "The past, at times such as 14:30, yesterday, -2h or '2026-05-04 14:30:10'"
)]
pub struct Past {
    /// Show this moment
    #[arg(long, value_name = "TIME", value_parser = timestamp::parse, allow_hyphen_values = true, conflicts_with_all = ["since", "until"])]
    pub at: Option<i64>,
    /// Start at this time
    #[arg(short = 'S', long, value_name = "TIME", value_parser = timestamp::parse, allow_hyphen_values = true)]
    pub since: Option<i64>,
    /// End at this time
    #[arg(short = 'U', long, value_name = "TIME", value_parser = timestamp::parse, allow_hyphen_values = true)]
    pub until: Option<i64>,
    /// Read the history in this folder [default: the one in the config's state_dir]
    #[arg(long, value_name = "DIR")]
    pub history: Option<PathBuf>,
}

impl Past {
    pub fn has_time(&self) -> bool {
        self.at.or(self.since).or(self.until).is_some()
    }

    pub fn is_asked(&self) -> bool {
        self.has_time() || self.history.is_some()
    }

    /// In milliseconds since 1970. A moment sets no bounds.
    pub fn range(&self) -> Result<RangeInclusive<i64>> {
        let range = self.since.unwrap_or(i64::MIN)..=self.until.unwrap_or(i64::MAX);
        ensure!(!range.is_empty(), "--since must be before --until");
        Ok(range)
    }

    pub fn open(&self) -> Result<History> {
        let usual = || {
            let config =
                Config::load(None).context("cannot tell where the history is; give --history")?;
            anyhow::Ok(history::dir_in(&config.controller.state_dir))
        };
        History::open(&self.history.clone().map_or_else(usual, Ok)?)
    }

    /// That of the moment, or else the last of the range.
    pub fn last_frame(&self, history: &History) -> Result<Frame> {
        let (since, until) = self.range()?.into_inner();
        let last = || history.before(until).filter(|it| it.host.at_unix_ms >= since);
        match self.at {
            Some(at) => history.at(at),
            None => {
                history.frames(until..=until).next().or_else(last).ok_or_else(|| history.gap(since))
            }
        }
    }
}

pub fn decisions_before(history: &History, frame: &Frame) -> Vec<Decision> {
    let end = frame.host.at_unix_ms;
    history.decisions(end.saturating_sub(LEAD_MS)..=end)
}
