//! Converts between the amounts that a node lends and YARN's MiB and vcores.

use crate::config;
use crate::scheduler::{Amount, with_hysteresis};
use crate::yarn::YarnAmount;
use crate::yarn::api::SchedulerSettings;

#[derive(Clone, Copy)]
pub struct Units {
    pub floor: YarnAmount,
    /// This is set if YARN ignores vcores, so that memory must limit CPU use too.
    mib_per_vcore: Option<u64>,
}

impl Units {
    pub fn of(settings: &SchedulerSettings, config: &config::YarnConfig) -> Units {
        let counts_vcores = config.counts_vcores.unwrap_or(settings.counts_vcores);
        Units {
            floor: settings.minimum,
            mib_per_vcore: (!counts_vcores).then_some(config.memory_per_vcore.0),
        }
    }

    pub fn amount(&self, size: YarnAmount) -> Amount {
        let cpu_millis = self
            .mib_per_vcore
            .map_or(size.vcores * 1000, |ratio| (size.mib * 1000).div_ceil(ratio));
        Amount { cpu_millis, memory_bytes: size.mib << 20 }
    }

    /// An offer that `fit` turns into at least this size.
    pub fn offer_for(&self, size: YarnAmount) -> Amount {
        let mib = size
            .mib
            .max(size.vcores * self.mib_per_vcore.unwrap_or(0))
            .next_multiple_of(self.floor.mib);
        let exact = self.amount(YarnAmount { mib, ..size });
        exact.zip(exact, |amount, _| amount + amount / 16)
    }

    /// The size that a node of size `present` should have. Memory goes in whole minimum allocations,
    /// as the rest could not be used.
    pub fn fit(&self, offer: Amount, present: YarnAmount, may_grow: bool) -> YarnAmount {
        let (unit, step) = (self.floor.mib, may_grow.then_some(1));
        let for_cpu = self.mib_per_vcore.map_or(u64::MAX, |ratio| offer.cpu_millis * ratio / 1000);
        let offered = YarnAmount {
            mib: (offer.memory_bytes >> 20).min(for_cpu),
            vcores: offer.cpu_millis / 1000,
        };
        let mib = unit * with_hysteresis(present.mib.div_ceil(unit), 1, offered.mib / unit, step);
        match self.mib_per_vcore {
            // Set vcores too, in case YARN counts them after all.
            Some(ratio) => YarnAmount { mib, vcores: mib / ratio }.max(self.floor),
            None if !offered.covers(self.floor) => self.floor,
            None => YarnAmount {
                mib,
                vcores: with_hysteresis(present.vcores, self.floor.vcores, offered.vcores, step),
            },
        }
    }
}
