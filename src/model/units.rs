//! Amounts that come in pairs. Recordings store each pair as a list of two numbers.

use std::ops::{Index, IndexMut};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TrafficDirection {
    Sent,
    Received,
}

impl TrafficDirection {
    pub const ALL: [TrafficDirection; 2] = [TrafficDirection::Sent, TrafficDirection::Received];
}

/// A value for each direction of network traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[T; 2]", into = "[T; 2]", bound = "T: Clone + Serialize + DeserializeOwned")]
pub struct Duplex<T> {
    pub sent: T,
    pub received: T,
}

impl<T> Duplex<T> {
    pub fn from_fn(value: impl FnMut(TrafficDirection) -> T) -> Duplex<T> {
        TrafficDirection::ALL.map(value).into()
    }
}

impl<T> Index<TrafficDirection> for Duplex<T> {
    type Output = T;

    fn index(&self, direction: TrafficDirection) -> &T {
        match direction {
            TrafficDirection::Sent => &self.sent,
            TrafficDirection::Received => &self.received,
        }
    }
}

impl<T> From<[T; 2]> for Duplex<T> {
    fn from([sent, received]: [T; 2]) -> Self {
        Duplex { sent, received }
    }
}

impl<T> From<Duplex<T>> for [T; 2] {
    fn from(pair: Duplex<T>) -> Self {
        [pair.sent, pair.received]
    }
}

/// What a file system can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SpaceKind {
    Bytes,
    Inodes,
}

impl SpaceKind {
    pub const ALL: [SpaceKind; 2] = [SpaceKind::Bytes, SpaceKind::Inodes];
}

/// An amount of room on a file system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 2]", into = "[u64; 2]")]
pub struct Space {
    pub bytes: u64,
    pub inodes: u64,
}

impl Space {
    pub fn from_fn(amount: impl FnMut(SpaceKind) -> u64) -> Space {
        SpaceKind::ALL.map(amount).into()
    }
}

impl Index<SpaceKind> for Space {
    type Output = u64;

    fn index(&self, kind: SpaceKind) -> &u64 {
        match kind {
            SpaceKind::Bytes => &self.bytes,
            SpaceKind::Inodes => &self.inodes,
        }
    }
}

impl IndexMut<SpaceKind> for Space {
    fn index_mut(&mut self, kind: SpaceKind) -> &mut u64 {
        match kind {
            SpaceKind::Bytes => &mut self.bytes,
            SpaceKind::Inodes => &mut self.inodes,
        }
    }
}

impl From<[u64; 2]> for Space {
    fn from([bytes, inodes]: [u64; 2]) -> Self {
        Space { bytes, inodes }
    }
}

impl From<Space> for [u64; 2] {
    fn from(space: Space) -> Self {
        [space.bytes, space.inodes]
    }
}
