//! Tests against a real kernel. `tools/test` runs them in guests, as lab/src/suite/guests.rs lays out.

mod support;

mod cache;
mod census;
mod disk_control;
mod disk_latency;
mod errors;
mod fallback;
mod giving_way;
mod interface;
mod isolcpus;
mod labels;
mod ladder;
mod lifecycle;
mod limits;
mod locks;
mod matching;
mod memory;
mod network;
mod numa;
mod operator;
mod oversize;
mod recovery;
mod relabelling;
mod released;
mod runq_delay;
mod rustland;
mod sensing;
mod space;
mod storms;
mod tickless;
mod topology;
mod weights;
mod windows;
