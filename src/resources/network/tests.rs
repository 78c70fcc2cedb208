//! The policy and its enforcement, on the fake kernel.
//! The shaper itself needs a real kernel, and tests/guest/network.rs has its tests.

use super::policy::NetworkPolicy;
use super::*;
use crate::engine::fixture::Fixture;
use crate::kernel::worker::DISK_TIMEOUT;
use crate::model::{LinkLimit, Step};

fn fixture(config: &str) -> Fixture {
    Fixture::new(NetworkPolicy::default()).with_section::<NetworkConfig>(config)
}

fn with_link(host: &mut Snapshot) {
    host.links = vec![Link { name: "eth0".into(), rate_bytes: 1000, ..Link::default() }];
}

#[test]
fn batch_gets_the_configured_bounds_and_a_quiet_limit_only_beside_a_service() {
    let mut host = fixture("ceiling = '80%'\nfloor = '10%'");
    let limit = LinkLimit { ceiling: 800, floor: 100, quiet: Some(950), is_paced: false };
    assert_eq!(host.plan(1, with_link).limits.network.unwrap().links["eth0"], limit);
    let plan = host.plan(1, |snapshot| {
        with_link(snapshot);
        snapshot.services.clear();
    });
    assert_eq!(plan.limits.network.unwrap().links["eth0"], LinkLimit { quiet: None, ..limit });
}

#[test]
fn no_shaper_is_wanted_without_batch_or_when_it_is_turned_off() {
    assert_eq!(fixture("enabled = false").plan(1, with_link).limits.network, None);
    let plan = fixture("").plan(1, |snapshot| {
        with_link(snapshot);
        snapshot.pools.clear();
    });
    assert_eq!(plan.limits.network, None);
}

#[test]
fn a_shaper_that_cannot_start_is_a_failure_for_as_long_as_it_is_wanted() {
    let (plan, mut shaper) =
        (fixture("").plan(1, with_link), enforce::ShaperManager::new().unwrap());
    for _ in 0..2 {
        shaper.reconcile(plan.limits.network.as_ref(), DISK_TIMEOUT);
        assert_eq!(shaper.failure.as_ref().map(|failure| failure.step), Some(Step::Shaping));
    }
    shaper.reconcile(None, DISK_TIMEOUT);
    assert_eq!(shaper.failure, None);
}
