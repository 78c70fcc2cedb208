//! The policy and its enforcement, on the fake kernel.

use std::fs;

use giveway_api::{Evidence, Signal, Vitals};

use super::policy::CachePolicy;
use super::*;
use crate::engine::fixture::{Fixture, JOB};
use crate::engine::{Context, Harm, Policy, Proposal};
use crate::kernel::fake::tree_of;
use crate::model::snapshot::Cache;
use crate::wire;

/// Stands in for the CPU's policy, which finds this harm.
#[derive(serde::Serialize, serde::Deserialize)]
struct AlwaysHarmed(CachePolicy);

impl Policy for AlwaysHarmed {
    fn detect(&mut self, Context { snapshot, .. }: &Context, _: &mut [Vitals]) -> Vec<Harm> {
        let (service, culprits) = (snapshot.services[0].id, vec![(snapshot.jobs[0].id, 1.0)]);
        vec![Harm { service, culprits, evidence: wire!(Evidence { signal: Signal::Cpi }) }]
    }

    fn plan(&mut self, context: &Context, harms: &[Harm]) -> Proposal {
        self.0.plan(context, harms)
    }
}

#[test]
fn batchs_threads_get_a_narrower_group_which_the_guard_removes() -> Result<()> {
    let resctrl = tree_of(["schemata=L3:0=ff".to_owned()].into_iter());
    let config = format!("enabled = true\npath = {:?}", resctrl.path());
    let mut host =
        Fixture::new(AlwaysHarmed(CachePolicy::default())).with_section::<CacheConfig>(&config);
    host.kernel.dir(JOB).write("cgroup.threads", "41\n42")?;
    let plan = host.plan(1, |snapshot| snapshot.cache = Some(Cache::default()));
    assert_eq!(Llc::new(&CacheConfig::default())?.reconcile(&mut host.host(), &plan), []);
    let group = resctrl.path().join(resctrl::GROUP);
    assert_eq!(fs::read_to_string(group.join("schemata"))?, "L3:0=f\n");
    assert_eq!(fs::read_to_string(group.join("tasks"))?, "41\n42\n");

    Llc::free_jobs(host.kernel.view(), &mut host.journal)?;
    assert!(!group.exists());
    Ok(())
}

#[test]
fn a_resctrl_that_has_gone_is_a_failure() -> Result<()> {
    let config = "enabled = true\npath = '/nonexistent'";
    let mut host = Fixture::new(CachePolicy::default()).with_section::<CacheConfig>(config);
    let plan = host.plan(1, |snapshot| snapshot.cache = Some(Cache::default()));
    let failure = Llc::new(&CacheConfig::default())?.reconcile(&mut host.host(), &plan).remove(0);
    assert!(
        failure.step == Step::Cache && failure.cause.contains("has no schemata"),
        "{failure:?}"
    );
    Ok(())
}
