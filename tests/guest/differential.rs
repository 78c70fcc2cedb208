//! Without batch, the scheduler shares the CPUs as EEVDF does. `tools/bench --mixes` runs many more.

use giveway_lab::mix;

use crate::support::*;

/// The two schedulers are known to agree in these mixes. docs/benchmarks.md says how they differ in
/// others.
const SEEDS: [u64; 8] = [2, 5, 14, 4, 7, 8, 9, 13];
/// In this mix a cgroup's heavy child is at its limit. EEVDF with one run queue passes part of the
/// child's unused share to other cgroups, so it cannot say what is due. weights.rs covers the case.
const SEED_WITH_LIMITED_CHILD: u64 = 2;

#[test]
fn random_mixes_get_the_shares_that_eevdf_gives_them() -> Result<()> {
    no_agent();
    let mut seeds = SEEDS[..if is_long() { 8 } else { 3 }].to_vec();
    if mix::has_one_run_queue()? {
        println!("Mix {SEED_WITH_LIMITED_CHILD} is skipped, as this kernel's EEVDF misjudges it");
        seeds.retain(|&seed| seed != SEED_WITH_LIMITED_CHILD);
    }
    let differences = mix::compare(&seeds)?;
    let tables = Vec::from_iter(differences.into_iter().flatten().map(|it| it.table));
    assert!(tables.is_empty(), "{}", tables.join("\n"));
    Ok(())
}
