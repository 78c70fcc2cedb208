//! Restores `io.max` from the undo records of release 0.1.0. No later release sets that file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::kernel::knob::{UNLIMITED, format_limit, parse_limit};
use crate::kernel::undo::{self, Overwrite};
use crate::kernel::{Dir, Journal, View};
use crate::model::Id;

/// The disk's numbers, such as `8:0`, follow it.
const RECORD_PREFIX: &str = "io.max.";
/// A record has a number for each of these, in this order.
const KEYS: [&str; 4] = ["rbps", "wbps", "riops", "wiops"];

/// The records that are yet to be restored: the cgroups that have each name.
#[derive(Default)]
pub struct Leftovers(BTreeMap<String, Vec<Id>>);

impl Leftovers {
    pub fn recover(journal: &mut Journal) -> Leftovers {
        Leftovers(journal.take_leftovers_with(RECORD_PREFIX))
    }

    /// What fails is tried again at the next call.
    pub fn restore(&mut self, view: View) -> Result<()> {
        self.0.retain(|name, cgroups| {
            cgroups.retain(|&id| !view.undo(id, |dir| restore_one(dir, name)));
            !cgroups.is_empty()
        });
        ensure!(self.0.is_empty(), "cannot restore io.max");
        Ok(())
    }
}

fn restore_one(dir: &Dir, name: &str) -> Result<()> {
    let record: Option<Overwrite<[u64; KEYS.len()]>> = undo::load(dir, name)?;
    if let Some((record, text)) = record.zip(dir.read("io.max")?) {
        let device = name.trim_start_matches(RECORD_PREFIX);
        let line = text.lines().find_map(|line| line.strip_prefix(device)?.strip_prefix(' '));
        let mut actual = [UNLIMITED; KEYS.len()];
        for (limit, word) in actual.iter_mut().zip(line.unwrap_or_default().split_whitespace()) {
            let number = word.rsplit('=').next().and_then(parse_limit);
            *limit = number.with_context(|| format!("io.max of {dir} holds {text:?}"))?;
        }
        let field = |(index, key): (usize, &&str)| {
            format!(" {key}={}", format_limit(record.original_of(actual, |limits| limits[index])))
        };
        dir.write(
            "io.max",
            &(device.to_owned() + &String::from_iter(KEYS.iter().enumerate().map(field))),
        )?;
    }
    undo::forget(dir, name)
}
