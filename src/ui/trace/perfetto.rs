//! Waits in the Trace Event Format. The file is whole after each round, however the trace ends.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use giveway_common::terminal::note;
use serde_json::{Value, json};

use super::Sink;
use super::wait::{Place, Wait};
use crate::text::printable;

const START: &str = r#"{"giveway_trace":1,"displayTimeUnit":"ns","traceEvents":["#;
const END: &[u8] = b"\n]}\n";
const BYTES_MAX: u64 = 256 << 20;

pub struct Perfetto {
    file: File,
    written: u64,
    pending: Vec<u8>,
    events: u64,
    named: HashSet<u32>,
    last_us: u64,
}

impl Perfetto {
    /// It replaces an earlier trace, and no other file.
    pub fn create(path: &Path) -> Result<Perfetto> {
        let create = || {
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            ensure!(file.metadata()?.is_file(), "it is not a regular file");
            let mut start = Vec::new();
            (&file).take(16).read_to_end(&mut start)?;
            ensure!(START.as_bytes().starts_with(&start), "it exists, and is not a trace");
            file.set_len(0).map(|()| file).map_err(anyhow::Error::from)
        };
        let file = create().with_context(|| format!("cannot write {}", printable(path)))?;
        Ok(Perfetto {
            file,
            written: 0,
            pending: START.into(),
            events: 0,
            named: HashSet::new(),
            last_us: 0,
        })
    }

    fn push(&mut self, event: &Value) -> io::Result<()> {
        self.pending.extend(if self.events == 0 { &b"\n"[..] } else { b",\n" });
        self.events += 1;
        Ok(serde_json::to_writer(&mut self.pending, event)?)
    }
}

impl Sink for Perfetto {
    fn add(&mut self, wait: &Wait) -> io::Result<()> {
        let (task, pid, tid) = (&wait.waiter, wait.waiter.pid, wait.waiter.tid);
        if self.named.insert(tid) {
            for (what, name) in
                [("process_name", task.home.title()), ("thread_name", &task.command)]
            {
                self.push(&json!({ "ph": "M", "name": what, "pid": pid, "tid": tid, "args": { "name": name } }))?;
            }
        }
        let behind =
            wait.behind.as_ref().map_or("nobody", |competitor| competitor.task.home.title());
        let (end, length) = (wait.end_unix_us, wait.delay_ns / 1000);
        self.last_us = end;
        let mut event =
            json!({ "pid": pid, "tid": tid, "ts": end.saturating_sub(length), "args": wait });
        if let Place::Cpu { .. } = wait.place {
            (event["ph"], event["cat"], event["dur"]) = ("X".into(), "cpu".into(), length.into());
            event["name"] = format!("behind {behind}").into();
            return self.push(&event);
        }
        // A thread's IOs overlap, so each is an asynchronous pair.
        (event["ph"], event["cat"], event["id2"]) =
            ("b".into(), "disk".into(), json!({ "local": format!("{:#x}", self.events) }));
        event["name"] = format!("{} behind {behind}", wait.place).into();
        self.push(&event)?;
        (event["ph"], event["ts"], event["args"]) = ("e".into(), end.into(), json!({}));
        self.push(&event)
    }

    fn add_dropped(&mut self, count: u64) -> io::Result<()> {
        let name = format!("{count} waits were dropped");
        self.push(
            &json!({ "ph": "i", "s": "g", "name": name, "pid": 0, "tid": 0, "ts": self.last_us }),
        )
    }

    fn flush(&mut self) -> io::Result<bool> {
        let length = self.pending.len() as u64;
        self.pending.extend(END);
        if let Err(error) = self.file.write_all_at(&std::mem::take(&mut self.pending), self.written)
        {
            let _ = self
                .file
                .set_len(self.written)
                .and_then(|()| self.file.write_all_at(END, self.written));
            return Err(error);
        }
        self.written += length;
        if self.written >= BYTES_MAX {
            note("the file has reached 256 MiB");
        }
        Ok(self.written < BYTES_MAX)
    }
}
