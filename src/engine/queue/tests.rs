use super::*;
use crate::wire;

const GIB: u64 = 1 << 30;
const HOUR_MS: u64 = 3_600_000;

/// 4 CPUs and 16 GiB are spare, all day.
fn room() -> Room {
    Room {
        total_memory_bytes: 64 * GIB,
        cpu_millis: vec![4000; 97],
        memory_bytes: vec![16 * GIB; 97],
        checkpoint_bytes: 6 * GIB,
        ..Room::default()
    }
}

/// It keeps one CPU busy.
fn job(id: u64, hours: u64, gib: u64) -> Entry {
    let time_ms = hours * HOUR_MS;
    let expected =
        wire!(JobUsage { cpu_ms: time_ms, run_ms: time_ms, peak_memory_bytes: gib * GIB });
    Entry { id, expected: Some(expected), ..Entry::default() }
}

fn started(room: &Room, waiting: &[Entry], running: &[Entry]) -> Vec<u64> {
    let verdicts = room.schedule(waiting, running).into_iter();
    verdicts.filter(|(_, reason)| reason.is_none()).map(|(id, _)| id).collect()
}

#[test]
fn users_take_turns_whatever_their_priorities_and_only_root_can_go_first() {
    let of = |user, priority, id| Entry { user, priority, ..job(id, 1, 1) };
    let mut waiting = Vec::from_iter((1..9).map(|id| of(1, 92 + id as i32, id)));
    waiting.extend([of(2, -5, 9), of(2, -5, 10)]);
    assert_eq!(started(&room(), &waiting, &[]), [8, 9, 7, 10]);
    waiting.extend([of(0, 101, 11), of(0, 101, 12)]);
    // Root's jobs go first, and each of the three users still gets a third of the CPUs.
    assert_eq!(started(&room(), &waiting, &[of(1, 0, 0)]), [11, 12, 9, 8, 10]);
}

#[test]
fn a_job_waits_if_the_tide_or_the_window_would_turn_first_unless_it_can_checkpoint() {
    let (mut tide, mut closing) = (room(), room());
    tide.memory_bytes[9..].fill(2 * GIB);
    closing.window =
        Some(OpenWindow { left_ms: 2 * HOUR_MS, longest_ms: 8 * HOUR_MS, evicts: true });
    let waiting = [job(1, 3, 4), job(2, 2, 4), Entry { wants_checkpoint: true, ..job(3, 3, 4) }];
    for (room, reason) in [(tide, "will want that back"), (closing, "window closes sooner")] {
        assert_eq!(started(&room, &waiting, &[]), [2, 3]);
        assert!(room.schedule(&waiting, &[])[0].1.as_ref().is_some_and(|it| it.contains(reason)));
        let running =
            waiting.clone().map(|job| room.cannot_finish(&Entry { held_bytes: 4 * GIB, ..job }));
        assert_eq!(running, [true, false, false]);
    }
}

#[test]
fn only_as_many_jobs_count_on_a_checkpoint_as_can_be_dumped_when_the_window_closes() {
    let mut room = room();
    room.window = Some(OpenWindow { left_ms: HOUR_MS, longest_ms: 8 * HOUR_MS, evicts: true });
    let waiting = [(1, 7), (2, 4), (3, 4), (4, 2)]
        .map(|(id, gib)| Entry { wants_checkpoint: true, ..job(id, 3, gib) });
    assert_eq!(started(&room, &waiting, &[]), [2, 4]);
}

#[test]
fn a_job_that_busy_hours_will_slow_is_given_that_time_too() {
    let mut room = room();
    room.window = Some(OpenWindow { left_ms: 3 * HOUR_MS, longest_ms: 8 * HOUR_MS, evicts: true });
    assert_eq!(started(&room, &[job(1, 2, 1)], &[]), [1]);
    room.cpu_millis[1..].fill(500);
    assert_eq!(started(&room, &[job(1, 2, 1)], &[]), [0; 0]);
}

#[test]
fn no_job_waits_for_ever_for_a_time_that_never_comes() {
    let mut room = room();
    room.window = Some(OpenWindow { left_ms: HOUR_MS, longest_ms: 4 * HOUR_MS, evicts: false });
    assert_eq!(started(&room, &[job(1, 5, 1)], &[]), [1]);
    room.memory_bytes[9..].fill(0);
    assert_eq!(
        started(&room, &[job(1, 5, 1), Entry { age_ms: PATIENCE_MS, ..job(2, 5, 1) }], &[]),
        [2]
    );
}

#[test]
fn small_jobs_overtake_a_large_one_for_an_hour_or_while_it_cannot_fit_at_all() {
    let verdict = |age_ms, gib| {
        started(&room(), &[Entry { age_ms, ..job(1, 1, gib) }, job(2, 2, 5)], &[job(0, 1, 8)])
    };
    assert_eq!(
        [verdict(0, 12), verdict(HOUR_MS, 12), verdict(HOUR_MS, 20)],
        [vec![2], vec![], vec![2]]
    );
}

#[test]
fn kept_room_is_backfilled_by_jobs_that_end_in_time_or_fit_beside() {
    let room = Room { cpu_millis: vec![16_000], ..room() };
    let large = Entry { age_ms: HOUR_MS, ..job(1, 4, 12) };
    let waiting = [large, job(2, 3, 3), job(3, 3, 2), job(4, 2, 2), job(5, 3, 1)];
    assert_eq!(started(&room, &waiting, &[job(0, 2, 8)]), [2, 4, 5]);
}

#[test]
fn no_job_and_no_profile_can_hold_up_the_queue_for_ever() {
    let endless =
        Entry { cpu_millis: 4000, held_bytes: 8 * GIB, age_ms: HOUR_MS, ..Entry::default() };
    let of_another = |id, gib| Entry { user: 1, age_ms: HOUR_MS, ..job(id, 1, gib) };
    let waiting = [of_another(1, 12), of_another(2, 1), of_another(3, 1), of_another(4, 1)];
    assert_eq!(started(&room(), &waiting, &[endless]), [2, 3]);

    let sleeper = |hours| Entry {
        done: wire!(JobUsage { run_ms: hours * HOUR_MS }),
        age_ms: hours * HOUR_MS,
        ..job(0, 1, 16)
    };
    assert_eq!(
        [1, 3].map(|hours| started(&room(), &[job(1, 1, 1)], &[sleeper(hours)]).len()),
        [0, 1]
    );
    assert_eq!(started(&room(), &[Entry { age_ms: PATIENCE_MS, ..job(1, 1, 99) }], &[]), [1]);
}

#[test]
fn unknown_jobs_start_one_for_each_cpu_and_those_that_sleep_make_room() {
    let unknown =
        |age_ms| Vec::from_iter((0..4).map(|id| Entry { id, age_ms, ..Entry::default() }));
    assert_eq!(started(&room(), &unknown(0), &unknown(0)[..1]).len(), 3);
    assert_eq!(started(&room(), &unknown(0), &unknown(SETTLING_MS)).len(), 4);
    let refusing = Room { refusal: Some("memory is short".into()), ..room() };
    assert_eq!(refusing.schedule(&unknown(0)[..1], &[]), [(0, refusing.refusal.clone())]);
}
