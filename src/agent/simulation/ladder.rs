use super::*;
use crate::model::snapshot::{Counters, Waits};

const WITH_SIGNAL: &str =
    "[[service]]\npath = '/web'\nsignal = { url = 'http://localhost/', series = 'x', target = 1 }";

fn millis_of(host: &Snapshot, job: Id) -> u64 {
    host.jobs.iter().find(|known| known.id == job).and_then(|job| job.usage.cpu_millis).unwrap_or(0)
}

fn long_waits(behind_batch_percent: u64) -> Option<Waits> {
    Some(Waits {
        count: 500,
        total_ns: 900_000_000,
        behind_batch_ns: behind_batch_percent * 9_000_000,
        p99_ns: 8_000_000,
    })
}

#[test]
fn a_job_that_harms_whenever_it_runs_goes_up_every_step_and_no_other_does() {
    let mut trial = Trial::new(WITH_SIGNAL);
    let plan = trial.run(90, |host, _| {
        host.services[0].app = Some(if millis_of(host, BIG) > 0 { 2.0 } else { 0.5 })
    });
    assert!(plan.jobs.freeze.is_empty() && plan.not_admitting_because.is_none());
    let expected = [
        "2 stop_admitting",
        "5 throttle /big",
        "8 throttle /big",
        "11 throttle /big",
        "14 freeze /big",
        "24 ease /big",
        "26 freeze /big",
        "36 ease /big",
        "38 request_eviction /big",
        "68 kill /big",
        "78 admit",
    ];
    assert_eq!(trial.story(), expected);
}

#[test]
fn throttling_that_is_enough_goes_no_further_and_is_eased_in_steps() {
    let mut trial = Trial::new("");
    trial.run(9, |host, _| {
        host.services[0].runq = long_waits(90).filter(|_| millis_of(host, BIG) > 1000)
    });
    trial.run(40, |_, _| ());
    assert_eq!(
        trial.story(),
        [
            "2 stop_admitting",
            "5 throttle /big",
            "8 throttle /big",
            "18 ease /big",
            "28 release /big",
            "28 admit"
        ]
    );
}

#[test]
fn harm_that_outlasts_every_step_acquits_batch() {
    let mut trial = Trial::new(WITH_SIGNAL);
    let plan = trial.run(500, |host, _| host.services[0].app = Some(2.0));
    assert!(plan.jobs.cpu_max.is_empty() && plan.jobs.freeze.is_empty());
    assert!(trial.took(Action::Acquit) && !trial.took(Action::RequestEviction));
    assert!(trial.steps.iter().all(|step| step.0 < 40), "{:?}", trial.story());
}

#[test]
fn a_service_that_is_slow_through_its_own_load_or_limits_triggers_nothing() {
    let faults: [fn(&mut Service); 4] = [
        |service| service.runq = long_waits(2),
        |service| (service.runq, service.hit_own_limit) = (long_waits(95), true),
        |service| service.usage.cpu_millis = Some(3000),
        |service| service.usage.pressure.get_or_insert_default().memory = 0.3,
    ];
    for fault in faults {
        let mut trial = Trial::new(WITH_SIGNAL);
        trial.run(10, |host, _| host.services[0].app = Some(0.5));
        trial.run(100, |host, _| {
            host.services[0].app = Some(9.0);
            fault(&mut host.services[0]);
        });
        assert_eq!(trial.story(), [""; 0]);
    }
}

#[test]
fn waits_count_against_a_target_or_else_the_baseline() {
    for (config, usual, is_harm) in [
        ("", None, true),
        ("", long_waits(0), false),
        ("[[service]]\npath = '/web'\nrunq_p99 = '10ms'", None, false),
        ("[[service]]\npath = '/web'\nrunq_p99 = '5ms'", long_waits(0), true),
    ] {
        let mut trial = Trial::new(config);
        trial.run(60, |host, _| host.services[0].runq = usual.clone());
        trial.run(10, |host, _| host.services[0].runq = long_waits(90));
        assert_eq!(trial.took(Action::Throttle), is_harm, "{config} {usual:?}");
    }
}

#[test]
fn cycles_an_instruction_throttle_the_job_that_misses_most_and_never_freeze() {
    for stand_ins in [false, true] {
        let counters = |cycles, cache_misses| {
            Some(Counters { cycles, instructions: 1 << 30, cache_misses, stand_ins })
        };
        let mut trial = Trial::new("");
        for cycles in [1 << 30, 2 << 30] {
            trial.run(60, |host, _| {
                host.services[0].usage.counters = counters(cycles, 0);
                (host.jobs[0].usage.counters, host.jobs[1].usage.counters) =
                    (counters(0, 1), counters(0, 9));
            });
        }
        assert_eq!(
            trial.story().get(1).map(String::as_str),
            (!stand_ins).then_some("65 throttle /small")
        );
        assert!(!trial.took(Action::Freeze));
    }
}

#[test]
fn a_job_is_not_killed_for_harm_that_passes_or_that_a_freeze_only_seemed_to_end() {
    let harm_while = |seconds: &'static [std::ops::Range<i64>], otherwise: Option<f64>| {
        let mut trial = Trial::new(WITH_SIGNAL);
        trial.run(200, |host, _| {
            let is_bad = seconds.iter().any(|range| range.contains(&(host.at_unix_ms / 1000)));
            host.services[0].app = if is_bad { Some(2.0) } else { otherwise };
        });
        assert_eq!(trial.killed, [0; 0], "{:?}", trial.story());
        trial
    };
    assert!(harm_while(&[0..15, 25..200], Some(0.5)).took(Action::Acquit));
    assert!(harm_while(&[0..15, 25..27, 37..45], Some(0.5)).took(Action::WithdrawEviction));
    assert!(!harm_while(&[0..15, 25..27, 37..200], None).took(Action::RequestEviction));
}

#[test]
fn a_throttle_that_is_just_enough_is_eased_ever_more_seldom() {
    let (mut trial, mut bad_seconds) = (Trial::new(""), 0);
    trial.run(3600, |host, _| {
        host.services[0].runq = long_waits(90).filter(|_| millis_of(host, BIG) > 1000);
        bad_seconds += u32::from(host.services[0].runq.is_some());
    });
    assert!(bad_seconds < 40 && !trial.took(Action::Freeze), "{bad_seconds}");
}

#[test]
fn a_spared_job_is_frozen_at_its_deadline_and_gets_its_grace_once_it_is_evicted() {
    let mut trial = Trial::new(WITH_SIGNAL);
    let mut run = |seconds, is_spared| {
        let plan = trial.run(seconds, |host, _| {
            host.services[0].app = Some(if millis_of(host, BIG) > 0 { 2.0 } else { 0.5 });
            host.jobs[0].is_spared = is_spared;
        });
        (plan.jobs.freeze.contains(&BIG), plan.evictions.len())
    };
    assert_eq!(
        [run(67, true), run(1, true), run(200, true), run(1, false)],
        [(false, 1), (true, 1), (true, 1), (false, 1)]
    );
    run(30, false);
    assert_eq!(
        trial.story()[9..],
        ["68 freeze /big", "269 request_eviction /big", "299 kill /big"]
    );
}

#[test]
fn a_shortage_of_memory_kills_a_job_that_is_spared_and_held() {
    let mut trial =
        Trial::new("[windows]\ntime_zone = 'UTC'\nopen = ['12:00-13:00']\nwhen_closed = 'evict'");
    let mut run = |available| {
        trial.run(40, |host, _| {
            host.jobs.iter_mut().for_each(|job| job.is_spared = true);
            host.memory.iter_mut().for_each(|memory| memory.available = available);
        });
        (trial.plan.jobs.freeze.len(), trial.killed.is_empty())
    };
    assert_eq!(run(48 * GIB), (2, true));
    assert!(!run(4 * GIB).1);
}

#[test]
fn a_shortage_of_memory_does_not_wait_for_a_job_that_would_only_be_frozen() {
    let mut trial =
        Trial::new("[windows]\ntime_zone = 'UTC'\nopen = ['12:00-13:00']\nwhen_closed = 'evict'");
    trial.run(34, |host, _| {
        host.jobs.iter_mut().for_each(|job| job.is_spared = true);
        host.memory.iter_mut().for_each(|memory| memory.available = 4 * GIB);
    });
    let kills = Vec::from_iter(trial.story().into_iter().filter(|step| step.contains("kill")));
    assert_eq!(kills, ["34 kill /big"]);
}

#[test]
fn a_held_job_shields_no_other_and_gets_another_chance() {
    let mut trial = Trial::new(WITH_SIGNAL);
    let mut run = |seconds, culprit| {
        let plan = trial.run(seconds, |host, _| {
            host.services[0].app = Some(if millis_of(host, culprit) > 0 { 2.0 } else { 0.5 });
            host.jobs[0].is_spared = true;
        });
        (Vec::from_iter(plan.jobs.freeze.iter().copied()), plan.is_suffering)
    };
    assert_eq!(run(100, BIG), (vec![BIG], false));
    assert_eq!(run(15, SMALL), (vec![BIG, SMALL], true));
    assert!(!run(260, SMALL).0.contains(&BIG));
}
