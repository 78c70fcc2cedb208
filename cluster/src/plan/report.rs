//! The figures of a plan. This is also what `plan --json` prints.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use giveway_common::text::{local_time, span};
use serde::Serialize;

use super::replay::{HOUR, MINUTE, Outcome, Sums};

const VERSION: u32 = 1;
const GAPS_MAX: usize = 1000;
const DAY: u32 = 24 * HOUR;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub from_unix_ms: i64,
    pub to_unix_ms: i64,
    pub hosts: usize,
    pub mean: Figures,
    /// In the worst hour after the first day. It is `None` for a shorter history.
    pub machines_at_least: Option<f64>,
    /// By local time, such as `14:00`.
    pub by_time_of_day: BTreeMap<String, Figures>,
    pub hours: Vec<Hour>,
    pub gap_count: usize,
    /// The worst of them, by their length times their hosts.
    pub gaps: Vec<Gap>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Hour {
    pub at_unix_ms: i64,
    #[serde(flatten)]
    pub figures: Figures,
}

/// The whole fleet's means over some time.
#[derive(Serialize)]
pub struct Figures {
    pub cpu_millis: Usage,
    pub memory_bytes: Option<Usage>,
    /// What is lent, in hosts of the fleet's mean size. Each host counts the resource of which it lends less.
    pub machines: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Usage {
    pub capacity: u64,
    pub online: u64,
    pub lent: u64,
    pub take_backs_per_host_day: f64,
    /// The part of the hosts' time in which something is taken back.
    pub taken_back_share: f64,
}

#[derive(Serialize)]
pub struct Gap {
    pub from_unix_ms: i64,
    pub to_unix_ms: i64,
    pub hosts: usize,
    pub first_host: String,
}

/// Some hours, added up.
#[derive(Clone, Copy, Default)]
struct Stretch {
    seconds: u32,
    sums: [Sums; 2],
}

impl Stretch {
    fn add(&mut self, other: &Stretch) {
        self.seconds += other.seconds;
        self.sums.iter_mut().zip(&other.sums).for_each(|(own, other)| own.add(other));
    }

    fn figures(&self) -> Figures {
        let mean = |sum: u128| (sum / u128::from(self.seconds)) as u64;
        let usage = |sums: &Sums| Usage {
            capacity: mean(sums.capacity),
            online: mean(sums.online),
            lent: mean(sums.lent),
            take_backs_per_host_day: sums.take_backs as f64 * f64::from(DAY) / sums.seconds as f64,
            taken_back_share: sums.taken_back_seconds as f64 / sums.seconds as f64,
        };
        let [cpu, memory] = &self.sums;
        let share = cpu.matched as f64 / cpu.capacity.max(1) as f64;
        Figures {
            cpu_millis: usage(cpu),
            memory_bytes: (memory.seconds > 0).then(|| usage(memory)),
            machines: share * cpu.seconds as f64 / f64::from(self.seconds),
        }
    }
}

fn unix_ms(seconds: u32) -> i64 {
    1000 * i64::from(seconds)
}

impl Report {
    /// A minute in which no host has a sample is left out of every mean.
    pub fn new(Outcome { period, hosts, hours, gaps }: Outcome, mut notes: Vec<String>) -> Report {
        let starts = (period.start / HOUR * HOUR..).step_by(HOUR as usize);
        let (mut whole, mut by_time) = (Stretch::default(), BTreeMap::<String, Stretch>::new());
        let sampled = starts.zip(hours).filter(|(_, [cpu, _])| cpu.seconds > 0);
        let mut learned = Vec::new();
        let hours = Vec::from_iter(sampled.map(|(start, sums)| {
            let in_period = (start + HOUR).min(period.end) - start.max(period.start);
            let seconds = in_period.min(sums[0].minutes.count_ones() * MINUTE);
            let stretch = Stretch { seconds, sums };
            whole.add(&stretch);
            by_time.entry(local_time(unix_ms(start), "%H:%M")).or_default().add(&stretch);
            let figures = stretch.figures();
            if start >= period.start + DAY && seconds >= HOUR / 2 {
                learned.push(figures.machines);
            }
            Hour { at_unix_ms: unix_ms(start), figures }
        }));
        let [cpu, memory] = whole.sums.map(|sums| sums.seconds);
        if memory < cpu - cpu / 100 {
            let missing = 100 - 100 * memory / cpu;
            notes.push(format!(
                "{missing}% of the samples have no figure for memory, which may allow less."
            ));
        }
        let empty_seconds = period.end - period.start - whole.seconds;
        if empty_seconds >= HOUR {
            let span = span(1000 * u64::from(empty_seconds));
            notes.push(format!(
                "No host has a sample for {span}, which is left out of every figure."
            ));
        }
        if period.end - period.start < 7 * DAY {
            notes.push(
                "A host lends less on its first day, which weighs on a history of under a week."
                    .into(),
            );
        }
        let gap = |((from, to), names): ((u32, u32), Vec<&str>)| Gap {
            from_unix_ms: unix_ms(from),
            to_unix_ms: unix_ms(to),
            hosts: names.len(),
            first_host: names[0].to_owned(),
        };
        let mut gaps = Vec::from_iter(gaps);
        gaps.sort_by_key(|((from, to), names)| Reverse(u64::from(to - from) * names.len() as u64));
        Report {
            version: VERSION,
            from_unix_ms: unix_ms(period.start),
            to_unix_ms: unix_ms(period.end),
            hosts,
            mean: whole.figures(),
            machines_at_least: learned.into_iter().reduce(f64::min),
            by_time_of_day: by_time.into_iter().map(|(time, it)| (time, it.figures())).collect(),
            hours,
            gap_count: gaps.len(),
            gaps: gaps.into_iter().take(GAPS_MAX).map(gap).collect(),
            notes,
        }
    }
}

#[cfg(test)]
mod tests {
    use giveway_common::lending::LendingConfig;

    use super::*;
    use crate::plan::history::{History, Sample};
    use crate::plan::{page, replay, text};
    use crate::scheduler::Amount;

    /// Ten days of hosts with 10 CPUs, which `cpu` gives a use or no sample at each time.
    fn report(names: &[&str], step: usize, cpu: impl Fn(&str, u32) -> Option<f64>) -> Report {
        let mut history = History::default();
        for (name, at) in
            names.iter().flat_map(|it| (0..10 * DAY).step_by(step).map(move |at| (it, at)))
        {
            if let Some(used) = cpu(name, at) {
                history.add(name.as_bytes(), Sample::new(at, used, Some(0.1))).unwrap();
            }
        }
        let notes = history.tidy().unwrap();
        history.assume_size(Amount { cpu_millis: 10_000, memory_bytes: 1 << 36 });
        Report::new(replay::replay(&history, &LendingConfig::default()), notes)
    }

    #[test]
    fn steady_hosts_lend_all_but_their_use_and_the_reserve_whatever_the_step() {
        for step in [15, 60, 300, 3600] {
            let report = report(&["a", "b"], step, |_, _| Some(0.25));
            let last = &report.hours[239].figures;
            assert!((13_800..=14_000).contains(&last.cpu_millis.lent), "{}", last.cpu_millis.lent);
            assert!((1.38..=1.40).contains(&report.machines_at_least.unwrap()));
            assert_eq!((report.mean.cpu_millis.online, report.gap_count), (5000, 0));
            assert_eq!(report.mean.cpu_millis.take_backs_per_host_day, 0.0);
        }
    }

    #[test]
    fn one_hosts_spare_memory_and_anothers_spare_cpu_make_no_machine() {
        let mut history = History::default();
        for at in (0..DAY).step_by(300) {
            history.add(b"a", Sample::new(at, 0.98, Some(0.1))).unwrap();
            history.add(b"b", Sample::new(at, 0.1, Some(0.98))).unwrap();
        }
        history.tidy().unwrap();
        history.assume_size(Amount { cpu_millis: 10_000, memory_bytes: 1 << 36 });
        let Figures { cpu_millis, machines, .. } =
            Report::new(replay::replay(&history, &LendingConfig::default()), Vec::new()).mean;
        assert!(cpu_millis.lent > 5000 && machines == 0.0, "{machines}");
    }

    #[test]
    fn a_spike_that_nothing_foretold_is_one_take_back() {
        let spike = 5 * DAY..5 * DAY + 600;
        let report = report(&["a"], 300, |_, at| Some(if spike.contains(&at) { 0.9 } else { 0.2 }));
        let Usage { take_backs_per_host_day, taken_back_share, .. } = report.mean.cpu_millis;
        assert_eq!((take_backs_per_host_day, taken_back_share), (0.1, 600.0 / 864_000.0));
    }

    #[test]
    fn an_outage_of_the_monitoring_is_not_the_worst_hour() {
        for start in [0, 300, 2400] {
            let outage = 5 * DAY + start..5 * DAY + 2 * HOUR;
            let report = report(&["a"], 300, |_, at| (!outage.contains(&at)).then_some(0.25));
            assert!(report.machines_at_least.unwrap() > 0.6, "{:?}", report.machines_at_least);
        }
    }

    #[test]
    fn gaps_are_named_once_for_all_hosts_and_names_stay_text() {
        let report = report(&["<b>\x1b[2J", "late"], 300, |name, at| {
            let is_missing = (DAY..DAY + 2 * HOUR).contains(&at) || name == "late" && at < HOUR;
            (!is_missing).then_some(0.2)
        });
        let gaps = report.gaps.iter().map(|it| (it.from_unix_ms, it.to_unix_ms, it.hosts));
        assert_eq!(Vec::from_iter(gaps), [(86_400_000, 93_600_000, 2), (0, 3_600_000, 1)]);
        assert_eq!(report.hours.len(), 238);
        let (text, page) = (text::render(&report), page::render(&report).into_string());
        assert!(text.contains(r"<b>\u{1b}[2J") && !text.contains('\x1b'), "{text}");
        assert!(page.contains("&lt;b&gt;") && !page.contains("<b>"));
    }
}
