//! A feedback loop for each disk, from services' latency on it to batch's `io.max`.
//!
//! Batch is blamed only if it is a large part of what the disk has in flight. Where nobody knows
//! how fast the disk is without batch, batch is held off it for a moment: a sounding.

use std::collections::BTreeMap;

use giveway_api::{Action, Evidence, Vitals};

use super::limit::{Allowance, Rate, total};
use super::moment::{HARMLESS_SECONDS, IN_FLIGHT_MIN, Moment, User, is_over};
use crate::engine::baseline::Baseline;
use crate::engine::detect::BAD_SECONDS;
use crate::engine::{Context, Harm, Policy, Proposal, Reason};
use crate::model::IdMap;
use crate::model::snapshot::{BatchIo, Disk, ServiceIo};
use crate::text::bytes;

/// Fewer IOs in a second may all have been lucky.
const TELLING_COUNT: u64 = 20;
const FIRST_CUT: f64 = 0.75;
const FURTHER_CUT: f64 = 0.5;
/// After this many cuts in a row, the baseline is in doubt.
const CUTS_BEFORE_DOUBT: u32 = 3;
const SOUNDING_MS_MAX: u64 = 4_500;
const SOUNDING_SPACING_MS: u64 = 60_000;
const BASELINE_LIFETIME_MS: u64 = 600_000;
/// The limit goes when services have not used the disk, or batch its allowance, for this long.
const QUIET_MS: u64 = 5_000;
const UNUSED_MS: u64 = 30_000;
/// Harm that lasts this many seconds is beyond `io.max`, and goes to the ladder.
const HOPELESS_SECONDS: u32 = 15;

struct Sounding {
    until: u64,
    /// Batch's rate before it, and the latencies that went with that.
    rate: Rate,
    before: Disk,
}

#[derive(Default)]
struct Loop {
    users: IdMap<User>,
    allowance: Option<Allowance>,
    sounding: Option<Sounding>,
    may_sound_at: u64,
    /// IO that was queued before a cut is still draining.
    is_settling: bool,
    cuts_in_a_row: u32,
    last_rate: Rate,
    busy_seconds: u32,
    allowance_used_at: u64,
}

#[derive(Default)]
pub struct Disks {
    loops: BTreeMap<String, Loop>,
    /// The last harm, and when it was.
    trouble: Option<(u64, Evidence)>,
    proposal: Proposal,
}

impl Policy for Disks {
    fn plan(&mut self, _: &Context, _: &[Harm]) -> Proposal {
        let mut proposal = std::mem::take(&mut self.proposal);
        proposal.is_suffering = self.trouble.is_some();
        proposal.refuse.extend(self.trouble.clone().map(|(_, why)| (Reason::Harm, Some(why))));
        proposal
    }

    /// Returns the harm that limits have not ended.
    fn detect(&mut self, context: &Context, vitals: &mut [Vitals]) -> Vec<Harm> {
        let (Context { now, snapshot, config, .. }, proposal) = (*context, &mut self.proposal);
        for disk in snapshot.disks.iter().filter(|disk| !disk.services.is_empty()) {
            self.loops.entry(disk.name.clone()).or_default();
        }
        let services =
            &snapshot.services.iter().enumerate().map(|(index, s)| (s.id, index)).collect();
        let mut hopeless = Vec::new();
        self.trouble.take_if(|(at, _)| now >= *at + config.controller.calm.ms());
        self.loops.retain(|name, disk_loop| {
            let idle = Disk { name: name.clone(), ..Disk::default() };
            let disk = snapshot.disks.iter().find(|disk| &disk.name == name).unwrap_or(&idle);
            let moment = Moment { now, disk, snapshot, config, services };
            disk_loop.observe(&moment, vitals);
            if let Some(harm) = disk_loop.steer(&moment, proposal) {
                self.trouble = Some((now, harm.evidence.clone()));
                let lasted = disk_loop.users.get(&harm.service).map_or(0, |user| user.bad_seconds);
                hopeless.extend((lasted >= HOPELESS_SECONDS).then_some(harm));
            }
            disk_loop.impose(&moment, proposal);
            !disk_loop.users.is_empty() || disk_loop.allowance.is_some()
        });
        hopeless
    }

    /// The ladder has found that batch was not the cause, so the present latency is the usual one.
    fn excuse(&mut self, now: u64, harm: &Harm) {
        let disk_loop = harm.evidence.device.as_ref().and_then(|name| self.loops.get_mut(name));
        if let Some(user) = disk_loop.and_then(|disk_loop| disk_loop.users.get_mut(&harm.service)) {
            *user = User {
                baseline: Baseline::of(harm.evidence.measured),
                learned_at: now,
                used_at: now,
                ..User::default()
            };
        }
    }
}

impl Loop {
    fn steer(&mut self, moment: &Moment, proposal: &mut Proposal) -> Option<Harm> {
        let Moment { now, disk, .. } = *moment;
        let rate = total(&disk.batch, moment.snapshot.seconds());
        // The flood may have begun within the last second.
        let last_rate = std::mem::replace(&mut self.last_rate, rate);
        let rate = [0, 1].map(|unit| rate[unit].max(last_rate[unit]));
        if let Some(sounding) = self.sounding.take() {
            return self.listen(sounding, moment, proposal);
        }
        if std::mem::take(&mut self.is_settling) {
            return None;
        }
        let users =
            || disk.services.iter().filter_map(|io| Some((io, self.users.get(&io.service)?)));
        let hurt = users()
            .filter(|(_, user)| user.bad_seconds >= BAD_SECONDS)
            .max_by_key(|(_, user)| user.bad_seconds);
        let is_in_doubt = |(io, user): &(&ServiceIo, &User)| {
            let is_stale =
                user.baseline.samples() == 0 || now >= user.learned_at + BASELINE_LIFETIME_MS;
            let has_target = moment.target_of(io.service).is_some();
            let cuts_failed = self.cuts_in_a_row >= CUTS_BEFORE_DOUBT && user.bad_seconds > 0;
            cuts_failed || is_stale && !has_target && io.tail_ns as f64 / 1e9 > HARMLESS_SECONDS
        };
        let may_sound = self.busy_seconds >= BAD_SECONDS && now >= self.may_sound_at;
        if let Some((io, user)) = users().find(is_in_doubt).filter(|_| may_sound) {
            let detail = "batch is held off the disk for a moment, to learn its speed without";
            proposal.reasons.note(
                Action::SoundDisk,
                None,
                detail,
                Some(&moment.harm(disk, io, user).evidence),
            );
            self.is_settling = true;
            self.sounding =
                Some(Sounding { until: now + SOUNDING_MS_MAX, rate, before: disk.clone() });
            (self.allowance, self.may_sound_at) =
                (Some(Allowance::cut(now, rate, 0.0)), now + SOUNDING_SPACING_MS);
            return None;
        }
        let Some((io, user)) = hurt else {
            self.cuts_in_a_row = 0;
            self.consider_release(moment, proposal);
            return None;
        };
        let harm = moment.harm(disk, io, user);
        // A pool that has only now come to the disk has had no limit, so the allowance is untried.
        let is_unlimited = |io: &&BatchIo| {
            self.allowance.as_ref().is_some_and(|a| !a.limits.contains_key(&io.pool))
        };
        if total(disk.batch.iter().filter(is_unlimited), moment.snapshot.seconds())[0]
            <= rate[0] / 2.0
        {
            let allowed = self.allowance.as_ref().map_or(rate, |allowance| allowance.at(now));
            self.cut(now, [0, 1].map(|unit| rate[unit].min(allowed[unit])), &harm, proposal);
        }
        self.is_settling = true;
        Some(harm)
    }

    fn observe(&mut self, moment: &Moment, vitals: &mut [Vitals]) {
        let matters = moment.batch_matters(&self.users);
        let is_batch_busy = moment.batch_in_flight() >= IN_FLIGHT_MIN;
        self.busy_seconds = if matters { self.busy_seconds.saturating_add(1) } else { 0 };
        for io in &moment.disk.services {
            let Some(&index) = moment.services.get(&io.service) else { continue };
            let user = self.users.entry(io.service).or_default();
            let evidence = moment.evidence(io, user);
            if std::mem::replace(&mut user.used_at, moment.now) + QUIET_MS < moment.now {
                user.bad_seconds = 0;
            }
            user.bad_seconds =
                if matters && is_over(&evidence) { user.bad_seconds.saturating_add(1) } else { 0 };
            let may_be_batch = matters || is_over(&evidence) && is_batch_busy;
            // It was learned while the service overloaded itself.
            if io.count >= TELLING_COUNT
                && user.baseline.mean().is_some_and(|mean| evidence.measured < mean / 8.0)
            {
                user.baseline = Baseline::of(evidence.measured * 2.0);
            } else if !may_be_batch && self.sounding.is_none() && !self.is_settling {
                user.baseline.learn(evidence.measured);
                user.learned_at = moment.now;
            }
            if evidence.threshold.is_some() && !is_over(&evidence) {
                user.usual_count.learn(io.count as f64 / moment.snapshot.seconds());
            }
            vitals[index].signals.push(evidence);
        }
        self.users.retain(|id, _| moment.services.contains_key(id));
    }

    /// Ends a sounding, once services have used the disk while batch did not.
    fn listen(
        &mut self,
        sounding: Sounding,
        moment: &Moment,
        proposal: &mut Proposal,
    ) -> Option<Harm> {
        // Its first second still holds the end of the flood.
        let is_clear = !std::mem::take(&mut self.is_settling)
            && moment.batch_in_flight() < IN_FLIGHT_MIN
            && !moment.disk.services.is_empty();
        if !is_clear && moment.now < sounding.until {
            self.sounding = Some(sounding);
            return None;
        }
        for io in moment.disk.services.iter().filter(|_| is_clear) {
            if let Some(user) = self.users.get_mut(&io.service) {
                (user.baseline, user.learned_at) =
                    (Baseline::of(moment.evidence(io, user).measured), moment.now);
            }
        }
        let harm_of =
            |io: &ServiceIo| Some(moment.harm(&sounding.before, io, self.users.get(&io.service)?));
        let is_hurt = |io: &&ServiceIo| {
            self.users.get(&io.service).is_some_and(|user| is_over(&moment.evidence(io, user)))
        };
        let services = &sounding.before.services;
        let worst = services.iter().find(is_hurt).or(services.first()).and_then(harm_of);
        let Some(harm) = worst.as_ref().filter(|harm| is_over(&harm.evidence)) else {
            let why = if is_clear {
                "it is no faster without batch"
            } else {
                "its speed without batch could not be learned"
            };
            self.release(why, worst.as_ref().map(|harm| &harm.evidence), moment, proposal);
            return None;
        };
        self.cut(moment.now, sounding.rate, harm, proposal);
        // What batch did in the sounding says nothing of what it wants.
        self.allowance.as_mut()?.share_out(
            moment.now,
            &sounding.before,
            moment.snapshot.seconds(),
            |_| true,
        );
        self.is_settling = true;
        Some(harm.clone())
    }

    fn cut(&mut self, now: u64, harmful: Rate, harm: &Harm, proposal: &mut Proposal) {
        let allowance = Allowance::cut(
            now,
            harmful,
            if self.cuts_in_a_row == 0 { FIRST_CUT } else { FURTHER_CUT },
        );
        let [count, size] = allowance.at(now);
        if self.allowance.as_ref().is_none_or(|old| old.at(now)[0] as u64 != count as u64) {
            let detail =
                format!("batch is held to {count:.0} IOs and {} a second", bytes(size as u64));
            proposal.reasons.note(Action::LimitDisk, None, detail, Some(&harm.evidence));
        }
        (self.allowance, self.allowance_used_at) = (Some(allowance), now);
        self.cuts_in_a_row = self.cuts_in_a_row.saturating_add(1);
    }

    fn consider_release(&mut self, moment: &Moment, proposal: &mut Proposal) {
        let Some(allowed) = self.allowance.as_ref().map(|allowance| allowance.at(moment.now))
        else {
            return;
        };
        if (0..2).any(|unit| self.last_rate[unit] > allowed[unit] / 2.0) {
            self.allowance_used_at = moment.now;
        }
        if self.users.values().all(|user| moment.now >= user.used_at + QUIET_MS) {
            self.release("no service has used it for 5 s", None, moment, proposal);
        } else if moment.now >= self.allowance_used_at + UNUSED_MS {
            self.release(
                "batch has used under half of its allowance for 30 s",
                None,
                moment,
                proposal,
            );
        }
    }

    fn release(
        &mut self,
        why: &str,
        evidence: Option<&Evidence>,
        moment: &Moment,
        proposal: &mut Proposal,
    ) {
        (self.allowance, self.cuts_in_a_row) = (None, 0);
        proposal.reasons.note(
            Action::ReleaseDisk,
            None,
            format!("batch may have all of {}: {why}", moment.disk.name),
            evidence,
        );
    }

    fn impose(&mut self, moment: &Moment, proposal: &mut Proposal) {
        let Some(allowance) = &mut self.allowance else { return };
        let pools: IdMap<_> = moment.snapshot.pools.iter().map(|pool| (pool.id, pool)).collect();
        let (name, pool_of) = (&moment.disk.name, |id| pools.get(&id));
        if allowance.limits.is_empty() || allowance.cut_at() != moment.now {
            allowance.share_out(moment.now, moment.disk, moment.snapshot.seconds(), |id| {
                pool_of(id).is_some()
            });
        }
        for (pool, limit) in
            allowance.limits.iter().filter_map(|(&id, limit)| Some((pool_of(id)?, limit)))
        {
            let [reads, writes] = limit.count;
            proposal.reasons.show(
                Action::LimitDisk,
                &pool.path,
                format!("{reads} reads and {writes} writes a second on {name}"),
            );
            proposal.limits.io_max.insert((pool.id, name.clone()), *limit);
        }
    }
}
