//! What is kept of each object of a watch. kube's own store would keep the whole of every object.

use std::collections::BTreeMap;

use kube::runtime::watcher::Event;

pub struct Store<Key, Item> {
    /// It is `None` until the first list has ended.
    pub items: Option<BTreeMap<Key, Item>>,
    listed: BTreeMap<Key, Item>,
}

impl<Key, Item> Default for Store<Key, Item> {
    fn default() -> Self {
        Store { items: None, listed: BTreeMap::new() }
    }
}

impl<Key: Ord, Item> Store<Key, Item> {
    pub fn apply<K>(&mut self, event: Event<K>, key: fn(&K) -> Key, keep: fn(K) -> Option<Item>) {
        let (items, key, item) = match event {
            Event::Init => return self.listed.clear(),
            Event::InitDone => return self.items = Some(std::mem::take(&mut self.listed)),
            Event::InitApply(object) => (&mut self.listed, key(&object), keep(object)),
            Event::Apply(object) => {
                (self.items.get_or_insert_default(), key(&object), keep(object))
            }
            Event::Delete(object) => (self.items.get_or_insert_default(), key(&object), None),
        };
        match item {
            Some(item) => items.insert(key, item),
            None => items.remove(&key),
        };
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Item)> {
        self.items.iter().flatten()
    }
}
