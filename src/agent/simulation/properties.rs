//! Any hierarchy, any measurements. `workloads::index` shows that jobs and pools hold only batch.

use giveway_api::Class;
use proptest::prelude::*;

use super::*;
use crate::model::Tree;
use crate::model::snapshot::{BatchIo, Disk, DiskLoad, RunqDelay, ServiceIo};
use crate::workloads::{WorkloadIndex, classify};

/// Numbers of every size, drawn from a list that a failure can shrink.
struct Dice<'a>(std::iter::Cycle<std::slice::Iter<'a, u64>>);

impl Dice<'_> {
    fn below(&mut self, bound: u64) -> u64 {
        self.0.next().unwrap() % bound
    }

    fn amount(&mut self) -> u64 {
        let bits = self.below(46);
        self.below(2 << bits)
    }

    fn memory_usage(&mut self) -> Option<MemoryUsage> {
        (self.below(8) > 0).then(|| MemoryUsage {
            current: self.amount(),
            cache: self.amount(),
            active_cache: self.amount(),
            tmpfs: self.amount(),
        })
    }

    fn usage(&mut self) -> Usage {
        Usage {
            cpu_millis: Some(self.amount()),
            memory: self.memory_usage(),
            reclaim_stall_ns: Some(self.amount()),
            ..Usage::default()
        }
    }

    fn snapshot(&mut self, workloads: &WorkloadIndex) -> Snapshot {
        let mut host = Snapshot {
            at_unix_ms: self.amount() as i64,
            interval_ms: self.below(5000),
            cpu: (self.below(8) > 0)
                .then(|| Cpu { capacity: self.amount(), online: self.amount() }),
            memory: (self.below(8) > 0)
                .then(|| Memory { total: self.amount(), available: self.amount() }),
            ..Snapshot::default()
        };
        let load = Some(DiskLoad {
            requests: self.amount(),
            bytes: self.amount(),
            busy_ms: self.amount(),
        });
        let mut disk = Disk { load, online_busy_ns: self.amount(), ..Disk::default() };
        for id in workloads.services.iter().map(|node| node.id) {
            let waits = RunqDelay {
                count: 9,
                total_ns: self.amount(),
                behind_batch_ns: self.amount(),
                p99_ns: self.amount(),
            };
            host.services.push(Service {
                id,
                usage: self.usage(),
                runq: Some(waits),
                ..Service::default()
            });
            disk.services.push(ServiceIo {
                service: id,
                count: 9,
                p99_ns: self.amount(),
                tail_ns: self.amount(),
                busy_ns: self.amount(),
                device_ns: self.amount(),
            });
        }
        host.pools = workloads
            .pools
            .iter()
            .map(|node| Pool { id: node.id, memory: self.memory_usage(), ..Pool::default() })
            .collect();
        for (id, pool) in
            workloads.jobs.iter().map(|node| (node.id, workloads.owner(node.id).pool.unwrap()))
        {
            host.jobs.push(Job {
                id,
                pool,
                work_ms: self.amount(),
                usage: self.usage(),
                ..Job::default()
            });
            let [count, bytes, busy_ns] = [(); 3].map(|()| self.amount());
            disk.batch.push(BatchIo {
                pool,
                job: Some(id),
                is_write: count % 2 == 0,
                count,
                bytes,
                busy_ns,
                device_ns: self.amount(),
            });
        }
        Snapshot { disks: vec![disk], ..host }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_plan_restrains_what_is_not_batch_or_lends_more_than_is_spare(
        labellings in prop::collection::vec(prop::collection::vec("(batch|batch|latency|normal|)", 8), 1..4),
        numbers in prop::collection::vec(any::<u64>(), 50..400),
        config in prop::sample::select(vec!["", "[controller]\nstep = '0'\ncalm = '0'\ngrace = '0'", "[windows]\nopen = ['00:00-12:00']"]),
    ) {
        let paths = ["/a", "/a/a", "/a/a/a", "/a/b", "/b", "/b/a", "/c", "/d"];
        let (config, mut controller, mut dice) = (Config::of(config).settings(), crate::resources::controller(Default::default()), Dice(numbers.iter().cycle()));
        // Labels change on the way, while the controller has jobs on its books.
        for labels in labellings {
            let lines: Vec<_> = paths.iter().zip(labels).map(|(path, label)| format!("{path} {label}")).collect();
            let tree = Tree::of(&lines.iter().map(String::as_str).collect::<Vec<_>>());
            let classes = classify(&tree, &[]);
            let workloads = WorkloadIndex::of_leaves(&tree, &classes, None);
            let mut snapshot = Snapshot::default();
            for second in 0..60 {
                if second == 0 || dice.below(8) == 0 {
                    snapshot = dice.snapshot(&workloads);
                }
                let plan = controller.decide(&snapshot, &config);
                let limits = &plan.limits;
                let restrained = (plan.jobs.kill.iter().chain(plan.jobs.freeze.keys()).chain(plan.evictions.iter().map(|e| &e.id)))
                    .chain(plan.jobs.cpu_max.keys().chain(limits.memory_max.keys()).chain(plan.reclaim.keys()))
                    .chain(limits.io_weight.keys());
                for inside in restrained.flat_map(|&id| tree.subtree(id)) {
                    prop_assert_eq!(classes.of(inside.id).class, Class::Batch);
                }
                let lent = plan.reclaimable();
                prop_assert!(lent.cpu_millis <= snapshot.cpu.as_ref().map_or(0, |cpu| cpu.capacity.saturating_sub(cpu.online)));
                let spare = |memory: &Memory| memory.total.min(memory.available + snapshot.held_by_batch());
                prop_assert!(lent.memory_bytes <= snapshot.memory.as_ref().map_or(0, spare));
            }
        }
    }
}
