//! What recurring jobs have used, and so what the next of each will.

use std::collections::{BTreeMap, VecDeque};

use giveway_api::JobUsage;
use serde::{Deserialize, Serialize};

use crate::wire;

const RUNS_KEPT: usize = 8;
const NAMES_PER_USER: usize = 256;
const NAMES_MAX: usize = 4096;
/// A job that has been killed for memory is taken to need half as much again as it had.
const OUTGROWN_PARTS: u64 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Profile {
    runs: VecDeque<JobUsage>,
    learned_unix_ms: i64,
}

/// By user and name, so that nobody can spoil another's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profiles(BTreeMap<u32, BTreeMap<String, Profile>>);

/// The greater of each figure.
pub fn most(a: JobUsage, b: JobUsage) -> JobUsage {
    wire!(JobUsage {
        cpu_ms: a.cpu_ms.max(b.cpu_ms),
        run_ms: a.run_ms.max(b.run_ms),
        peak_memory_bytes: a.peak_memory_bytes.max(b.peak_memory_bytes),
    })
}

/// One stretch of work after another.
pub fn total(a: JobUsage, b: JobUsage) -> JobUsage {
    wire!(JobUsage {
        cpu_ms: a.cpu_ms + b.cpu_ms,
        run_ms: a.run_ms + b.run_ms,
        peak_memory_bytes: a.peak_memory_bytes.max(b.peak_memory_bytes),
    })
}

/// What to expect of a job whose own earlier attempts have held this much, which is 0 before its first.
pub fn with_attempts(
    profile: Option<JobUsage>,
    peak_bytes: u64,
    was_oom_killed: bool,
) -> Option<JobUsage> {
    let more = if was_oom_killed { peak_bytes / OUTGROWN_PARTS } else { 0 };
    let least = (peak_bytes > 0).then(|| wire!(JobUsage { peak_memory_bytes: peak_bytes + more }));
    profile.into_iter().chain(least).reduce(most)
}

impl Profiles {
    /// From a run that has completed. The name that has been unused for longest makes room.
    pub fn learn(&mut self, user: u32, name: &str, used: JobUsage, unix_ms: i64) {
        let profile = self.0.entry(user).or_default().entry(name.to_owned()).or_default();
        profile.runs.push_back(used);
        profile.runs.drain(..profile.runs.len().saturating_sub(RUNS_KEPT));
        profile.learned_unix_ms = unix_ms;
        let all: usize = self.0.values().map(BTreeMap::len).sum();
        let fullest = self.0.values_mut().max_by_key(|names| names.len());
        if let Some(names) = fullest.filter(|names| all > NAMES_MAX || names.len() > NAMES_PER_USER)
        {
            let oldest =
                names.iter().min_by_key(|(_, it)| it.learned_unix_ms).map(|(name, _)| name.clone());
            oldest.map(|name| names.remove(&name));
        }
        self.0.retain(|_, names| !names.is_empty());
    }

    /// The most of its last runs, since a guess that is too low costs a whole run.
    pub fn expect(&self, user: u32, name: &str) -> Option<JobUsage> {
        self.0.get(&user)?.get(name)?.runs.iter().copied().reduce(most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_run_counts_until_eight_more_have_ended() {
        let mut profiles = Profiles::default();
        let mut learn = |run_ms| {
            profiles.learn(1, "etl", wire!(JobUsage { run_ms: run_ms }), 0);
            profiles.expect(1, "etl").unwrap().run_ms
        };
        assert_eq!(
            [90, 5, 5, 5, 5, 5, 5, 5, 5].map(&mut learn),
            [90, 90, 90, 90, 90, 90, 90, 90, 5]
        );
        assert_eq!(profiles.expect(2, "etl"), None);
    }

    #[test]
    fn a_user_with_endless_names_pushes_out_only_their_own() {
        let mut profiles = Profiles::default();
        profiles.learn(1, "etl", JobUsage::default(), 0);
        (1..1000).for_each(|n| profiles.learn(2, &n.to_string(), JobUsage::default(), n));
        assert_eq!((profiles.0[&1].len(), profiles.0[&2].len()), (1, NAMES_PER_USER));
        assert!(profiles.expect(2, "999").is_some());
    }
}
