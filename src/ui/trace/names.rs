//! Each cgroup's path and class, and whether its waits are wanted.

use anyhow::Result;
use giveway_api::Class;

use super::Options;
use super::wait::CgroupInfo;
use crate::config::Config;
use crate::kernel::Mount;
use crate::model::{Id, IdMap, IdSet};
use crate::text::unicode;
use crate::workloads::{Named, Watcher, classify};

pub struct Names {
    watcher: Watcher,
    config: Config,
    only_below: Option<Named>,
    wants_batch: bool,
    /// Now and before the last change, since a wait is read a moment after it ends.
    known: [IdMap<(CgroupInfo, bool)>; 2],
}

impl Names {
    pub fn start(options: &Options) -> Result<Names> {
        let (config, mount) = (Config::load(options.config.as_deref())?, Mount::find()?);
        let only_below = options.cgroup.as_deref().map(|it| Named::find(&mount, it)).transpose()?;
        let mut names = Names {
            watcher: Watcher::start(mount)?,
            config,
            only_below,
            wants_batch: options.batch,
            known: Default::default(),
        };
        names.process_events();
        Ok(names)
    }

    /// Returns whether anything has changed.
    pub fn process_events(&mut self) -> bool {
        self.watcher.sync();
        self.watcher.take_writes();
        if !self.watcher.take_changed() {
            return false;
        }
        let (tree, mut now) = (self.watcher.tree(), IdMap::default());
        let classes = classify(tree, &self.config.rules);
        for node in tree.iter() {
            let class = classes.of(node.id).class;
            let is_wanted = match &self.only_below {
                Some(top) => tree.ancestry(node.id).any(|it| top.is(self.watcher.mount(), it)),
                None => self.wants_batch || class != Class::Batch,
            };
            let name = tree.ancestry(node.id).find_map(|node| node.title().cloned());
            now.insert(
                node.id,
                (
                    CgroupInfo { cgroup: Some(unicode(&node.path)), name, class: Some(class) },
                    is_wanted,
                ),
            );
        }
        self.known[1] = std::mem::replace(&mut self.known[0], now);
        true
    }

    fn find(&self, id: Id) -> Option<&(CgroupInfo, bool)> {
        self.known.iter().find_map(|known| known.get(&id))
    }

    /// Empty for a cgroup that came and went unseen.
    pub fn of(&self, id: Id) -> CgroupInfo {
        self.find(id).map(|(home, _)| home.clone()).unwrap_or_default()
    }

    pub fn is_wanted(&self, id: Id) -> bool {
        self.find(id).map_or(self.only_below.is_none(), |&(_, is_wanted)| is_wanted)
    }

    pub fn unwanted(&self) -> IdSet {
        self.known[0].iter().filter(|(_, (_, is_wanted))| !is_wanted).map(|(&id, _)| id).collect()
    }
}
