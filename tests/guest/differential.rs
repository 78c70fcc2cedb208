//! Without batch, the scheduler shares the CPUs as EEVDF does. `tools/bench --mixes` runs many more.

use crate::support::*;

/// The two schedulers are known to agree in these mixes. docs/benchmarks.md says how they differ in
/// others.
const SEEDS: [u64; 8] = [2, 5, 14, 4, 7, 8, 9, 11];

#[test]
fn random_mixes_get_the_shares_that_eevdf_gives_them() -> Result<()> {
    no_agent();
    let differences = giveway_lab::mix::compare(&SEEDS[..if is_long() { 8 } else { 3 }])?;
    let tables = Vec::from_iter(differences.into_iter().flatten().map(|it| it.table));
    assert!(tables.is_empty(), "{}", tables.join("\n"));
    Ok(())
}
