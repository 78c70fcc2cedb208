//! The policy: which batch task runs next. This is the file to change to try another.
//!
//! A group is a batch cgroup. Groups whose deadline is still ahead run first, earliest deadline
//! first. The others divide the remaining time in proportion to their shares. Within a group, tasks
//! run round-robin.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// The kernel ejects the scheduler if a task waits for 5 s, so one that has waited this long goes
/// before all others.
const WAIT_MAX: Duration = Duration::from_secs(1);
/// The most credit that a group gains by not running, at 100 shares.
const CREDIT_MAX: Duration = Duration::from_millis(20);

pub type GroupId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupParams {
    pub shares: u32,
    /// Like every time in this file, this is measured from the scheduler's start.
    pub deadline: Option<Duration>,
}

impl Default for GroupParams {
    fn default() -> GroupParams {
        GroupParams { shares: 100, deadline: None }
    }
}

struct Group<T> {
    params: GroupParams,
    /// CPU time used, scaled to 100 shares.
    vruntime: Duration,
    waiting: VecDeque<Queued<T>>,
}

struct Queued<T> {
    task: T,
    since: Duration,
}

pub struct Policy<T> {
    groups: BTreeMap<GroupId, Group<T>>,
    /// The virtual runtime of the last group that was chosen by its shares.
    min_vruntime: Duration,
}

impl<T> Policy<T> {
    pub fn new() -> Self {
        Policy { groups: BTreeMap::new(), min_vruntime: Duration::ZERO }
    }

    /// Enqueues a runnable task, and charges its group for the task's last run.
    pub fn add(&mut self, id: GroupId, params: GroupParams, task: T, ran: Duration, now: Duration) {
        let new = || Group { params, vruntime: Duration::ZERO, waiting: VecDeque::new() };
        let group = self.groups.entry(id).or_insert_with(new);
        group.params = params;
        if group.waiting.is_empty() {
            group.vruntime = group.vruntime.max(self.min_vruntime.saturating_sub(CREDIT_MAX));
        }
        // Time used before a deadline is not charged, so the group is not penalised afterwards.
        if params.deadline.is_none_or(|deadline| deadline <= now) {
            group.vruntime += ran * 100 / params.shares.max(1);
        }
        group.waiting.push_back(Queued { task, since: now });
    }

    pub fn next(&mut self, now: Duration) -> Option<T> {
        #[derive(PartialEq, Eq, PartialOrd, Ord)]
        enum Rank {
            WaitingSince(Duration),
            Deadline(Duration),
            Vruntime(Duration),
        }
        let ranks = self.groups.values_mut().filter_map(|group| {
            let rank = match (group.waiting.front()?.since, group.params.deadline) {
                (since, _) if now >= since + WAIT_MAX => Rank::WaitingSince(since),
                (_, Some(deadline)) if deadline > now => Rank::Deadline(deadline),
                _ => Rank::Vruntime(group.vruntime),
            };
            Some((rank, group))
        });
        let (rank, group) = ranks.min_by(|a, b| a.0.cmp(&b.0))?;
        if let Rank::Vruntime(vruntime) = rank {
            self.min_vruntime = self.min_vruntime.max(vruntime);
        }
        group.waiting.pop_front().map(|queued| queued.task)
    }

    pub fn waiting(&self) -> usize {
        self.groups.values().map(|group| group.waiting.len()).sum()
    }

    /// Forgets the groups that no longer exist, once their tasks have run.
    pub fn retain(&mut self, exists: impl Fn(GroupId) -> bool) {
        self.groups.retain(|&id, group| exists(id) || !group.waiting.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(1);

    fn params(shares: u32, deadline_ms: Option<u64>) -> GroupParams {
        GroupParams { shares, deadline: deadline_ms.map(Duration::from_millis) }
    }

    /// Runs groups of (params, threads) on one CPU, and counts each one's slices from `from_ms` on.
    fn slices<const N: usize>(
        groups: [(GroupParams, usize); N],
        from_ms: u32,
        to_ms: u32,
    ) -> [u32; N] {
        let mut policy = Policy::new();
        for (id, &(params, threads)) in groups.iter().enumerate() {
            (0..threads)
                .for_each(|_| policy.add(id as u64, params, id, Duration::ZERO, Duration::ZERO));
        }
        let mut counts = [0; N];
        for tick in 0..to_ms {
            let id = policy.next(SLICE * tick).unwrap();
            counts[id] += u32::from(tick >= from_ms);
            policy.add(id as u64, groups[id].0, id, SLICE, SLICE * (tick + 1));
        }
        counts
    }

    #[test]
    fn shares_hold_whatever_the_number_of_threads() {
        assert_eq!(slices([(params(200, None), 1), (params(50, None), 20)], 0, 1000), [800, 200]);
    }

    #[test]
    fn the_earliest_deadline_goes_first() {
        let groups =
            [(params(10_000, None), 1), (params(1, Some(900)), 1), (params(1, Some(300)), 1)];
        assert_eq!(slices(groups, 0, 900), [0, 600, 300]);
    }

    #[test]
    fn after_its_deadline_a_group_has_its_shares() {
        assert_eq!(
            slices([(params(100, None), 1), (params(100, Some(500)), 1)], 600, 800),
            [100, 100]
        );
    }

    #[test]
    fn a_deadline_starves_nobody_into_the_watchdog() {
        assert_eq!(slices([(params(100, None), 1), (params(100, Some(60_000)), 1)], 0, 4500)[0], 4);
    }

    #[test]
    fn a_newcomer_gets_little_credit() {
        let (mut policy, now) = (Policy::new(), Duration::ZERO);
        policy.add(0, GroupParams::default(), 0, Duration::from_secs(100), now);
        policy.next(now);
        policy.add(0, GroupParams::default(), 0, Duration::ZERO, now);
        policy.add(1, GroupParams::default(), 1, 2 * CREDIT_MAX, now);
        assert_eq!(policy.next(now), Some(0));
    }
}
