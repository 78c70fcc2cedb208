//! One wait, and whom it was behind. It is also the format of `--json`.

use std::collections::BTreeMap;

use giveway_api::{Class, Direction, VERSION};
use serde::Serialize;

use crate::kernel::bpf::direction_of;
use crate::kernel::bpf::intf;
use crate::model::Id;
use crate::text::{duration, from_c, local_time, percent, printable};

#[derive(Clone, Debug, Default, Serialize)]
pub struct CgroupInfo {
    pub cgroup: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub class: Option<Class>,
}

#[derive(Debug, Serialize)]
pub struct Task {
    pub command: String,
    pub pid: u32,
    pub tid: u32,
    #[serde(flatten)]
    pub home: CgroupInfo,
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Place {
    Cpu { cpu: u32 },
    Disk { device: String, direction: Direction, bytes: u32, queued_ns: u64 },
}

#[derive(Debug, Serialize)]
pub struct Competitor {
    #[serde(flatten)]
    pub task: Task,
    /// Its cgroup's part of the CPU's time, or of the disk's IOs, as far back as those are known.
    pub share: f64,
}

#[derive(Debug, Serialize)]
pub struct Wait {
    version: u32,
    #[serde(flatten)]
    pub place: Place,
    pub end_unix_us: u64,
    pub delay_ns: u64,
    #[serde(flatten)]
    pub waiter: Task,
    /// Absent if the CPU or the disk served nobody else meanwhile.
    pub behind: Option<Competitor>,
}

impl Wait {
    pub fn of(
        event: &intf::traced_wait,
        unix_ns_at_boot: u64,
        home: impl Fn(Id) -> CgroupInfo,
    ) -> Wait {
        let task = |turn: &intf::history_entry| Task {
            command: from_c(&turn.command),
            pid: turn.pid,
            tid: turn.tid,
            home: home(turn.cgroup_id),
        };
        let place = match from_c(&event.disk.device) {
            device if device.is_empty() => Place::Cpu { cpu: event.cpu },
            device => Place::Disk {
                device,
                direction: direction_of(&event.disk),
                bytes: event.bytes,
                queued_ns: event.queued_ns,
            },
        };
        Wait {
            version: VERSION,
            end_unix_us: (unix_ns_at_boot + event.waiter.end_ns) / 1000,
            delay_ns: event.delay_ns,
            waiter: task(&event.waiter),
            behind: competitor(event, matches!(place, Place::Cpu { .. }))
                .map(|(turn, share)| Competitor { task: task(&turn), share }),
            place,
        }
    }

    pub fn line(&self) -> String {
        let time = local_time((self.end_unix_us / 1000) as i64, "%T%.3f");
        let behind = match &self.behind {
            Some(Competitor { task, share }) => format!("{task} {}", percent(Some(*share))),
            None => "nobody".to_owned(),
        };
        printable(format!(
            "{time} {:>8}  {:<7}  {}  behind {behind}",
            duration(self.delay_ns),
            self.place.to_string(),
            self.waiter
        ))
    }
}

/// Of the cgroup that had the most during the wait: its longest or latest turn, and its share.
fn competitor(event: &intf::traced_wait, is_cpu: bool) -> Option<(intf::history_entry, f64)> {
    let (mut turns, mut from) = (event.before, event.waiter.end_ns.saturating_sub(event.delay_ns));
    turns.sort_by_key(|turn| turn.end_ns);
    // In a full history, nobody knows when the oldest began.
    if is_cpu {
        from = from.max(turns[0].end_ns);
    }
    let (mut cgroups, mut whole) = (BTreeMap::<Id, Vec<_>>::new(), 0);
    let start = from;
    for turn in turns.into_iter().filter(|turn| turn.end_ns > start) {
        let weight =
            if is_cpu { turn.end_ns - std::mem::replace(&mut from, turn.end_ns) } else { 1 };
        whole += weight;
        if !is_cpu || ![0, event.waiter.tid].contains(&turn.tid) {
            cgroups.entry(turn.cgroup_id).or_default().push((weight, turn));
        }
    }
    let total = |turns: &Vec<(u64, _)>| turns.iter().map(|(weight, _)| weight).sum::<u64>();
    let most = cgroups.values().max_by_key(|turns| total(turns))?;
    most.iter()
        .max_by_key(|(weight, _)| weight)
        .map(|(_, turn)| (*turn, total(most) as f64 / whole as f64))
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Place::Cpu { cpu } => write!(f, "cpu {cpu}"),
            Place::Disk { device, direction, .. } => write!(f, "{device} {}", direction.name()),
        }
    }
}

impl CgroupInfo {
    pub fn title(&self) -> &str {
        self.name.as_deref().or(self.cgroup.as_deref()).unwrap_or("a removed cgroup")
    }
}

impl std::fmt::Display for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}[{}] in {}", self.command, self.tid, self.home.title())?;
        self.home.class.map_or(Ok(()), |class| write!(f, " ({class})"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A wait from 100 to 200. Each turn has a task, a cgroup and its end.
    fn blamed(is_cpu: bool, turns: &[(u32, Id, u64)]) -> Option<(u32, f64)> {
        let mut event =
            bytemuck::pod_read_unaligned::<intf::traced_wait>(&[0; size_of::<intf::traced_wait>()]);
        (event.waiter.tid, event.waiter.end_ns, event.delay_ns) = (1, 200, 100);
        for (slot, turn) in event.before.iter_mut().zip(turns) {
            (slot.tid, slot.cgroup_id, slot.end_ns) = *turn;
        }
        competitor(&event, is_cpu).map(|(turn, share)| (turn.tid, share))
    }

    #[test]
    fn a_cpu_is_blamed_on_the_cgroup_that_had_it_longest_during_the_wait() {
        assert_eq!(
            blamed(true, &[(4, 8, 200), (2, 7, 140), (3, 8, 175), (9, 9, 90)]),
            Some((3, 0.6))
        );
        assert_eq!(blamed(true, &[(1, 7, 101), (0, 1, 200)]), None);
    }

    #[test]
    fn a_disk_is_blamed_on_the_cgroup_that_it_served_most() {
        let turns = [(2, 7, 50), (2, 7, 60), (2, 7, 199), (3, 8, 101), (3, 8, 102), (4, 8, 103)];
        assert_eq!(blamed(false, &turns), Some((4, 0.75)));
        assert_eq!(blamed(false, &turns[..2]), None);
    }
}
