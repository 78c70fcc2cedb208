//! Which jobs to evict, to free an amount of something.

use crate::model::snapshot::Job;

/// From jobs and what each would free, those that free enough: of the lowest priority that will
/// do, and then wasting the least work. It is greedy, so with many jobs it may miss the very best.
pub fn choose<'a>(jobs: &[(&'a Job, u64)], needed: u64, has_grace: bool) -> Vec<&'a Job> {
    let loss = |job: &Job| job.loss_ms(has_grace);
    let mut order: Vec<_> = jobs.iter().copied().filter(|&(_, frees)| frees > 0).collect();
    let waste_per_byte = |&(job, frees): &(&Job, u64)| (loss(job) as f64 + 1.0) / frees as f64;
    order.sort_by(|a, b| {
        a.0.priority.cmp(&b.0.priority).then(waste_per_byte(a).total_cmp(&waste_per_byte(b)))
    });

    let mut left = needed;
    let is_needed = |&&(_, frees): &&(&Job, u64)| {
        let after = left.saturating_sub(frees);
        std::mem::replace(&mut left, after) > 0
    };
    let mut chosen: Vec<_> = order.iter().take_while(is_needed).copied().collect();
    let Some(highest) = chosen.last().map(|(job, _)| job.priority) else { return Vec::new() };
    // The last may free so much that some of those before it can stay.
    let mut excess = chosen
        .iter()
        .fold(0u64, |sum, (_, frees)| sum.saturating_add(*frees))
        .saturating_sub(needed);
    chosen.reverse();
    chosen.retain(|&(_, frees)| excess.checked_sub(frees).inspect(|&rest| excess = rest).is_none());

    let waste = chosen.iter().fold(0u64, |sum, (job, _)| sum.saturating_add(loss(job)));
    let alone = order.iter().filter(|&&(job, frees)| frees >= needed && job.priority <= highest);
    match alone
        .min_by_key(|&&(job, frees)| (loss(job), frees))
        .filter(|(job, _)| loss(job) <= waste)
    {
        Some(&(job, _)) => vec![job],
        None => chosen.into_iter().map(|(job, _)| job).collect(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// From the priority, work and size of each, the indexes of those chosen.
    fn chosen(jobs: &[(i32, u64, u64)], needed: u64) -> Vec<usize> {
        let job = |(id, &(priority, work_ms, _))| Job { id, priority, work_ms, ..Job::default() };
        let made: Vec<_> = (0..).zip(jobs).map(job).collect();
        let sized: Vec<_> = made.iter().zip(jobs.iter().map(|job| job.2)).collect();
        let mut ids: Vec<_> =
            choose(&sized, needed, true).iter().map(|job| job.id as usize).collect();
        ids.sort_unstable();
        ids
    }

    #[test]
    fn priority_comes_before_work_lost() {
        assert_eq!(chosen(&[(1, 1, 100), (0, 900, 60), (0, 900, 60)], 100), [1, 2]);
    }

    #[test]
    fn a_young_job_that_is_just_enough_goes_before_an_old_large_one() {
        assert_eq!(chosen(&[(0, 500, 10_000), (0, 50, 100), (0, 400, 100)], 100), [1]);
    }

    #[test]
    fn a_job_that_keeps_its_work_goes_first_unless_there_is_no_time_for_that() {
        let young = Job { id: 1, work_ms: 10, ..Job::default() };
        let restored = Job { id: 2, earlier_work_ms: 900, can_checkpoint: true, ..Job::default() };
        let doomed = Job { id: 3, work_ms: 900, cannot_finish: true, ..Job::default() };
        let first = |other, has_grace| choose(&[(&young, 100), (other, 100)], 100, has_grace)[0].id;
        assert_eq!(
            [first(&restored, true), first(&restored, false), first(&doomed, false)],
            [2, 1, 3]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn enough_is_freed_and_no_job_goes_that_could_stay(
            jobs in prop::collection::vec((0..3i32, 0..1000u64, 0..100u64), 0..10),
            needed in 0..400u64,
        ) {
            let ids = chosen(&jobs, needed);
            let (freed, all): (u64, u64) = (ids.iter().map(|&id| jobs[id].2).sum(), jobs.iter().map(|job| job.2).sum());
            prop_assert!(freed >= needed.min(all));
            prop_assert!(ids.iter().all(|&id| freed - jobs[id].2 < needed));
            if let Some(highest) = ids.iter().map(|&id| jobs[id].0).max() {
                prop_assert!(jobs.iter().filter(|job| job.0 < highest).map(|job| job.2).sum::<u64>() < needed);
            }
        }
    }
}
