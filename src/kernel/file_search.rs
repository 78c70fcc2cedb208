//! Runs a BPF iterator over every open file of the host, on a worker.

use std::io::{ErrorKind, Read};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use giveway_common::lock;
use libbpf_rs::{Iter, Link};

use super::worker::{DISK_TIMEOUT, Worker};

/// After a search it rests for this many times as long as that took.
const REST: u32 = 200;

pub struct FileSearch {
    program: Arc<Link>,
    worker: Worker,
    rests_until: Arc<Mutex<Instant>>,
}

impl FileSearch {
    pub fn new(program: Link) -> Result<FileSearch> {
        Ok(FileSearch {
            program: program.into(),
            worker: Worker::start("giveway-search", 0, DISK_TIMEOUT)?,
            rests_until: Arc::new(Instant::now().into()),
        })
    }

    /// Returns false if one is running, or it rests.
    pub fn start(&self) -> bool {
        let (program, rests_until) = (Arc::downgrade(&self.program), Arc::clone(&self.rests_until));
        let is_rested = Instant::now() >= *lock(&rests_until);
        is_rested
            && self.worker.try_submit(move || {
                let start = Instant::now();
                // It prints nothing, and gives up each million files to be asked again.
                if let Some(Ok(mut walk)) = program.upgrade().map(|link| Iter::new(&link)) {
                    while walk.read(&mut [0]).is_err_and(|why| why.kind() == ErrorKind::WouldBlock)
                    {
                    }
                }
                *lock(&rests_until) = start + start.elapsed() * REST;
            })
    }
}
