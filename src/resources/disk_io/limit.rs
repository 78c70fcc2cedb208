//! Batch's allowance on one disk: how it grows back, and how it is shared out.

use std::collections::BTreeMap;

use crate::model::snapshot::{BatchIo, Disk};
use crate::model::{Id, IoLimit};

/// IOs and bytes, each second.
pub type Rate = [f64; 2];

/// Batch always gets this much, so that it cannot hold a file system's locks for long.
const FLOOR: Rate = [10.0, 1e6];
/// Of that, no pool gets less than this.
const POOL_FLOOR: Rate = [2.0, 65_536.0];
/// After a cut, the allowance rises to this part of the rate that did harm, and rests there.
const PLATEAU: f64 = 0.85;
const RISE_SECONDS: f64 = 10.0;
const REST_SECONDS: f64 = 30.0;
/// Then it grows with the cube of time, slowly near that rate, and by as much again in this long.
const PROBE_SECONDS: f64 = 120.0;
/// Writing io.max restarts the kernel's accounting, so smaller changes are not made.
const DEAD_BAND: f64 = 0.03;

fn rate_of(io: &BatchIo, seconds: f64) -> Rate {
    [io.count as f64 / seconds, io.bytes as f64 / seconds]
}

pub fn total<'a>(streams: impl IntoIterator<Item = &'a BatchIo>, seconds: f64) -> Rate {
    streams
        .into_iter()
        .map(|io| rate_of(io, seconds))
        .fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]])
}

pub struct Allowance {
    harmful: Rate,
    cut_to: f64,
    cut_at: u64,
    /// By pool.
    pub limits: BTreeMap<Id, IoLimit>,
}

impl Allowance {
    pub fn cut(now: u64, harmful: Rate, cut_to: f64) -> Allowance {
        let harmful = [0, 1].map(|unit| harmful[unit].max(FLOOR[unit]));
        Allowance { harmful, cut_to, cut_at: now, limits: BTreeMap::new() }
    }

    pub fn cut_at(&self) -> u64 {
        self.cut_at
    }

    pub fn at(&self, now: u64) -> Rate {
        let seconds = (now - self.cut_at) as f64 / 1e3;
        let risen = self.cut_to + (PLATEAU - self.cut_to) * (seconds / RISE_SECONDS).min(1.0);
        let probe = ((seconds - REST_SECONDS).max(0.0) / PROBE_SECONDS).powi(3);
        let part = if self.cut_to == 0.0 { 0.0 } else { risen + probe };
        [0, 1].map(|unit| (self.harmful[unit] * part).max(FLOOR[unit]))
    }

    /// By what each pool used in each direction, with more for one that used all it had.
    pub fn share_out(&mut self, now: u64, disk: &Disk, seconds: f64, exists: impl Fn(Id) -> bool) {
        let mut pools: Vec<Id> =
            disk.batch.iter().map(|io| io.pool).chain(self.limits.keys().copied()).collect();
        pools.sort_unstable();
        pools.dedup();
        pools.retain(|&pool| exists(pool));
        let (allowed, before) = (self.at(now), std::mem::take(&mut self.limits));
        let mut streams: BTreeMap<_, Vec<_>> = BTreeMap::new();
        disk.batch
            .iter()
            .for_each(|io| streams.entry((io.pool, io.is_write)).or_default().push(io));
        let floor = [0, 1].map(|unit| (FLOOR[unit] / pools.len() as f64).max(POOL_FLOOR[unit]));
        let old = |pool, is_write, unit: usize| {
            before.get(&pool).map(|limit: &IoLimit| {
                [limit.count, limit.bytes][unit][usize::from(is_write)] as f64
            })
        };
        let weights = |&pool: &Id| {
            [false, true].map(|is_write| {
                let used =
                    total(streams.get(&(pool, is_write)).into_iter().flatten().copied(), seconds);
                let wants_more = (0..2)
                    .any(|unit| old(pool, is_write, unit).is_none_or(|old| used[unit] > 0.8 * old));
                let spare = 0.01 / pools.len() as f64;
                [0, 1].map(|unit| {
                    used[unit] * if wants_more { 1.25 } else { 1.0 } + spare * allowed[unit]
                })
            })
        };
        let weights: Vec<[Rate; 2]> = pools.iter().map(weights).collect();
        let sums =
            [0, 1].map(|unit| weights.iter().flatten().map(|weight| weight[unit]).sum::<f64>());
        for (&pool, weights) in pools.iter().zip(&weights) {
            let [count, bytes] = [0, 1].map(|unit| {
                [false, true].map(|is_write| {
                    let share = (allowed[unit] * weights[usize::from(is_write)][unit] / sums[unit])
                        .max(floor[unit]);
                    old(pool, is_write, unit)
                        .filter(|old| (old / share - 1.0).abs() < DEAD_BAND)
                        .unwrap_or(share) as u64
                })
            });
            self.limits.insert(pool, IoLimit { count, bytes });
        }
    }
}
