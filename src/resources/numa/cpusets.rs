//! `cpuset.cpus` on pools. A pool whose file anyone else has set, such as a kubelet, is left to them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::kernel::controllers::{CgroupController, Controllers, every_cpu};
use crate::kernel::host_stats::parse_list;
use crate::kernel::{Dir, Journal, View, undo};
use crate::model::Id;
use crate::text::cpu_list;

const FILE: &str = "cpuset.cpus";

#[derive(Default, Serialize, Deserialize)]
struct UndoRecord {
    /// After a crash it may hold what giveway was about to write, or what it wrote before.
    written: [String; 2],
}

/// What each pool was last given, or is to be rid of.
#[derive(Default)]
pub struct Cpusets(BTreeMap<Id, Option<String>>);

impl Cpusets {
    pub fn recover(&mut self, journal: &mut Journal) {
        journal.recover_controller(CgroupController::CPUSET);
        self.0.extend(journal.take_leftovers(FILE).into_iter().map(|id| (id, None)));
    }

    pub fn cgroups(&self) -> impl Iterator<Item = Id> {
        self.0.keys().copied()
    }

    /// Puts these in force, and undoes all others.
    pub fn reconcile(
        &mut self,
        view: View,
        wanted: &BTreeMap<Id, String>,
        controllers: &mut Controllers,
    ) -> Result<()> {
        wanted.keys().for_each(|&id| _ = self.0.entry(id).or_default());
        let (mut outcome, mut partitions) = (Ok(()), Partitions::default());
        self.0.retain(|&id, given| {
            let (wanted, Some(dir)) = (wanted.get(&id), view.live_dir(id)) else { return false };
            if wanted.is_some() && given.as_ref() == wanted {
                return true;
            }
            let provided =
                wanted.map_or(Ok(()), |_| controllers.provide(view, id, CgroupController::CPUSET));
            let result = provided.and_then(|()| reconcile_one(&dir, wanted, &mut partitions));
            *given = wanted.filter(|_| result.is_ok()).cloned();
            let stays = wanted.is_some() || result.is_err();
            outcome = std::mem::replace(&mut outcome, Ok(())).and(result);
            stays
        });
        outcome
    }
}

/// The CPUs of the partitions in each parent. A sibling that claimed one would end its partition.
#[derive(Default)]
struct Partitions(BTreeMap<PathBuf, BTreeSet<usize>>);

impl Partitions {
    /// These CPUs, less those of the partitions beside a cgroup.
    fn spare(&mut self, dir: &Dir, cpus: &str) -> Result<String> {
        let parent = Dir::new(dir.path().parent().unwrap_or(dir.path()));
        if !self.0.contains_key(parent.path()) {
            let mut taken = BTreeSet::new();
            for sibling in parent.children()? {
                let own = parent.child(sibling).read("cpuset.cpus.exclusive.effective")?;
                taken.extend(own.iter().flat_map(|list| parse_list(list)));
            }
            self.0.insert(parent.path().to_owned(), taken);
        }
        let mut cpus = parse_list(cpus);
        cpus.retain(|cpu| !self.0[parent.path()].contains(cpu));
        Ok(cpu_list(&cpus))
    }
}

fn reconcile_one(dir: &Dir, wanted: Option<&String>, partitions: &mut Partitions) -> Result<()> {
    let (actual, every) = (dir.read(FILE)?.unwrap_or_default(), every_cpu());
    let is_ours =
        undo::load(dir, FILE)?.is_some_and(|UndoRecord { written }| written.contains(&actual));
    let widest = partitions.spare(dir, &every)?;
    let wanted = wanted.map(|cpus| partitions.spare(dir, cpus)).transpose()?;
    match wanted.filter(|cpus| !cpus.is_empty()) {
        Some(cpus) if is_ours || ["", &every, &widest].contains(&actual.as_str()) => {
            undo::save(dir, FILE, &UndoRecord { written: [cpus.clone(), actual] })?;
            return dir.write(FILE, &cpus);
        }
        // Most kernels refuse to empty it while the cgroup has tasks.
        None if is_ours && !actual.is_empty() => {
            dir.write(FILE, "\n").or_else(|_| dir.write(FILE, &widest))?
        }
        _ => {}
    }
    undo::forget(dir, FILE)
}
