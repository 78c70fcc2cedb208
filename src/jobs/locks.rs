//! The jobs that hold a file lock which something other than batch waits for.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use giveway_api::Class;
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, ProgramInput};

use crate::kernel::bpf::locks::{LocksSkel, LocksSkelBuilder};
use crate::kernel::bpf::{self, intf};
use crate::kernel::{FileSearch, View};
use crate::model::Id;

pub struct LockProbe {
    _links: [Link; 2],
    pub search: FileSearch,
    skel: LocksSkel<'static>,
}

impl LockProbe {
    pub fn attach() -> Result<LockProbe> {
        let mut open = LocksSkelBuilder::default().open(bpf::object_slot())?;
        open.progs.scx_lib_init_probe.set_autoload(false);
        let skel = open.load().context("the kernel refused the probe of file locks")?;
        let progs = &skel.progs;
        Ok(LockProbe {
            _links: [progs.lock_flock.attach()?, progs.lock_posix.attach()?],
            search: FileSearch::new(progs.lock_search.attach()?)?,
            skel,
        })
    }

    /// Each cgroup that waits, and one that it waits for. It also drops the waits that have ended.
    pub fn waits(&self) -> Result<Vec<(Id, Id)>> {
        if self.skel.maps.bss_data.as_ref().is_some_and(|globals| globals.has_waits == 0) {
            return Ok(Vec::new());
        }
        self.skel.progs.lock_match.test_run(ProgramInput::default())?;
        let edges = &self.skel.maps.lock_edges;
        let take = |edge: intf::lock_edge| {
            edges.delete(bytemuck::bytes_of(&edge))?;
            Ok((edge.waiter, edge.holder))
        };
        bpf::keys(edges).into_iter().map(take).collect()
    }
}

/// The cgroups that are waited for, with their ancestors. Batch's own waits count once it is waited
/// for itself.
pub fn awaited(view: View, waits: &[(Id, Id)], is_job: impl Fn(Id) -> bool) -> BTreeSet<Id> {
    let line = |id| view.tree.ancestry(id).map(|node| node.id);
    let mut awaited = BTreeSet::new();
    loop {
        let counts = |&&(waiter, _): &&(Id, Id)| {
            view.classes.of(waiter).class != Class::Batch
                || awaited.contains(&waiter)
                || line(waiter).any(|id| is_job(id) && awaited.contains(&id))
        };
        let more = BTreeSet::from_iter(waits.iter().filter(counts).flat_map(|&(_, id)| line(id)));
        if more == awaited {
            return awaited;
        }
        awaited = more;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::fake::FakeKernel;
    use crate::workloads::classify;

    #[test]
    fn a_chain_of_waits_counts_only_if_it_starts_outside_batch() {
        let mut kernel = FakeKernel::with(&["/web", "/a batch", "/a/x", "/a/y", "/b batch"]);
        kernel.classes = classify(&kernel.tree, &[]);
        let [web, a, x, y, b] = ["/web", "/a", "/a/x", "/a/y", "/b"].map(|path| kernel.id(path));
        let jobs = |waits: &[(Id, Id)]| {
            let all = awaited(kernel.view(), waits, |id| id == a || id == b);
            [a, b].map(|job| all.contains(&job))
        };
        assert_eq!(jobs(&[(y, b)]), [false, false]);
        assert_eq!(jobs(&[(web, x)]), [true, false]);
        assert_eq!(jobs(&[(y, b), (web, x), (b, x)]), [true, true]);
    }
}
