use super::*;
use crate::config::Config;
use crate::yarn::controller::simulated::SETTINGS;

const LENT: Amount = Amount { cpu_millis: 4000, memory_bytes: 4 << 30 };

struct Fixture {
    cache: NodeManagerCache,
    config: Config,
    now: Instant,
    is_lease_in_doubt: bool,
    has_applications: bool,
}

impl Fixture {
    /// The node `web` lends.
    fn new(config: &str) -> Fixture {
        let (config, now) = (Config::parse(config).unwrap(), Instant::now());
        let mut fixture = Fixture {
            cache: NodeManagerCache::new(now),
            config,
            now,
            is_lease_in_doubt: false,
            has_applications: false,
        };
        fixture.report("web", Ok(LENT));
        fixture
    }

    fn report(&mut self, node: &str, offer: Result<Amount, Blocker>) {
        self.cache.on_report(node, Some(&Confinement::default()), self.now);
        self.with(|cache, ctx| cache.set_desired(node, DesiredState::of(offer), ctx));
    }

    fn with<T>(&mut self, act: impl FnOnce(&mut NodeManagerCache, &Context) -> T) -> T {
        let ctx = Context {
            config: &self.config,
            now: self.now,
            may_evict: true,
            is_lease_in_doubt: self.is_lease_in_doubt,
        };
        act(&mut self.cache, &ctx)
    }

    /// Lists NodeManagers of so many GiB and vcores, the last to be healthy last. Returns the writes.
    fn list(&mut self, seconds: u64, managers: &[(&str, u64)]) -> Vec<String> {
        self.now += Duration::from_secs(seconds);
        let manager = |(checked_at, &(id, gib)): (i64, &(&str, u64))| NodeManager {
            id: id.into(),
            host: id.split(':').next().unwrap().into(),
            checked_at,
            total: Some(YarnAmount { mib: gib << 10, vcores: gib }),
            ..NodeManager::default()
        };
        let managers = (0..).zip(managers).map(manager).collect();
        let activity =
            Activity { has_pending_work: false, has_applications: self.has_applications };
        self.with(|cache, ctx| {
            cache.update(
                Listing {
                    asked_at: ctx.now,
                    settings: SETTINGS,
                    managers,
                    masters: None,
                    activity,
                },
                ctx,
            );
            let mut writes = Vec::new();
            while let Some((id, Step::Resize(resize))) = cache.next_work(ctx) {
                cache.finish(&id, ResizeOutcome::Resized(resize.overcommit), ctx);
                writes.push(format!("{id}={}", resize.size.vcores));
            }
            writes.sort();
            writes
        })
    }

    fn ceiling(&mut self) -> Option<u64> {
        self.with(|cache, ctx| Some(cache.view("web", ctx)?.ceiling?.cpu_millis))
    }
}

#[test]
fn only_a_links_nodemanager_is_sized_and_its_old_entry_goes_to_the_floor() {
    let writes = Fixture::new("")
        .list(60, &[("Web.example.org:9", 8), ("web.example.org:1", 8), ("own:1", 8)]);
    assert_eq!(writes, ["Web.example.org:9=1", "web.example.org:1=4"]);
}

#[test]
fn a_listed_node_that_never_reports_goes_to_the_floor() {
    let (mut fixture, managers) = (
        Fixture::new("yarn.nodes = ['db-*', 'log']"),
        [("db-1:1", 8), ("log.a:1", 8), ("own:1", 8)],
    );
    assert!(fixture.list(19, &managers).is_empty());
    assert_eq!(fixture.list(1, &managers), ["db-1:1=1", "log.a:1=1"]);
    fixture.list(1, &[("db-1:1", 1), ("log.a:1", 1)]);
    fixture.is_lease_in_doubt = true;
    assert!(fixture.list(1, &managers).is_empty());
}

#[test]
fn what_a_missing_nodemanager_had_is_not_lent_again_until_it_has_had_time_to_return() {
    let mut fixture = Fixture::new("");
    fixture.list(1, &[("web:1", 4)]);
    fixture.list(1, &[]);
    fixture
        .with(|cache, ctx| cache.set_desired("web", DesiredState::of(Ok(Amount::default())), ctx));
    assert_eq!(fixture.ceiling(), Some(4000));
    fixture.list(90, &[]);
    assert_eq!(fixture.ceiling(), Some(1000), "the floor is kept for it");
}

#[test]
fn a_link_that_gives_up_yarn_has_its_nodemanager_closed_and_then_left() {
    let mut fixture = Fixture::new("");
    // At first no list can be had, for longer than the minute.
    for (seconds, expected) in [(100, &["web:1=1"][..]), (1, &[])] {
        fixture.now += Duration::from_secs(seconds);
        fixture.with(|cache, ctx| {
            cache.on_report("web", None, ctx.now);
            cache.set_desired("web", DesiredState::of(Ok(LENT)), ctx);
        });
        assert_eq!(fixture.list(1, &[("web:1", 4)]), expected);
    }
}

#[test]
fn a_newcomer_with_the_same_short_name_changes_nothing() {
    let mut fixture = Fixture::new("");
    fixture.list(1, &[("web.a:1", 4)]);
    assert_eq!(fixture.list(1, &[("web.a:1", 8), ("web.b:1", 8)]), ["web.a:1=4"]);
}

#[test]
fn room_for_the_largest_container_is_reserved_unless_another_node_has_it() {
    let reserve = |managers: &[(&str, u64)]| {
        let mut fixture = Fixture::new("");
        fixture.list(1, managers);
        fixture.with(|cache, ctx| cache.view("web", ctx).unwrap().reserve.cpu_millis / 1000)
    };
    assert_eq!(
        [reserve(&[("web:1", 4), ("own:1", 1)]), reserve(&[("web:1", 4), ("own:1", 2)])],
        [2, 0]
    );
}

#[test]
fn while_jobs_run_one_node_stays_large_and_hands_that_on_before_it_shrinks() {
    let (mut fixture, none) = (Fixture::new(""), Ok(Amount::default()));
    let harmed = || Err(Blocker::new(Reason::NotAdmitting, ""));
    fixture.has_applications = true;
    fixture.report("web", Ok(Amount { cpu_millis: 0, ..LENT }));
    fixture.report("db", none);
    assert_eq!(fixture.list(1, &[("web:1", 4), ("db:1", 4)]), ["db:1=1", "web:1=2"]);
    fixture.report("web", harmed());
    assert_eq!(fixture.list(1, &[("web:1", 2), ("db:1", 1)]), ["db:1=2"]);
    assert_eq!(fixture.list(1, &[("web:1", 2), ("db:1", 2)]), ["web:1=1"]);
    fixture.report("db", harmed());
    assert_eq!(fixture.list(1, &[("web:1", 1), ("db:1", 2)]), ["db:1=1"], "services come first");
    fixture.report("web", Ok(Amount::default()));
    assert_eq!(fixture.list(1, &[("web:1", 1), ("db:1", 1)]), ["web:1=2"]);
}

#[test]
fn no_node_stays_large_without_jobs_or_beside_a_large_one_of_yarns_own() {
    for (has_applications, own, expected) in [(true, 1, 2), (false, 1, 1), (true, 2, 1)] {
        let mut fixture = Fixture { has_applications, ..Fixture::new("") };
        fixture.report("web", Ok(Amount::default()));
        assert_eq!(fixture.list(1, &[("web:1", 4), ("own:1", own)]), [format!("web:1={expected}")]);
    }
}
