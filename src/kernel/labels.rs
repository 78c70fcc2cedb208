//! Mirrors classes into the `labels` map, from which the probes and the scheduler inherit them.

use anyhow::{Context, Result};
use giveway_api::Class;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use crate::kernel::bpf::intf;
use crate::model::IdMap;

#[derive(Clone, Copy, PartialEq)]
pub struct Label {
    pub class: Class,
    /// The `cpu.weight` that `cpu.idle` has erased, if any.
    pub erased_weight: Option<u32>,
    /// Batch is kept off the other threads of the cores that run it.
    pub smt_exclusive: bool,
    /// It is batch to all but the scheduler.
    pub is_boosted: bool,
    pub has_batch_io: bool,
}

pub struct LabelMap {
    map: MapHandle,
    written: IdMap<Label>,
    generation: u64,
}

impl LabelMap {
    pub fn new(map: MapHandle) -> LabelMap {
        // A cache that is still all zeroes must count as outdated.
        LabelMap { map, written: IdMap::default(), generation: 1 }
    }

    pub fn map(&self) -> &MapHandle {
        &self.map
    }

    /// Rises with each change. The BPF programs cache classes until it does.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn write(&mut self, wanted: &IdMap<Label>) -> Result<()> {
        let before = self.written.len();
        self.written.retain(|id, _| {
            wanted.contains_key(id) || self.map.delete(bytemuck::bytes_of(id)).is_err()
        });
        self.generation += u64::from(self.written.len() != before);

        for (id, entry) in wanted {
            if self.written.get(id) == Some(entry) {
                continue;
            }
            let class = match entry.class {
                Class::Latency => intf::qos_class_CLASS_LATENCY,
                Class::Normal => intf::qos_class_CLASS_NORMAL,
                Class::Batch => intf::qos_class_CLASS_BATCH,
            };
            let label = intf::label {
                class,
                cpu_weight: entry.erased_weight.unwrap_or(0),
                smt_exclusive: entry.smt_exclusive.into(),
                is_boosted: entry.is_boosted.into(),
                has_batch_io: entry.has_batch_io.into(),
            };
            self.map
                .update(bytemuck::bytes_of(id), bytemuck::bytes_of(&label), MapFlags::ANY)
                .with_context(|| {
                    format!("cannot label more than {} cgroups", self.written.len())
                })?;
            self.written.insert(*id, *entry);
            self.generation += 1;
        }
        Ok(())
    }
}
